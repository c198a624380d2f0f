import pytest

from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.workload import Qos
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Refusal
from tests.allocation.world import M8, M16, M32, MI, World, cpus, rules


def test_growing_and_shrinking_back_gives_the_first_set_and_the_pool_follows():
    world = World(rules(M8, "0-1"))
    world.pod("b", 1, Qos.BURSTABLE)
    world.run("b", 1)
    first = world.run("a", 2)
    grown = world.resize("a", 4)
    assert (len(grown), world.cpus("b")) == (4, M8.online - grown)
    assert first <= grown
    assert world.resize("a", 2) == first
    assert world.cpus("b") == M8.online - first
    assert world.resize("a", 1) <= first
    assert not world.throttled("a")
    assert world.kinds("a") == [Kind.ALLOCATED, Kind.GROWN, Kind.SHRUNK, Kind.SHRUNK]


@pytest.mark.parametrize("given_up", [0, 1])
def test_a_shrink_takes_the_core_whose_workers_have_stopped(given_up):
    world = World()
    first = world.run("a", 2)
    grown = world.resize("a", 6)
    core = [core for core in M16.cores.values() if core <= grown - first][given_up]
    world.pinned[world.running["a/app"].id] = [str(grown), *map(str, grown - core)]
    assert world.resize("a", 4) == grown - core


def test_a_change_of_memory_alone_changes_nothing():
    world = World()
    first = world.run("a", 4)
    assert world.resize("a", 4, memory=2 * MI) == first
    assert not world.running["a/app"].size.quota
    assert world.kinds("a") == [Kind.ALLOCATED]


def test_moves_between_shared_and_exclusive():
    world = World()
    world.run("a", 1.5)
    assert len(world.resize("a", 2)) == 2
    assert not world.throttled("a")
    assert world.resize("a", 1.5) == M16.online
    assert world.throttled("a")
    other = world.run("b", 2)
    assert world.cpus("a") == M16.online - other


def test_required_refuses_a_resize_into_the_pool():
    world = World()
    world.pod("a", 2, exclusive="required")
    first = world.run("a", 2)
    with pytest.raises(Refusal, match="1500m"):
        world.resize("a", 1.5)
    assert world.cpus("a") == first


def test_the_must_keep_set_outranks_age_and_bounds_a_shrink():
    world = World()
    first = world.run("a", 2)
    added = world.resize("a", 4) - first
    world.keep("a", added)
    assert world.resize("a", 2) == added
    for count in (1, 1.5):
        with pytest.raises(Refusal, match="not a subset of reusable CPUs"):
            world.resize("a", count)
    world.keep("a", "")
    assert len(world.resize("a", 1)) == 1


def test_one_foreign_cpu_spoils_a_must_keep_set():
    world = World()
    held = world.run("a", 2)
    asked = held | cpus("0")
    text = f"requested CPUs to be retained {asked} are not a subset of reusable CPUs {held}"
    with pytest.raises(Refusal, match=text):
        world.keep("a", asked)


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2), (1.5, 2), (2, 1.5)])
@pytest.mark.parametrize("outcome", ["failed", "unconfirmed"])
@pytest.mark.parametrize("settled_by", ["time", "a restart", "a crash"])
def test_an_unconfirmed_resize_holds_both_sets_until_it_is_settled(
    before, after, outcome, settled_by
):
    world = World()
    world.run("a", before)
    world.resize("a", after, outcome=outcome)
    assert len(world.books.taken) == max(int(n) for n in (before, after) if n == int(n))
    if settled_by == "time":
        world.wait(31)
    elif settled_by == "a restart":
        world.restart()
    else:
        world.stop("a")
    size = before if outcome == "failed" else after
    exclusive = size == int(size) and settled_by != "a crash"
    assert len(world.books.taken) == (size if exclusive else 0)


def test_a_container_recreated_at_a_refused_size_starts_on_its_cpus_and_grows_later():
    world = World(rules(M8))
    first = world.run("a", 2)
    world.run("b", 4)
    with pytest.raises(Refusal):
        world.resize("a", 6)
    world.stop("a")
    assert world.run("a", 6) == first
    assert "asks for 6 CPUs but runs on 2" in world.problem("a")
    world.delete("b")
    assert len(world.cpus("a")) == 6
    assert first <= world.cpus("a")
    assert not world.problem("a")


def test_a_memory_resize_is_booked_and_takes_no_node_away():
    world = World(rules(M32, static_memory=True))
    world.run("a", 2, memory=900 * MI)
    world.run("b", 2, memory=900 * MI)
    with pytest.raises(Refusal, match="memory"):
        world.run("c", 2, memory=300 * MI)
    mems = world.running["a/app"].mems
    world.resize("a", 2, memory=100 * MI)
    assert world.running["a/app"].mems == mems
    assert M32.nodes_of(world.run("c", 2, memory=200 * MI)) == mems


def test_idle_siblings_stay_out_of_the_pool_through_resizes_and_a_lost_store():
    world = World(rules(M16, "0,8"))
    world.pod("a", 4, cpu_options="idle-siblings")
    first = world.run("a", 4)
    grown = world.resize("a", 6)
    assert (len(first), len(grown), len(world.books.pool)) == (2, 3, 10)
    assert world.restart(keep_store=False) == []
    assert (world.cpus("a"), len(world.books.pool)) == (grown, 10)


def test_under_pod_scope_a_container_may_grow_onto_its_pods_other_node():
    world = World(rules(M32, topology="restricted", scope=Scope.POD))
    world.pod("a", 20)
    world.run("a/one", 12)
    first = world.run("a/two", 8)
    world.resize("a/one", 8)
    world.run("b", 6)
    assert first <= world.resize("a/two", 14)
    assert len(M32.nodes_of(world.cpus("a/two"))) == 2


@pytest.mark.parametrize("option", [None, "full-pcpus-only", "idle-siblings"])
def test_grant_order_survives_a_crash_between_the_reply_and_the_confirmation(option):
    world = World(rules(M16, "0,8", *filter(None, [option])))
    world.run("low", 2)
    first = world.run("a", 2)
    world.delete("low")
    second = world.resize("a", 4, outcome="unconfirmed")
    world.restart()
    third = world.resize("a", 6, outcome="unconfirmed")
    world.restart()
    assert [world.cpus("a"), world.resize("a", 4), world.resize("a", 2)] == [third, second, first]
