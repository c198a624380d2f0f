"""Where kubelet's recorded answer is wrong, ours is right, under `placement: kubelet` too."""

from nri_plugin.placement.hints import ListedHints
from nri_plugin.placement.merge import merge
from nri_plugin.placement.packer import pack
from nri_plugin.placement.tables import Tables
from nri_plugin.topology.cpuset import CpuSet
from tests.placement import kubelet_model
from tests.placement.support import (
    FULL,
    L3,
    M8,
    SPREAD,
    SPREAD_NUMA,
    bundled,
    by_node,
    cpus,
    enabled,
    grid,
    place,
    policy,
    refusal,
    spanned,
    vectors,
)


def kubelet(*options, topology="none", **rest):
    return policy(*options, topology=topology, strategy="kubelet", **rest)


def picks(defect):
    """Our answer to each recorded pick that shows `defect`."""
    recorded = [each for each in vectors("take") if each.get("defect", "").startswith(defect)]
    assert recorded
    for vector in recorded:
        machine, available = bundled(vector["machine"]), cpus(vector["available"])
        rules = kubelet(*enabled(vector["options"]))
        chosen = CpuSet(pack(Tables(machine), available.mask, vector["count"], rules.options))
        assert len(chosen) == vector["count"]
        assert chosen <= available
        yield machine, available, rules, chosen


def test_uneven_cores_give_out_only_free_cpus_and_whole_cores():
    machine = bundled("offline-59")
    assert all(chosen <= available for _, available, _, chosen in picks("uneven-cores"))
    assert "not multiple cpus per core = 2" in refusal(place, machine, 3, kubelet(FULL))


def test_the_sibling_of_a_reserved_cpu_is_not_given_as_part_of_a_core():
    rules = kubelet(FULL, topology="best-effort")
    # Node 0 has four free CPUs, but only one whole core.
    chosen = place(grid(sockets=2, cores=3), 4, rules, reserved="0-1").cpus
    assert chosen == cpus("3-4,9-10")


def test_adjacent_siblings_are_spread():
    assert place(bundled("power9-smt4-160"), 4, kubelet(SPREAD)).cpus == cpus("0,4,8,12")


def test_an_l3_as_large_as_its_node_is_still_an_l3():
    machine = bundled("epyc-milan-l3numa-256")
    chosen = place(machine, 8, kubelet(L3), taken="0-5,128-133").cpus
    assert spanned(machine.l3s, chosen) == 1


def test_no_node_is_lost_from_a_long_combination():
    small = [each for each in picks("lost-combination") if len(each[0].cpus_by_node) <= 8]
    assert small
    for machine, available, rules, chosen in small:
        free = by_node(machine, available)
        step = machine.threads_per_core if FULL in rules.options else 1
        size = len(machine.online) // len(machine.cpus_by_node)
        left = kubelet_model.even_split(list(free.values()), len(chosen), step, size)
        ours = [len(machine.cpus_by_node[node] & available - chosen) for node in free]
        assert sorted(ours) == sorted(left)


def test_a_deal_counts_whole_cores():
    assert len(list(picks("endless-deal"))) == 3
    machine = grid(sockets=3)
    chosen = place(machine, 16, kubelet(FULL, SPREAD_NUMA), reserved="0-1,4-5").cpus
    assert by_node(machine, chosen) == {0: 4, 1: 4, 2: 8}


def test_the_last_shared_cpu_is_not_taken():
    state = {"reserved": "0,4", "strict": True}
    assert len(place(M8, 5, kubelet(), **state).cpus) == 5
    assert "requested=6, available=5" in refusal(place, M8, 6, kubelet(), **state)


def test_distances_are_looked_up_by_node_id():
    hints = ListedHints("cpu", [cpus("0").mask, cpus("8").mask], [cpus("0,8").mask])
    rules = kubelet(topology="best-effort", prefer_closest=True)
    assert merge(Tables(bundled("power9-smt4-160")), [hints], rules).masks == hints.liked
