import pytest

from nri_plugin.placement.request import Refusal
from tests.allocation.world import M32, MI, World, cpus, rules

NODE = M32.numa[0].memory_bytes


@pytest.fixture
def world():
    return World(rules(M32, static_memory=True, topology="single-numa-node"))


def booked(world):
    return [world.books.used[node].memory if node in world.books.used else 0 for node in (0, 1)]


def test_a_container_recreated_at_a_refused_size_gives_back_the_memory_it_no_longer_asks_for(world):
    world.run("other", 2, NODE)
    world.run("db", 2, NODE)
    world.stop("db")
    world.run("db", 100, MI)
    assert booked(world) == [NODE, MI]
    assert world.run("new", 2, NODE - MI)


def test_a_shrink_that_is_confirmed_after_we_gave_up_on_it_frees_its_memory(world):
    world.run("db", 2, NODE)
    world.down = True
    world.resize("db", 2, MI)
    world.down = False
    world.confirm("db")
    assert booked(world) == [MI, 0]


def test_a_container_recreated_with_more_memory_than_fits_is_charged_all_that_it_can_reach(world):
    world.run("other", 2, NODE // 2)
    world.run("db", 2, MI)
    assert booked(world) == [NODE // 2 + MI, 0]
    with pytest.raises(Refusal):
        world.resize("db", 2, NODE - MI)
    world.stop("db")
    world.run("db", 2, NODE - MI)
    assert booked(world) == [NODE, 0]
    world.delete("other")
    assert booked(world) == [NODE // 2, 0]
    world.wait(3)
    assert booked(world) == [NODE - MI, 0]


def test_a_shrink_frees_its_memory_on_a_node_that_is_held_for_pods_of_the_last_boot(world):
    world.run("gone", 2, NODE)
    world.run("gone-too", 2, NODE)
    world.reboot()
    world.run("db", 2, NODE)
    world.resize("db", 2, MI)
    assert sum(booked(world)) == 2 * NODE + MI


@pytest.mark.parametrize(("before", "after"), [(NODE, MI), (MI, NODE)])
def test_a_container_that_was_recreated_while_we_were_away_is_charged_its_new_limit(
    world, before, after
):
    world.run("db", 2, before)
    world.down = True
    world.stop("db")
    world.run("db", 2, after)
    world.restart()
    assert booked(world) == [after, 0]


def test_memory_is_charged_where_a_container_is_bound_and_not_where_its_namesake_was(world):
    world.run("db", 2, MI)
    world.down = True
    world.stop("db")
    world.run("db", 2, MI, cpuset="8,24")
    world.running["db/app"].mems = cpus("1")
    world.restart()
    assert booked(world) == [0, MI]


def test_without_a_store_those_that_are_bound_to_the_fewest_nodes_are_charged_first():
    world = World(rules(M32, static_memory=True, topology="best-effort"))
    world.run("wide", 2, NODE)
    world.running["wide/app"].mems = cpus("0-1")
    world.run("narrow", 2, NODE // 2)
    world.running["narrow/app"].mems = cpus("0")
    world.restart(keep_store=False)
    assert world.container("narrow").grant.booking.keys() == {0}
    assert booked(world) == [NODE, NODE // 2]


@pytest.mark.parametrize("limit", [NODE, 3 * NODE])
def test_a_running_container_that_does_not_fit_is_charged_all_that_it_can_reach(limit):
    world = World(rules(M32, static_memory=True, topology="best-effort"))
    world.run("other", 2, NODE // 2)
    world.run("db", 2, MI)
    world.down = True
    world.resize("db", 2, limit)
    world.restart()
    assert booked(world) == [NODE, 0]
