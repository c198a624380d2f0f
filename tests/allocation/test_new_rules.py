from dataclasses import replace

import pytest

from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import Resources
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M8, M16, M32, MI, World, cpus, rules


def test_a_cpu_that_goes_offline_is_replaced_and_nobody_else_moves():
    world = World()
    before, other = world.run("a", 4), world.run("b", 4)
    lost = CpuSet.of([before.lowest])
    world.set_online(M16, M16.online - lost)
    assert len(world.cpus("a")) == 4
    assert before - lost <= world.cpus("a")
    assert world.cpus("b") == other


def test_without_a_replacement_it_waits_for_the_cpu_to_return():
    world = World(rules(M8))
    before = world.run("a", 7)
    world.set_online(M8, cpus("0-6"))
    assert (world.cpus("a"), world.books.pool) == (cpus("1-6"), cpus("0"))
    assert world.problem("a")
    world.set_online(M8, M8.online)
    assert (world.cpus("a"), world.problem("a")) == (before, "")


def test_switching_smt_off_keeps_each_container_at_its_size():
    world = World()
    world.run("a", 4)
    world.run("b", 2)
    world.set_online(M16, cpus("0-7"))
    assert [len(world.cpus(name)) for name in "ab"] == [4, 2]
    assert not world.cpus("a") & world.cpus("b")


def test_a_hold_that_lost_a_cpu_is_made_up_for_its_successor():
    world = World()
    before = world.run("a", 4)
    world.stop("a")
    world.set_online(M16, M16.online - CpuSet.of([before.lowest]))
    assert (len(world.run("a", 4)), len(world.cpus("a") & before)) == (4, 3)


def test_where_cores_must_be_whole_a_broken_one_is_replaced():
    world = World(rules(M16, "0,8", "full-pcpus-only"))
    before = world.run("a", 4)
    world.set_online(M16, M16.online - CpuSet.of([before.lowest]))
    assert (len(world.cpus("a")), len(world.cpus("a") & before)) == (4, 2)


@pytest.mark.parametrize("static_before", [True, False], ids=["booked", "never booked"])
def test_memory_that_no_longer_fits_stops_only_a_resize_that_asks_for_more(static_before):
    world = World(rules(M16, static_memory=static_before))
    before = world.run("a", 4, memory=900 * MI)
    smaller = {0: Resources(memory=500 * MI)}
    world.reload(replace(rules(M16, static_memory=True), capacity=smaller))
    assert world.resize("a", 2, memory=900 * MI) <= before
    assert len(world.resize("a", 3, memory=800 * MI)) == 3
    world.set_online(M16, M16.online - CpuSet.of([world.cpus("a").lowest]))
    assert len(world.cpus("a")) == 3
    with pytest.raises(Refusal, match="NotEnoughMemory"):
        world.resize("a", 3, memory=801 * MI)


@pytest.mark.parametrize(("before", "after"), [((), ("idle-siblings",)), (("idle-siblings",), ())])
def test_a_change_of_options_does_not_change_which_threads_run(before, after):
    world = World(rules(M16, "0,8", *before, static_memory=True))
    running = world.run("a", 4)
    world.restart(new_rules=rules(M16, "0,8", *after, static_memory=True))
    assert world.resize("a", 4, memory=2 * MI) == running
    assert running <= world.resize("a", 6, memory=2 * MI)


@pytest.mark.parametrize("by", ["reload", "restart"])
def test_static_memory_turned_on_books_what_runs(by):
    world = World(rules(M32, topology="single-numa-node"))
    nodes = [M32.nodes_of(world.run(name, 10, memory=900 * MI)) for name in "ab"]
    assert nodes[0] != nodes[1]
    getattr(world, by)(new_rules=rules(M32, topology="single-numa-node", static_memory=True))
    with pytest.raises(Refusal, match="memory"):
        world.run("c", 2, memory=900 * MI)
