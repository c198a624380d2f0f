from dataclasses import replace

import pytest

from nri_plugin.engine.mode import Mode
from nri_plugin.kube.topology_object import TOPOLOGIES, topology_object
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.machine import Machine, NumaNode
from tests.allocation.world import M8, M32, MI, World, rules
from tests.placement.support import GI, case


def described(world, mode=Mode.ACTIVE):
    body = topology_object(world.books, mode, "name", "fingerprint")
    return {each["name"]: each["value"] for each in body["attributes"]}, body["zones"]


def amounts(zone):
    """By resource: its capacity, what is allocatable, and what is available."""
    return {name: tuple(map(int, rest)) for name, *rest in map(dict.values, zone["resources"])}


def test_the_server_keeps_all_of_it(cluster):
    cluster.allow_topology()
    body = topology_object(World(rules(M32)).books, Mode.ACTIVE, cluster.node_name, "fingerprint")
    kept = cluster.call("POST", f"{TOPOLOGIES}?fieldValidation=Strict", body)
    assert kept | {"metadata": body["metadata"]} == body


def test_each_zone_has_cpus_memory_and_every_size_of_page():
    nodes = [replace(M32.numa[0], hugepages={2 * MI: 4}), M32.numa[1]]
    machine = Machine("", M32.cpus.values(), nodes)
    world = World(rules(machine, static_memory=True, topology="single-numa-node"))
    world.run("a", 4)
    world.run("crashed", 2)
    world.stop("crashed")
    attributes, zones = described(world)
    assert attributes["topologyManagerPolicy"] == "single-numa-node"
    assert list(map(amounts, zones)) == [
        {"cpu": (16, 15, 9), "memory": (GI, GI, GI - 2 * MI), "hugepages-2Mi": (8 * MI,) * 3},
        {"cpu": (16, 16, 16), "memory": (GI, GI, GI), "hugepages-2Mi": (0, 0, 0)},
    ]
    assert zones[1]["costs"] == [{"name": "node-0", "value": 32}, {"name": "node-1", "value": 10}]


def test_zones_have_no_gaps_and_stay_below_64():
    numa = [NumaNode(0), NumaNode(3, GI), NumaNode(252, GI)]
    _, zones = described(World(rules(Machine("", M8.cpus.values(), numa))))
    assert [(zone["name"], zone["type"]) for zone in zones] == [
        (f"node-{number}", "Node") for number in range(4)
    ]
    assert amounts(zones[3]) == {"cpu": (0, 0, 0), "memory": (GI, GI, GI)}


@pytest.mark.parametrize(
    "given",
    [
        case("threads", rules(M8)),
        case("whole cores", rules(M8, "0", "full-pcpus-only")),
        case("the pool's last CPU", rules(M8, "0", "strict-cpu-reservation")),
        case("the pool's last core", rules(M8, "0,4", "strict-cpu-reservation", "full-pcpus-only")),
        case("isolated CPUs", rules(M8, isolated="3-7")),
        case("isolated CPUs, preferred", rules(M8, "0", "prefer-isolated-cpus", isolated="3-7")),
    ],
)
def test_available_cpus_are_the_largest_request_that_fits(given):
    world = World(given)
    available = amounts(described(world)[1][0])["cpu"][2]
    with pytest.raises(Refusal):
        world.run("larger", available + 1 + given.policy.whole_cores)
    assert len(world.run("largest", available)) == available


def test_in_standby_nobody_is_misled_by_empty_books():
    attributes, zones = described(World(rules(topology="single-numa-node")), Mode.STANDBY)
    assert (attributes["topologyManagerPolicy"], zones) == ("none", [])
