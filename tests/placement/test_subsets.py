import random
from itertools import combinations

import pytest

from nri_plugin.placement.subsets import covering
from tests.placement.support import SEEDS


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sample_of_sets_is_valid_and_has_the_lowest(seed):
    chance = random.Random(seed)
    for _ in range(20):
        amounts = {1 << member: chance.randint(0, 9) for member in range(12)}
        size, need = chance.randint(2, 8), chance.randint(5, 45)
        valid = {sum(c) for c in combinations(amounts, size) if sum(map(amounts.get, c)) >= need}
        found = covering(amounts, size, need, lambda _: ())
        assert set(found) <= valid
        assert min(found, default=None) == min(valid, default=None)
