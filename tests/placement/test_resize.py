import pytest

from nri_plugin.placement.resources import Resources
from tests.placement.support import (
    FOUR_NODES,
    FULL,
    GI,
    HYBRID,
    IDLE,
    ISOLATED,
    M8,
    SPREAD,
    SPREAD_NUMA,
    TWO_L3S,
    TWO_NODES,
    by_node,
    case,
    cpus,
    grid,
    near,
    policy,
    refusal,
    resize,
)

GROWN = ["1,5", "2-3,6-7"]


@pytest.mark.parametrize(
    ("machine", "owned", "taken", "count", "added"),
    [
        case("the same size changes nothing", TWO_NODES, "0,5", "", 2, ""),
        case("the rest of its cores first", M8, "1-2", "0", 4, "5-6"),
        case("then its L3, though another is tighter", TWO_L3S, "4,12", "0-2,8-10", 4, "5,13"),
        case("then its node", grid(2, 1, 2, 1), "2,6", "0,4", 4, "3,7"),
        case("then the nearest node", FOUR_NODES, "6-7,14-15", "0,8", 6, "4,12"),
        case("one further node rather than two", FOUR_NODES, "0-1,8-9", "2,10", 8, "4-5,12-13"),
        case("slow cores stay slow", HYBRID, "4", "", 3, "5-6"),
        case("a CPU gone offline is replaced", M8, "1,99", "", 2, "5"),
    ],
)
def test_growth_takes_the_nearest(machine, owned, taken, count, added):
    grown = resize(machine, [owned], count, taken=taken).cpus
    assert grown == cpus(owned) & machine.online | cpus(added)


@pytest.mark.parametrize(
    ("count", "state", "kept"),
    [
        case("the older grant", 2, {}, "1,5"),
        case("then a whole core of the newer", 4, {}, "1-2,5-6"),
        case("pinned threads before age", 2, {"pinned": ["3", "7"]}, "3,7"),
        case("the idle core goes", 4, {"pinned": ["1", "5", "3", "7"]}, "1,3,5,7"),
        case("narrow masks before wide", 2, {"pinned": ["1-2,5", "3,7"]}, "3,7"),
        case("age decides among too many pinned", 1, {"pinned": ["2", "5"]}, "5"),
        case("a mask over everything says nothing", 2, {"pinned": ["0-7"]}, "1,5"),
        case("must-keep before pinned", 2, {"keep": "2", "pinned": ["1,5", "7"]}, "2,7"),
    ],
)
def test_retention_order(count, state, kept):
    assert resize(M8, GROWN, count, **state).cpus == cpus(kept)


def test_within_one_grant_the_best_aligned_part_stays():
    assert resize(TWO_NODES, ["0-2,4-5,12-13"], 4).cpus == cpus("4-5,12-13")


@pytest.mark.parametrize(
    ("option", "machine", "owned", "count", "state", "result"),
    [
        case("whole cores grow whole", FULL, M8, "1,5", 4, {"taken": "0"}, "1-2,5-6"),
        case("whole cores shrink whole", FULL, M8, "0-7", 2, {"pinned": ["7"]}, "3,7"),
        case("whole cores are not judged again", FULL, M8, "1-3", 3, {}, "1-3"),
        case("spread grows onto new cores", SPREAD, TWO_L3S, "0-2", 5, {}, "0-4"),
        case("spread grows onto slow cores before siblings", SPREAD, HYBRID, "0,2", 3, {}, "0,2,4"),
        case(
            "cores of two sizes shrink whole",
            FULL,
            HYBRID,
            "0-5",
            4,
            {"keep": "4", "pinned": ["0", "2"]},
            "0-1,4-5",
        ),
        case("spread sheds siblings first", SPREAD, M8, "0-5", 4, {}, "0-3"),
        case("isolated stay isolated", ISOLATED, M8, "3", 3, {"isolated": "1-3"}, "1-3"),
        case("ordinary stay ordinary", ISOLATED, M8, "3", 2, {"isolated": "4-7"}, "0,3"),
    ],
)
def test_options_hold(option, machine, owned, count, state, result):
    assert resize(machine, [owned], count, policy(option), **state).cpus == cpus(result)


@pytest.mark.parametrize(("owned", "count"), [("0-1,8-9", 12), ("0-15", 10)])
def test_a_spread_over_nodes_stays_even(owned, count):
    result = resize(TWO_NODES, [owned], count, policy(SPREAD_NUMA)).cpus
    assert by_node(TWO_NODES, result) == {0: count // 2, 1: count // 2}


def test_threads_that_run_keep_running_beside_idle_siblings():
    assert resize(M8, ["5"], 4, policy(IDLE)).idle == cpus("1,4")


def test_growth_off_its_node_goes_towards_its_devices():
    grown = resize(FOUR_NODES, ["0-1,8-9"], 6, request={"localities": near(gpu="3")}).cpus
    assert FOUR_NODES.nodes_of(grown) == cpus("0,3")


@pytest.mark.parametrize(
    ("asked", "state"),
    [
        case("its devices", {"localities": near(gpu="1")}, {}),
        case("its memory", {"mems": cpus("1")}, {}),
        case(
            "its huge pages",
            {"hugepages": {"hugepages-1Gi": GI}},
            {"capacity": {1: Resources(scalars={"hugepages-1Gi": GI})}},
        ),
    ],
)
@pytest.mark.parametrize(("count", "split"), [(4, {1: 4}), (10, {0: 2, 1: 8})])
def test_a_shrink_stays_beside(asked, state, count, split):
    kept = resize(TWO_NODES, ["1-7,9-15"], count, request=asked, **state).cpus
    assert by_node(TWO_NODES, kept) == split


def test_a_shrink_that_no_whole_cores_make_is_refused():
    message = refusal(resize, HYBRID, ["0-4"], 2, policy(FULL), keep="4")
    assert "SMTAlignmentError" in message
    assert "the cores of 0-4 differ in size" in message


def test_without_a_topology_policy_a_spread_grows_onto_the_cores_of_the_next_node():
    assert resize(FOUR_NODES, ["4-5"], 4, policy(SPREAD, topology="none")).cpus == cpus("4-7")


def test_restricted_lets_it_onto_a_second_node_when_no_node_is_large_enough():
    assert len(resize(TWO_NODES, ["0,8"], 10, policy(topology="restricted")).cpus) == 10


@pytest.mark.parametrize(
    ("count", "rules", "state", "words"),
    [
        case(
            "below must-keep",
            2,
            policy(),
            {"keep": "0-1,8"},
            "retained 0-1,8 are not a subset of reusable CPUs 0,8: requested=2, must keep=3",
        ),
        case("must-keep in whole cores", 2, policy(FULL), {"keep": "0-1"}, "must keep=4 in whole"),
        case(
            "too large, counting its own",
            16,
            policy(),
            {"taken": "7"},
            "requested=16, available=15",
        ),
        case("the last shared CPU", 16, policy(), {"strict": True}, "available=15"),
        case("isolated CPUs run out", 6, policy(ISOLATED), {"isolated": "0-2,8-9"}, "available=5"),
        case("growth by half a core", 5, policy(FULL), {}, "SMTAlignmentError"),
        case("a shrink by half a core", 3, policy(IDLE), {}, "SMTAlignmentError"),
        case("off a single node", 9, policy(topology="single-numa-node"), {}, "beyond node 0"),
        case(
            "wider than needed", 8, policy(topology="restricted"), {"taken": "3"}, "beyond node 0"
        ),
    ],
)
def test_refusals(count, rules, state, words):
    assert words in refusal(resize, TWO_NODES, ["0-1,8-9"], count, rules, **state)
