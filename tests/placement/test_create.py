"""New containers: the policies, devices and isolated CPUs."""

import pytest

from nri_plugin.placement.request import Locality, Request
from nri_plugin.topology.machine import Cpu, Machine, NumaNode
from tests.placement.support import (
    FOUR_NODES,
    FULL,
    ISOLATED,
    M8,
    RESTRICTED,
    SINGLE,
    SOCKET,
    SPREAD_NUMA,
    TWO_NODES,
    bundled,
    by_node,
    case,
    cpus,
    grid,
    near,
    place,
    placer,
    policy,
    refusal,
    resize,
    room,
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


def devices(nodes, *counts, inferred=False):
    return {"localities": (Locality("device", cpus(nodes), inferred, counts),)}


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
@pytest.mark.parametrize(
    ("topology", "asked", "count", "nodes"),
    [
        case("on two nodes", "single-numa-node", devices("2-3", inferred=True), 2, "2"),
        case("beside most", "single-numa-node", devices("2-3", 1, 2, inferred=True), 2, "3"),
        case("narrower than its CPUs", "restricted", devices("3", inferred=True), 6, "2-3"),
        case("on a node too small for it", "restricted", devices("0", inferred=True), 4, "1"),
    ],
)
def test_an_inferred_hint_that_can_never_be_met_only_guides(
    strategy, topology, asked, count, nodes
):
    rules = policy(topology=topology, strategy=strategy)
    chosen = place(FOUR_NODES, count, rules, asked, reserved="0").cpus
    assert FOUR_NODES.nodes_of(chosen) == cpus(nodes)


def test_an_inferred_hint_that_could_be_met_waits_for_room():
    asked = devices("3", inferred=True)
    assert "device: node 3" in refusal(place, FOUR_NODES, 2, SINGLE, asked, taken="6-7,14")


def test_an_inferred_hint_blocks_neither_growth_nor_a_pod_total():
    asked = devices("3", inferred=True)
    assert resize(FOUR_NODES, ["6-7,14-15"], 8, RESTRICTED, asked).cpus == cpus("4-7,12-15")
    total = Request(8, **asked)
    assert placer(FOUR_NODES).pod_nodes(total, room(FOUR_NODES), RESTRICTED) == cpus("2-3")


@pytest.mark.parametrize(
    ("asked", "count", "nodes"),
    [
        case("one node", devices("0,3", 1, 3), 2, "3"),
        case("two nodes", devices("0-3", 1, 2, 1, 2), 6, "1,3"),
        case("kinds add up", {"localities": near(gpu="1", nic="3", disk="3")}, 2, "3"),
    ],
)
def test_a_container_goes_beside_as_many_devices_as_it_can(asked, count, nodes):
    assert FOUR_NODES.nodes_of(place(FOUR_NODES, count, request=asked).cpus) == cpus(nodes)


def test_resizes_stay_beside_as_many_devices_as_they_can():
    asked = devices("0-3", 2, 1, 1, 3)
    assert resize(FOUR_NODES, ["0-1,8-9"], 8, request=asked).cpus == cpus("0-1,6-9,14-15")
    assert resize(FOUR_NODES, ["0-15"], 4, request=asked).cpus == cpus("6-7,14-15")


def test_a_spread_covers_the_nodes_of_all_its_devices_through_resizes():
    machine, rules, asked = grid(sockets=4, cores=32), policy(SPREAD_NUMA), devices("0-3")
    chosen = place(machine, 176, rules, asked, reserved="0").cpus
    assert by_node(machine, chosen) == dict.fromkeys(range(4), 44)
    shrunk = resize(machine, [str(chosen)], 120, rules, asked).cpus
    assert by_node(machine, shrunk) == dict.fromkeys(range(4), 30)
    grown = resize(machine, ["1-16"], 120, rules, asked).cpus
    assert by_node(machine, grown) == dict.fromkeys(range(4), 30)


@pytest.mark.parametrize("rules", [policy(FULL), policy(FULL, topology="single-numa-node")])
def test_whole_cores_of_different_sizes_are_given_where_they_add_up(rules):
    cores = [0, 0, 0, 3, 3, 5, 5, 7, 7, 7, 7]
    machine = Machine(
        "uneven", [Cpu(n, core, 0, 0, 0) for n, core in enumerate(cores)], [NumaNode(0)]
    )
    assert place(machine, 4, rules, taken="7-10").cpus == cpus("3-6")
    assert resize(machine, ["7-10"], 8, rules).cpus == cpus("3-10")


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
