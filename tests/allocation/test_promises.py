import json

import pytest

from nri_plugin.allocation.whole_pod import plan_pod
from nri_plugin.allocation.workload import DeviceHints
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Locality, Refusal
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.scheduled import Scheduled
from tests.allocation.world import M32, MI, cpus, rules

NODE_0, NODE_1 = M32.cpus_by_node.values()


def forge(world, uid, count, cpulist):
    return choose(world, make_pod(uid, count), app={"cpus": cpulist})


def choose(world, manifest, **containers):
    spec, shape = world.admit(manifest)
    world.bind(spec.uid, json.dumps({"format": 1, "pod": spec.uid, "containers": containers}))
    assert spec.uid in world.books.choices
    return spec, shape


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
    spec, shape = forge(world, "a", 2, "1,17")
    hints = {"app": DeviceHints((Locality("gpu", cpus("1")),))}
    assert plan_pod(world.books, spec, shape, hints).lasting[0].cpus <= NODE_1


@pytest.mark.parametrize("node", [0, 1])
def test_memory_goes_where_it_was_promised_and_other_memory_keeps_off(node):
    world = Scheduled(rules(M32, static_memory=True, topology="single-numa-node"))
    booking = {"mems": str(node), "memory": {node: [600 * MI, {}]}}
    choose(world, make_pod("promised", 0.5, memory=600 * MI), app=booking)
    if node == 0:
        world.admit(make_pod("stock", 0.5, memory=600 * MI))
        world.start("stock")
    world.start("promised")
    assert world.container("promised").grant.mems == cpus(str(node))


def test_under_pod_scope_the_whole_pod_goes_where_it_was_promised():
    world = Scheduled(rules(M32, scope=Scope.POD, topology="single-numa-node"))
    choose(world, make_pod("a", {"one": 2, "two": 2}), one={"cpus": "12,28"}, two={"cpus": "13,29"})
    assert CpuSet.union(world.steps("a")) == cpus("12-13,28-29")


def test_on_a_full_node_a_pod_whose_choice_was_copied_takes_no_third_pods():
    world = Scheduled(rules(M32, topology="single-numa-node"))
    forge(world, "third", 14, "1-7,17-23")
    forge(world, "honest", 14, "8-14,24-30")
    forge(world, "forger", 14, "8-14,24-30")
    assert world.start("honest") == cpus("8-14,24-30")


def test_a_restarted_container_keeps_its_cpus_whatever_its_choice_says_by_then():
    world = Scheduled(rules(M32))
    had = world.run("a", 2)
    forge(world, "a", 2, "12,28")
    world.stop("a")
    assert world.start("a") == had
