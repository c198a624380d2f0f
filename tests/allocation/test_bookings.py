import pytest

from nri_plugin.placement.request import Refusal
from tests.allocation.world import M32, MI, World, rules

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
