import random

import pytest

from nri_plugin.placement.distribute import distribute
from tests.placement import kubelet_model
from tests.placement.support import SEEDS


@pytest.mark.parametrize("seed", SEEDS)
def test_the_split_across_nodes_is_the_one_that_a_full_search_finds(seed):
    chance = random.Random(seed)
    for _ in range(40):
        size, step = chance.choice([6, 16, 48]), chance.choice([1, 2])
        free = [chance.randint(size // 3, size) for _ in range(chance.randint(2, 8))]
        count = chance.randint(1, sum(free) // step) * step
        left = list(free)
        for node, portion in distribute(free, count, step, size * len(free), len(free)):
            left[node] -= portion
        assert left == (kubelet_model.even_split(free, count, step, size) or free)
