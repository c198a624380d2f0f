import pytest

from nri_plugin.placement.resources import Resources
from nri_plugin.topology.cpuset import EMPTY
from tests.placement.support import (
    GI,
    M8,
    TWO_NODES,
    case,
    cpus,
    grid,
    near,
    place,
    policy,
    refusal,
    resize,
)

PAGES = "hugepages-2Mi"
CAPACITY = {0: Resources(0, 8 * GI), 1: Resources(0, 8 * GI, {PAGES: 2 * GI})}
STATIC = policy(static_memory=True)
STATIC_SINGLE = policy(topology="single-numa-node", static_memory=True)
AS_KUBELET = policy(strategy="kubelet", static_memory=True)
JOINED = dict.fromkeys((0, 1), cpus("0-1"))
APART = {0: cpus("0"), 1: cpus("1")}


def memory(*amounts):
    return {node: Resources(0, amount * GI) for node, amount in enumerate(amounts) if amount}


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
@pytest.mark.parametrize(
    ("count", "size", "state", "mems", "booking"),
    [
        case("beside its CPUs", 2, 1, {"taken": "0-3,8-11"}, "1", memory(0, 1)),
        case("CPUs follow the room", 2, 4, {"used": memory(5)}, "1", memory(0, 4)),
        case("lower nodes fill first", 2, 10, {}, "0-1", memory(8, 2)),
        case("a shared container is booked too", 0, 4, {"used": memory(5)}, "1", memory(0, 4)),
    ],
)
def test_static_memory(strategy, count, size, state, mems, booking):
    rules = policy(strategy=strategy, static_memory=True)
    placement = place(TWO_NODES, count, rules, {"memory": size * GI}, capacity=CAPACITY, **state)
    assert (placement.mems, placement.booking) == (cpus(mems), booking)
    assert not count or TWO_NODES.nodes_of(placement.cpus) & placement.mems


@pytest.mark.parametrize(
    ("count", "groups", "mems"),
    [
        case("a group serves only as a whole", 2, JOINED, "0-1"),
        case("nodes in use alone join no set", 12, APART, "0"),
    ],
)
def test_as_kubelet_sets_of_nodes_never_overlap(count, groups, mems):
    placement = place(
        TWO_NODES, count, AS_KUBELET, {"memory": GI}, capacity=CAPACITY, groups=groups
    )
    assert (placement.mems, placement.booking) == (cpus(mems), memory(1))


@pytest.mark.parametrize(
    ("rules", "count", "size", "used", "groups", "mems", "booking"),
    [
        case("one node, beside a wide container", STATIC_SINGLE, 2, 1, (1,), JOINED, "0", (1,)),
        case("also if that one is large", STATIC_SINGLE, 2, 6, (8, 1), JOINED, "1", (0, 6)),
        case("wide, beside a narrow one", STATIC, 2, 9, (1,), {0: cpus("0")}, "0-1", (1, 8)),
        case("all that is left", STATIC, 2, 13, (2, 1), APART, "0-1", (6, 7)),
        case("charged as its CPUs lie", STATIC, 16, 4, (1, 1), APART, "0-1", (2, 2)),
        case("a shared container lies evenly", STATIC, 0, 10, (), {}, "0-1", (5, 5)),
        case("one node where that is safe", STATIC, 2, 4, (2, 2), JOINED, "0", (4,)),
        case("else a wide neighbour's set", STATIC, 2, 5, (2, 2), JOINED, "0-1", (5,)),
        case("not on a node that a neighbour needs", STATIC, 16, 4, (6, 1), APART, "1", (0, 4)),
    ],
)
def test_aligned_sets_of_nodes_may_overlap(rules, count, size, used, groups, mems, booking):
    books = {"capacity": CAPACITY, "used": memory(*used), "groups": groups}
    placement = place(TWO_NODES, count, rules, {"memory": size * GI}, **books)
    assert (placement.mems, placement.booking) == (cpus(mems), memory(*booking))


def test_a_strict_policy_prefers_a_node_that_no_wide_container_can_fill():
    books = {"capacity": memory(8, 8, 8), "used": memory(2, 2), "groups": JOINED}
    placement = place(grid(sockets=3), 2, STATIC_SINGLE, {"memory": 5 * GI}, taken="0", **books)
    assert placement.mems == cpus("2")


@pytest.mark.parametrize(("size", "booking"), [(9, (5, 4)), (11, (5, 6)), (6, (2, 4))])
def test_a_resize_leaves_memory_booked_where_it_is(size, booking):
    request = {"memory": size * GI, "mems": cpus("0-1"), "booked": memory(5, 4)}
    placement = resize(TWO_NODES, ["4,12"], 2, STATIC, request, capacity=CAPACITY)
    assert placement.booking == memory(*booking)


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
@pytest.mark.parametrize("topology", ["best-effort", "single-numa-node"])
@pytest.mark.parametrize("static", [False, True], ids=["soft", "static"])
def test_huge_pages_that_others_have_used_are_avoided(strategy, topology, static):
    rules = policy(strategy=strategy, topology=topology, static_memory=static)
    books = {"capacity": dict.fromkeys((0, 1), CAPACITY[1])}
    books["used"] = {0: Resources(0, 0, {PAGES: 2 * GI})}
    request = {"memory": GI, "hugepages": {PAGES: 2 * GI}}
    placement = place(TWO_NODES, 4, rules, request, reserved="0", **books)
    assert (TWO_NODES.nodes_of(placement.cpus), list(placement.booking)) == (cpus("1"), [1])


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
@pytest.mark.parametrize("static", [False, True], ids=["soft", "static"])
def test_cpus_go_to_the_huge_pages(strategy, static):
    rules = policy(strategy=strategy, static_memory=static)
    request = {"memory": GI, "hugepages": {PAGES: GI}}
    placement = place(TWO_NODES, 2, rules, request, taken="0", capacity=CAPACITY)
    assert placement.cpus == cpus("4,12")
    assert placement.mems == (cpus("1") if static else EMPTY)
    assert placement.booking == {1: Resources(0, GI * static, {PAGES: GI})}


def test_as_kubelet_the_lowest_compromise_stands_if_its_memory_can_be_widened():
    # No node has both the CPUs and the huge pages, so the hints meet in any one node.
    machine, rules = grid(sockets=3), policy(strategy="kubelet", static_memory=True)
    capacity = memory(8, 8) | {2: Resources(0, 8 * GI, {PAGES: GI})}
    request = {"memory": GI, "hugepages": {PAGES: GI}}
    placement = place(machine, 8, rules, request, taken="0,8", capacity=capacity)
    assert (placement.mems, len(placement.cpus & machine.cpus_by_node[0])) == (cpus("0,2"), 7)


def test_without_static_memory_nothing_is_refused_for_it():
    request = {"memory": 99 * GI, "hugepages": {PAGES: 3 * GI}}
    rules = policy(topology="single-numa-node")
    placement = place(TWO_NODES, 2, rules, request, capacity=CAPACITY)
    assert placement.booking == {1: Resources(0, 0, {PAGES: 2 * GI})}


def test_cpus_go_to_the_memory_that_the_pod_already_has():
    assert place(TWO_NODES, 2, request={"mems": cpus("1")}, taken="0").cpus == cpus("4,12")


def test_the_memory_of_a_shared_container_goes_to_its_devices():
    request = {"memory": GI, "localities": near(nic="1")}
    assert place(TWO_NODES, 0, STATIC, request, capacity=CAPACITY).mems == cpus("1")


def test_the_memory_of_a_shared_container_stays_with_its_pod_rather_than_its_devices():
    request = {"memory": GI, "localities": near(nic="0"), "within": cpus("1")}
    assert place(TWO_NODES, 0, STATIC, request, capacity=CAPACITY).mems == cpus("1")


def test_single_numa_node_admits_a_shared_container_on_a_machine_of_one_node():
    assert place(M8, 0, STATIC_SINGLE, {"memory": GI}, capacity=memory(8)).mems == cpus("0")


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
def test_a_node_without_memory_still_runs_containers(strategy):
    machine, rules = grid(sockets=2, cores=8), policy(strategy=strategy, static_memory=True)
    books = {"capacity": memory(8, 0)}
    first = place(machine, 12, rules, {"memory": GI}, **books)
    books |= {"used": first.booking, "groups": {0: first.mems}}
    second = place(machine, 12, rules, {"memory": GI}, taken=first.cpus, **books)
    assert (first.mems, second.mems, len(second.cpus)) == (cpus("0"), cpus("0"), 12)


@pytest.mark.parametrize(
    ("rules", "asked", "state", "words"),
    [
        case(
            "huge pages",
            STATIC,
            {"hugepages": {PAGES: 2 * GI}},
            {"used": {1: Resources(0, 0, {PAGES: GI})}},
            ["NotEnoughMemory", "hugepages-2Mi: requested=2Gi, used=1Gi, capacity=2Gi"],
        ),
        case(
            "as kubelet, groups keep free memory apart",
            AS_KUBELET,
            {"memory": 9 * GI},
            {"used": memory(2, 1), "groups": APART},
            ["node 1: memory: requested=9Gi, used=1Gi, capacity=8Gi", "same set of nodes"],
        ),
        case(
            "no single node",
            STATIC_SINGLE,
            {"memory": 9 * GI},
            {},
            ["TopologyAffinityError", "requested=9Gi, used=0, capacity=8Gi"],
        ),
    ],
)
def test_a_refusal_has_the_four_figures(rules, asked, state, words):
    message = refusal(place, TWO_NODES, 2, rules, asked, capacity=CAPACITY, **state)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("mems", "size", "after", "booking"),
    [
        case("growth that fits stays", "1", 8, "1", memory(0, 8)),
        case("growth adds a node", "1", 9, "0-1", memory(1, 8)),
        case("a shrink takes none away", "0-1", 1, "0-1", memory(0, 1)),
    ],
)
def test_a_memory_resize(mems, size, after, booking):
    request = {"memory": size * GI, "mems": cpus(mems)}
    placement = resize(TWO_NODES, ["4,12"], 2, STATIC, request, capacity=CAPACITY)
    assert (placement.cpus, placement.mems, placement.booking) == (
        cpus("4,12"),
        cpus(after),
        booking,
    )


def test_single_numa_node_keeps_growing_memory_on_its_node():
    request = {"memory": 9 * GI, "mems": cpus("1")}
    message = refusal(resize, TWO_NODES, ["4,12"], 2, STATIC_SINGLE, request, capacity=CAPACITY)
    assert "node 1: memory: requested=9Gi, used=0, capacity=8Gi" in message
