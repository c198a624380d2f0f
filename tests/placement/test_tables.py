import random

import pytest

from nri_plugin.placement.tables import Tables
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import HYBRID, SEEDS, case, random_machine, some


@pytest.mark.parametrize(
    ("count", "needed"),
    [
        case("none for none", 0, 0),
        case("the largest groups first", 4, 2),
        case("then the smaller", 6, 4),
        case("all for more than there is", 9, 6),
    ],
)
def test_groups_needed(count, needed):
    assert Tables(HYBRID).cores.needed(count) == needed


@pytest.mark.parametrize("seed", SEEDS)
def test_the_tables_agree_with_a_walk_over_the_machine(seed):
    chance = random.Random(seed)
    for _ in range(20):
        machine = random_machine(chance, most_nodes=4, most_cores=4)
        tables, cpus = Tables(machine), some(chance, machine.online, 0.5)
        cores = [core for core in machine.cores.values() if core & cpus]
        assert tables.cores.around(cpus.mask) == CpuSet.union(cores).mask
        assert tables.cores.whole(cpus.mask) == CpuSet.union(c for c in cores if c <= cpus).mask
        assert tables.cores.firsts(cpus.mask) == CpuSet.of((c & cpus).lowest for c in cores).mask
        for count, mask in enumerate(tables.cores.by_count(cpus.mask)):
            assert mask == CpuSet.union(c & cpus for c in cores if len(c & cpus) == count).mask
        assert tables.nodes_of(cpus.mask) == machine.nodes_of(cpus).mask
        parts = {
            (l3 & node).mask
            for l3 in machine.l3s.values()
            for node in machine.cpus_by_node.values()
        }
        assert set(tables.domains.ids) == parts - {0}
