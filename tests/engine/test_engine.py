from functools import partialmethod

import pytest

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.events import ContainerRef, Kind
from nri_plugin.enforcement.actuator import Actuator
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.engine.mode import Mode
from nri_plugin.host.store import read_store
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import NO_SYSTEMD, World


def test_the_books_cannot_be_changed_outside_a_step():
    world = World()
    owned = world.run("a", 2)
    with pytest.raises(AssertionError, match="only in a step"):
        lifecycle.stop(world.books, world.running["a/app"].id)
    assert world.books.taken == owned


def test_an_outcome_is_stored_before_any_subscriber_hears_of_it():
    world, heard = World(), []
    world.engine.subscribe(lambda outcome: heard.append((outcome, read_store(world.run_dir).pods)))
    world.run("a", 2)
    outcome, stored = next(each for each in heard if each[0].events)
    assert outcome.records == stored != {}
    (event,) = outcome.events
    assert (event.kind, event.subject) == (Kind.ALLOCATED, ContainerRef("a", "ns", "a", "app"))
    with pytest.raises(AttributeError):
        outcome.events = ()


def test_a_failing_subscriber_stops_neither_the_step_nor_the_others():
    world, heard = World(), []
    world.engine.subscribe(lambda outcome: 1 / 0)
    world.engine.subscribe(heard.append)
    assert len(world.run("a", 2)) == 2
    assert heard


def test_a_refusal_leaves_owed_updates_for_a_reply_that_can_carry_them():
    world = World()
    world.run("first", 10)
    world.down = True
    world.run("late", 10)
    world.restart()
    world.exit("first")
    world.tell(lifecycle.stop_sandbox, "first", "s-first")
    with pytest.raises(Refusal):
        world.run("too-large", 99)
    assert [update.setting.cpus for update in world.carry_updates()] == [world.cpus("late")]


def test_a_resize_is_in_the_store_before_its_reply():
    world = World()
    world.run("a", 2)
    world.resize("a", 4, outcome="failed")
    assert len(read_store(world.run_dir).pods["a"].claims["app"].pending.restore().cpus) == 4


def test_a_synchronize_that_fails_leaves_the_books_and_the_store():
    world = World()
    owned = world.run("a", 2)
    world.engine.disconnected()
    with pytest.raises(AttributeError):
        world.engine.synchronize([None], [], {})
    assert (world.engine.mode, world.books.taken) == (Mode.DISCONNECTED, owned)
    assert list(read_store(world.run_dir).pods) == ["a"]


def test_a_snapshot_does_not_follow_later_steps():
    world = World()
    owned = world.run("a", 2)
    snapshot = world.engine.snapshot()
    world.resize("a", 4)
    world.reconnect()
    assert (snapshot.taken, snapshot.containers[0].grant.cpus) == (owned, owned)
    assert snapshot.health.connections == 1


class Broken(Actuator):
    def follow(self, books, outcome):
        raise OSError("no such interrupt")

    release = claim = partialmethod(follow, None, None)


def test_a_failing_actuator_stops_neither_the_cpusets_nor_the_events():
    class WithBroken(World):
        def make_enforcer(self):
            return Enforcer(Cpusets(self, NO_SYSTEMD), [Broken()], lambda work: work())

    world = WithBroken()
    world.run("shared", 0.5)
    owned = world.run("a", 2)
    assert (world.cpus("shared") & owned, world.kinds("a")) == (CpuSet(), [Kind.ALLOCATED])


def test_a_step_that_fails_at_its_end_does_not_block_the_next(monkeypatch):
    world = World()
    with monkeypatch.context() as patched:
        patched.setattr("nri_plugin.allocation.outcome.take_updates", lambda books: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            world.run("a", 2)
    assert len(world.run("b", 2)) == 2
