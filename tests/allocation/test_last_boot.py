import pytest

from tests.allocation.world import M32, MI, World, rules


@pytest.fixture
def world():
    return World(rules(M32, static_memory=True))


def start_with_init(world):
    world.run("db/init", 8, 500 * MI)
    world.stop("db/init")
    return world.run("db/app", 2, MI)


def test_an_init_container_that_we_first_see_after_a_reboot_is_taken_for_one(world):
    world.pod("db", 8)
    world.down = True
    start_with_init(world)
    world.restart()
    before = world.cpus("db/app")
    world.reboot()
    assert start_with_init(world) == before
    assert not world.books.held
    assert sum(each.memory for each in world.books.used.values()) == MI
    world.stop("db/app")
    assert world.books.held == before


def test_a_container_that_had_not_started_before_a_reboot_keeps_its_cpus_after_it(world):
    world.pod("db", 4)
    second = world.run("db/second", 2)
    world.reboot()
    first = world.run("db/first", 2)
    assert not first & world.run("db/second", 2)
    assert len(first) == len(second)
    world.stop("db/first")
    assert world.books.held == first
