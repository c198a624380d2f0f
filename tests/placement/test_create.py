"""New containers: the policies, devices and isolated CPUs."""

import pytest

from tests.placement.support import (
    FOUR_NODES,
    ISOLATED,
    M8,
    RESTRICTED,
    SINGLE,
    SOCKET,
    SPREAD_NUMA,
    TWO_NODES,
    bundled,
    case,
    cpus,
    grid,
    near,
    place,
    policy,
    refusal,
    spanned,
)


@pytest.mark.parametrize(
    ("options", "count", "chosen"),
    [
        case("only on request", [], 2, "0,4"),
        case("when there are enough", [ISOLATED], 2, "3,7"),
        case("never mixed", [ISOLATED], 4, "0-1,4-5"),
    ],
)
def test_isolated_cpus(options, count, chosen):
    assert place(M8, count, policy(*options), isolated="3,7").cpus == cpus(chosen)


def test_prefer_closest_puts_distance_before_cores():
    taken = "0,1,2,6-7,14-15"
    fewest_cores = place(FOUR_NODES, 5, taken=taken).cpus
    closest = place(FOUR_NODES, 5, policy(prefer_closest=True), taken=taken).cpus
    assert (FOUR_NODES.nodes_of(fewest_cores), FOUR_NODES.nodes_of(closest)) == (
        cpus("0,2"),
        cpus("0-1"),
    )


@pytest.mark.parametrize(
    ("rules", "devices", "taken", "count", "nodes"),
    [
        case("CPUs come to a device", policy(), near(gpu="3"), "0", 2, "3"),
        case("also as kubelet", policy(strategy="kubelet"), near(gpu="3"), "", 2, "3"),
        case("two kinds on one node", SINGLE, near(gpu="2", nic="2"), "", 2, "2"),
        case("the node that kinds share", policy(), near(gpu="1-2", nic="2-3"), "2", 2, "2"),
        case("kinds apart: near one of them", policy(), near(gpu="2", nic="3"), "0,6", 2, "3"),
        case("its node is full: the nearest", policy(), near(gpu="3"), "0,6-7,14", 2, "2"),
        case("larger than its node", policy(), near(gpu="3"), "", 6, "2-3"),
        case("as wide as its devices", RESTRICTED, near(gpu="1,3"), "", 6, "1,3"),
        case("an unknown node says nothing", SINGLE, near(gpu="9"), "", 2, "0"),
    ],
)
def test_devices(rules, devices, taken, count, nodes):
    chosen = place(FOUR_NODES, count, rules, {"localities": devices}, taken=taken).cpus
    assert FOUR_NODES.nodes_of(chosen) == cpus(nodes)


@pytest.mark.parametrize("rules", [SINGLE, RESTRICTED], ids=lambda rules: rules.topology)
@pytest.mark.parametrize(
    ("devices", "taken"),
    [
        case("kinds apart", near(gpu="3", nic="2"), ""),
        case("its node is full", near(gpu="3"), "6-7,14"),
    ],
)
def test_a_strict_policy_refuses_what_cannot_be_beside_its_devices(rules, devices, taken):
    message = refusal(place, FOUR_NODES, 2, rules, {"localities": devices}, taken=taken)
    assert "TopologyAffinityError" in message
    assert "gpu: node 3" in message


def test_a_device_on_a_node_without_cpus_gets_the_nearest_cpus():
    machine = bundled("grace-2s-34numa-144")
    chosen = place(machine, 4, SINGLE, {"localities": near(gpu="20")}).cpus
    assert machine.nodes_of(chosen) == cpus("1")


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
@pytest.mark.parametrize("options", [[], [SPREAD_NUMA], [SOCKET]], ids=str)
def test_64_nodes_give_the_fewest_and_nearest(strategy, options):
    machine = grid(sockets=8, nodes=8)
    rules = policy(*options, strategy=strategy, prefer_closest=True)
    chosen = place(machine, 40, rules, taken="0,4,8,12").cpus
    assert (spanned(machine.cpus_by_node, chosen), spanned(machine.sockets, chosen)) == (5, 1)


def test_why_names_the_hints_and_the_choice():
    assert place(TWO_NODES, 2, taken="4").why == (
        "The hints (CPU) prefer any one of nodes 0-1.",
        "The tightest fit was on node 1, in 1 L3 cache with 7 free CPUs there.",
    )
