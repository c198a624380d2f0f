"""What the CPU options change in an aligned placement."""

import pytest

from tests.placement.support import (
    FOUR_NODES,
    FULL,
    HYBRID,
    M8,
    RESTRICTED,
    SMALL,
    SOCKET,
    SPREAD,
    SPREAD_NUMA,
    TWO_L3S,
    TWO_NODES,
    by_node,
    case,
    cpus,
    grid,
    near,
    place,
    policy,
    refusal,
)


@pytest.mark.parametrize(
    ("options", "machine", "taken", "count", "chosen"),
    [
        case("spread", [SPREAD], SMALL, "", 2, "0,2"),
        case("spread needs an L3 with enough cores", [SPREAD], TWO_L3S, "0-1,8-9", 3, "4-6"),
        case("spread avoids the cores of others", [SPREAD], TWO_L3S, "0-3", 4, "4-7"),
        case("spread shares cores rather than L3s", [SPREAD], TWO_L3S, "0-2,6-7,14-15", 3, "3,8-9"),
        case("spread takes the unused cores of its L3", [SPREAD], M8, "4-5", 3, "1-3"),
        case("spread takes slow cores before siblings", [SPREAD], HYBRID, "", 4, "4-7"),
        case("spread stays on fast cores that are enough", [SPREAD], HYBRID, "0", 2, "1-2"),
        case("spread widens to the node", [SPREAD], TWO_L3S, "", 6, "0-5"),
        case("spread doubles up before it leaves the node", [SPREAD], TWO_NODES, "", 6, "0-3,8-9"),
        case("whole cores skip split ones", [FULL], M8, "0-1", 4, "2-3,6-7"),
        case("single threads are whole cores too", [FULL], HYBRID, "0-3", 2, "4-5"),
        case("what fits one node stays there", [SPREAD_NUMA], TWO_NODES, "", 4, "0-1,8-9"),
        case("an even split", [SPREAD_NUMA], TWO_NODES, "", 12, "0-2,4-6,8-10,12-14"),
        case(
            "a split in whole cores", [SPREAD_NUMA, FULL], TWO_NODES, "", 10, "0-2,4-5,8-10,12-13"
        ),
        case("both spreads", [SPREAD_NUMA, SPREAD], TWO_NODES, "", 10, "0-8,12"),
    ],
)
def test_options(options, machine, taken, count, chosen):
    assert place(machine, count, policy(*options), taken=taken).cpus == cpus(chosen)


def test_without_a_topology_policy_a_spread_takes_the_nodes_that_have_enough_cores():
    chosen = place(FOUR_NODES, 4, policy(SPREAD, topology="none"), taken="0,8").cpus
    assert chosen == cpus("4-7")


def test_spreading_over_nodes_prefers_those_that_can_take_an_even_share():
    chosen = place(FOUR_NODES, 6, policy(SPREAD_NUMA), taken="0,8").cpus
    assert by_node(FOUR_NODES, chosen) == {2: 3, 3: 3}


def test_align_by_socket_admits_any_nodes_of_one_socket():
    rules, taken = policy(SOCKET, topology="restricted"), "0,2,4-6,12-14"
    assert "TopologyAffinityError" in refusal(place, FOUR_NODES, 4, RESTRICTED, taken=taken)
    assert set(by_node(FOUR_NODES, place(FOUR_NODES, 4, rules, taken=taken).cpus)) == {0, 1}


@pytest.mark.parametrize("l3s", [1, 2, 8])
def test_a_container_larger_than_the_node_of_its_device_fills_that_node(l3s):
    machine = grid(sockets=2, l3s=l3s, cores=8 // l3s)
    chosen = place(machine, 22, request={"localities": near(gpu="1")}).cpus
    assert by_node(machine, chosen) == {0: 6, 1: 16}
