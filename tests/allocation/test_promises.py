import json

import pytest

from nri_plugin.allocation.workload import DeviceHints
from nri_plugin.placement.request import Locality, Refusal
from nri_plugin.simulation.pod import make_pod
from tests.allocation.scheduled import Scheduled
from tests.allocation.world import M32, cpus, rules

NODE_0, NODE_1 = M32.cpus_by_node.values()


def forge(world, uid, count, cpulist):
    world.admit(make_pod(uid, count))
    containers = {"app": {"cpus": cpulist}}
    world.bind(uid, json.dumps({"format": 1, "pod": uid, "containers": containers}))
    assert uid in world.books.choices


def test_a_pod_without_a_choice_keeps_off_what_is_promised():
    world = Scheduled(rules(M32, topology="single-numa-node"))
    node = world.schedule(world.published(), make_pod("promised", 15))
    world.schedule(node, make_pod("next", 12))
    world.admit(make_pod("stock", 4))
    assert world.start("stock") <= NODE_1
    assert (len(world.start("next")), len(world.start("promised"))) == (12, 15)


def test_a_promise_refuses_nobody():
    world = Scheduled(rules(M32))
    forge(world, "idle", 30, "1-30")
    world.admit(make_pod("other", 8))
    assert len(world.start("other")) == 8


@pytest.mark.parametrize(
    ("cpulist", "within"),
    [
        pytest.param("12-13,28-29", "12-13,28-29", id="a tight choice is followed"),
        pytest.param("12-15", "8-9,24-25", id="half cores become whole ones on its NUMA node"),
        pytest.param("7-8,23-24", str(NODE_0), id="it is never wider than it has to be"),
        pytest.param("0-1,16-17", str(NODE_0 - cpus("0")), id="reserved CPUs stay reserved"),
        pytest.param("100-103", str(NODE_0), id="CPUs that the machine lacks"),
    ],
)
def test_a_forged_choice_gains_nothing(cpulist, within):
    world = Scheduled(rules(M32))
    forge(world, "a", 4, cpulist)
    got = world.start("a")
    assert len(got) == 4
    assert got <= cpus(within)


def test_a_forged_choice_takes_nothing_that_is_running_held_or_promised():
    world = Scheduled(rules(M32))
    running, held = world.run("running", 2), world.run("crashed", 2)
    world.stop("crashed")
    world.schedule(world.published(), make_pod("honest", 2))
    promised = world.books.choices["honest"].share.cpus
    for number, wanted in enumerate((running, held, promised)):
        forge(world, f"forger{number}", 2, str(wanted))
        assert not world.start(f"forger{number}") & (running | held | promised)
    assert (world.start("honest"), world.run("crashed", 2)) == (promised, held)


def test_a_forged_choice_does_not_bend_the_policy():
    world = Scheduled(rules(M32, topology="single-numa-node"))
    forge(world, "a", 20, "1-20")
    with pytest.raises(Refusal, match="TopologyAffinityError"):
        world.start("a")


def test_devices_outrank_the_choice():
    world = Scheduled(rules(M32))
    forge(world, "a", 2, "1,17")
    assert world.start("a", hints=DeviceHints((Locality("gpu", cpus("1")),))) <= NODE_1


def test_a_restarted_container_keeps_its_cpus_whatever_its_choice_says_by_then():
    world = Scheduled(rules(M32))
    had = world.run("a", 2)
    forge(world, "a", 2, "12,28")
    world.stop("a")
    assert world.start("a") == had
