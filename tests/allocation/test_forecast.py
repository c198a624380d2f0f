import random

import pytest

from nri_plugin.allocation.forecast import counting, forecast
from nri_plugin.allocation.published import read_node, write_node
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.machine import Machine, NumaNode
from tests.allocation.scheduled import Scheduled
from tests.allocation.world import M32, MI, cpus, rules
from tests.placement.support import GI, grid

_GRID = grid(sockets=2, nodes=2, l3s=2, cores=3)
M48 = Machine(
    "with huge pages",
    _GRID.cpus.values(),
    [NumaNode(n.id, GI, n.distances, {2 * MI: 16}) for n in _GRID.numa.values()],
)
STRICT = {"topology": "single-numa-node"}
RULES = {
    "single node": rules(M48, **STRICT),
    "whole cores": rules(M48, "0", "full-pcpus-only", **STRICT),
    "static memory": rules(M48, static_memory=True, **STRICT),
    "restricted": rules(M48, topology="restricted", static_memory=True),
    "pod scope": rules(M48, scope=Scope.POD, static_memory=True, **STRICT),
    "as kubelet": rules(M48, topology="restricted", strategy="kubelet", static_memory=True),
    "best effort": rules(M48, static_memory=True),
    "isolated": rules(M48, "0", "strict-cpu-reservation", isolated="20-23,44-47", **STRICT),
}
ANNOTATIONS = [
    *[{}] * 4,
    {"cpu_options": "full-pcpus-only"},
    {"cpu_options": "distribute-cpus-across-cores"},
    {"cpu_options": "prefer-isolated-cpus"},
    {"topology_policy": "single-numa-node"},
]


def random_pod(chance, name):
    def some(prefix, *counts):
        sizes = (0.5, 1, 2, 2, 3, 4, 4, 6, 8, 14)
        return {f"{prefix}{n}": chance.choice(sizes) for n in range(chance.choice(counts))}

    return make_pod(
        name,
        some("app", 1, 1, 2, 3),
        init=some("init", 0, 0, 0, 1),
        sidecars=some("side", 0, 0, 0, 1),
        memory=chance.choice([10, 100, 300, 600, 1100]) * MI,
        scalars=chance.choice([None, None, {"hugepages-2Mi": 12 * MI}]),
    )


@pytest.mark.parametrize("name", RULES)
def test_the_node_does_what_was_forecast_and_refuses_alike(name):
    chance, world, outcomes = random.Random(name), Scheduled(RULES[name]), set()
    for number in range(60):
        spec, shape = world.admit(random_pod(chance, f"p{number}"), **chance.choice(ANNOTATIONS))
        before = world.published()
        found = forecast(before, spec, shape)
        outcomes.add(bool(found.refusal))
        if found.refusal:
            with pytest.raises(Refusal, match=found.refusal.reason):
                world.start(spec.uid)
            world.delete(spec.uid)
            world.delete(chance.choice([*world.pods])) if world.pods else None
            continue
        world.start(spec.uid)
        got = [claim.grant for claim in world.books.pods[spec.uid].claims.values()]
        assert {g.cpus for g in got} == {g.cpus for g in found.plan.lasting}
        back = world.published().without_pods([spec.uid])
        assert (back.taken, dict(back.groups)) == (before.taken, before.groups)
        assert {node: has for node, has in back.used.items() if has} == before.used
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", RULES)
def test_a_burst_starts_in_any_order_while_others_leave(name):
    chance, world, started = random.Random(name), Scheduled(RULES[name]), 0
    for burst in range(12):
        node, old, starting = world.published(), list(world.pods), []
        for number in range(12):
            pod = random_pod(chance, f"p{burst}-{number}")
            if after := world.schedule(node, pod, **chance.choice(ANNOTATIONS)):
                node = after
                starting.append(world.steps(pod.name))
        started += len(starting)
        while starting:
            if old and chance.random() < 0.2:
                world.delete(old.pop(chance.randrange(len(old))))
            if next(steps := chance.choice(starting), None) is None:
                starting.remove(steps)
        world.books.choices = {}
        for uid in old:
            world.delete(uid)
    assert started > 25


def test_a_bound_pod_is_counted_once_whether_or_not_the_node_has_seen_it():
    world = Scheduled(rules(M32, **STRICT))
    spec, shape = world.admit(make_pod("a", 6))
    empty = world.published()
    choice = forecast(empty, spec, shape).choice
    for node in (counting(empty, spec, shape, choice), counting(empty, spec, shape, None)):
        assert counting(node, spec, shape, None).free_by_node == {0: 9, 1: 16}
        assert node.without_pods(["a", "unknown"]).free_by_node == {0: 15, 1: 16}
    world.start("a")
    assert counting(world.published(), spec, shape, choice).free_by_node == {0: 9, 1: 16}


def test_a_bound_pod_whose_cpus_are_gone_is_counted_where_the_node_will_put_it():
    world = Scheduled(rules(M32, **STRICT))
    spec, shape = world.admit(make_pod("a", 6))
    choice = forecast(world.published(), spec, shape).choice
    world.run("b", 14)
    assert counting(world.published(), spec, shape, choice).free_by_node == {0: 1, 1: 10}
    world.run("c", 14)
    assert not counting(world.published(), spec, shape, choice).counts("a")


def test_a_refusal_names_the_container_and_takes_nothing():
    world = Scheduled(rules(M32, **STRICT))
    found = forecast(world.published(), *world.admit(make_pod("a", {"one": 2, "two": 17})))
    assert (found.refusal.reason, found.choice.share.cpus) == (Reason.TOPOLOGY, cpus(""))
    assert "for container two" in found.refusal.problem


@pytest.mark.parametrize("name", ["eth1", "AF:00.1"])
def test_near_is_planned_for_where_the_node_has_published_the_port(name):
    world, ports = Scheduled(rules(M32, **STRICT)), {"eth1": [cpus("1")], "0000:af": [cpus("1")]}
    node = read_node(write_node(world.books, "active", ports))
    node = world.schedule(node, make_pod("a", 12), near=name)
    assert node.free_by_node == {0: 15, 1: 4}
    assert world.schedule(node, make_pod("b", 6), near=name) is None
    assert world.schedule(node, make_pod("c", 6), near="unknown").free_by_node == {0: 9, 1: 4}
