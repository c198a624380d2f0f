from dataclasses import replace
from random import Random

import pytest

from benchmarks.placement import SIZES
from nri_plugin.allocation.forecast import empty_node
from nri_plugin.allocation.published import read_node, write_node
from nri_plugin.placement.policy import TopologyPolicy
from nri_plugin.scheduler.demand import Fit, Misfit, worded
from nri_plugin.scheduler.looseness import TIGHT
from nri_plugin.scheduler.ranking import offers
from tests.allocation.world import World, rules
from tests.placement.support import GI, cpus, grid
from tests.scheduler.support import TWO_BY_EIGHT, Paper, pod, room

BEST_EFFORT = TopologyPolicy.BEST_EFFORT


def test_the_smallest_gap_beats_the_fullest_node():
    fleet = Paper(fuller=room(), gappy=room())
    fleet.run(pod("a", 7), ["fuller"])
    fleet.run(pod("b", 4), ["gappy"])
    assert fleet.ask(pod("c", 3)).nodes == ["gappy"]
    fleet.run(pod("d", 2), ["fuller"])
    fleet.run(pod("e", 2), ["gappy"])
    fleet.withdraw("c")
    assert fleet.ask(pod("same gap", 6)).nodes == ["fuller"]


def test_a_pod_that_changes_the_host_fills_the_smallest_gap_too():
    allowing = empty_node(replace(room().rules, allowed_annotations={"quiet": ("*",)}))
    fleet = Paper(fuller=allowing, gappy=allowing)
    fleet.run(pod("a", 7), ["fuller"])
    fleet.run(pod("b", 4), ["gappy"])
    assert fleet.ask(pod("c", 3, annotations={"nri-cpuset/quiet": "true"})).nodes == ["gappy"]


def test_a_pod_that_wants_a_core_for_each_cpu_goes_where_it_gets_them():
    fleet = Paper(crowded=room(), empty=room())
    fleet.run(pod("a", 7), ["crowded"])
    fleet.run(pod("b", 4), ["crowded"])
    spread = {"nri-cpuset/cpu-options": "distribute-cpus-across-cores"}
    assert fleet.ask(pod("c", 4, annotations=spread)).nodes == ["empty"]


def test_a_pod_that_prefers_isolated_cpus_goes_where_there_are_some():
    isolating = empty_node(rules(TWO_BY_EIGHT, isolated="4-7,12-15"))
    fleet = Paper(plain=room(), isolating=isolating)
    fleet.run(pod("a", 3), ["plain"])
    wish = {"nri-cpuset/cpu-options": "prefer-isolated-cpus"}
    assert fleet.ask(pod("b", 4, annotations=wish)).nodes == ["isolating"]


def test_a_pod_goes_where_it_can_be_near_its_port():
    books = World(rules(TWO_BY_EIGHT, topology=BEST_EFFORT)).books
    with_port = read_node(write_node(books, "active", {"eth1": [cpus("1")]}))
    fleet = Paper(portless=room(topology=BEST_EFFORT), far=with_port, near=with_port)
    fleet.run(pod("a", 3), ["portless"])
    fleet.run(pod("b", 8), ["far"])
    wanted = pod("c", 4, annotations={"nri-cpuset/near": "eth1"})
    assert fleet.ask(wanted).nodes == ["near"]
    assert fleet.ask(wanted, ["far"]).nodes == ["far"]


def test_a_pod_goes_where_its_memory_fits_beside_its_cpus():
    static = room(topology=BEST_EFFORT, static_memory=True)
    small = {node: replace(has, memory=GI // 2) for node, has in static.rules.capacity.items()}
    fleet = Paper(small=empty_node(replace(static.rules, capacity=small)), large=static)
    assert fleet.ask(pod("a", 4, memory=3 * GI // 4)).nodes == ["large"]


def test_the_search_finds_what_planning_on_every_node_would():
    machine, chance = grid(sockets=2, l3s=2, cores=6), Random(1)
    fleet = Paper(**{name: room(machine, topology=BEST_EFFORT) for name in "wxyz"})
    running, wide = [], 0
    for number in range(250):
        wanted = pod(f"pod-{number}", {"a": chance.choice(SIZES), "b": chance.choice((0.5, 3))})
        demand, nodes = wanted.demand, list(fleet.nodes.values())
        fits = {node: fit for node in nodes if isinstance(fit := demand.fit(node.room), Fit)}
        least = min((fit.looseness for fit in fits.values()), default=None)
        tightest = {node for node, fit in fits.items() if fit.looseness == least}
        assert set(offers(nodes, demand, lambda n, d=demand: n.fit(d), every=True)) == tightest
        if tightest:
            running.append(fleet.run(wanted))
            assert fleet.nodes[running[-1].node] in tightest
            wide += least != TIGHT
        while sum(len(node.room.free) for node in nodes) < 25:
            fleet.set_pod((gone := running.pop(chance.randrange(len(running)))).uid, None)
            fleet.end(gone)
    assert wide > 10


@pytest.mark.parametrize("count", [10, 200])
def test_a_pod_that_fits_tightly_is_planned_on_one_node_only(count):
    fleet, wanted = Paper(**{f"n{number}": room() for number in range(count)}), pod("a", 4)
    asked = []
    offers(fleet.nodes.values(), wanted.demand, lambda n: asked.append(n) or n.fit(wanted.demand))
    assert len(asked) == 1


def test_many_nodes_give_few_distinct_reasons_and_each_kind_one_in_full():
    misfits = {f"n{n}": Misfit("NotEnoughCPUs", f"only {n}") for n in range(1000)}
    assert set(worded(misfits | {"last": Misfit("Standby", "it is")}).values()) == {
        "NotEnoughCPUs: only 0",
        "NotEnoughCPUs: only 1",
        "NotEnoughCPUs",
        "Standby: it is",
    }
