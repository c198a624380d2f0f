from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

cpus = CpuSet.parse

# Sparse ids, a core with one thread, an L3 across two nodes, and a node without CPUs.
UNEVEN = Machine(
    "uneven",
    [Cpu(9, 9, 0, 8, 0, slow=True), Cpu(4, 0, 0, 0, 0), Cpu(0, 0, 0, 0, 0)],
    [NumaNode(8), NumaNode(3), NumaNode(0)],
    isolated=cpus("9-10"),
)


def test_each_level_groups_the_online_cpus_by_ascending_id():
    assert list(UNEVEN.cores.items()) == [(0, cpus("0,4")), (9, cpus("9"))]
    assert UNEVEN.l3s == UNEVEN.sockets == {0: cpus("0,4,9")}
    assert (UNEVEN.threads_per_core, UNEVEN.slow, UNEVEN.isolated) == (2, cpus("9"), cpus("9"))


def test_a_node_without_cpus_is_known_but_gives_none():
    assert (list(UNEVEN.numa), list(UNEVEN.cpus_by_node)) == ([0, 3, 8], [0, 8])
    assert UNEVEN.cpus_of(cpus("3,8")) == cpus("9")
    assert UNEVEN.nodes_of(cpus("4-99")) == cpus("0,8")
