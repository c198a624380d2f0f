import pytest

from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.workload import Qos
from nri_plugin.placement.placer import Placer
from tests.allocation.world import M8, M16, World, cpus, rules
from tests.placement.support import grid


@pytest.fixture
def away():
    world = World()
    world.down = True
    return world


@pytest.mark.parametrize("keep_store", [True, False])
def test_a_restart_moves_and_updates_nothing(keep_store):
    world = World()
    world.pod("a", 3.5)
    world.run("a/side", 0.5)
    before = [world.run("a", 3), world.run("b", 1), world.resize("b", 5)][::2]
    assert world.restart(keep_store) == []
    assert [world.cpus("a"), world.cpus("b")] == before


def test_grant_order_must_keep_sets_and_holds_survive():
    world = World()
    world.run("x", 2)
    first = world.run("a", 2)
    world.delete("x")
    world.resize("a", 6)
    kept, held = world.run("b", 2), world.run("c", 2)
    world.keep("b", kept)
    world.stop("c")
    world.restart()
    assert world.resize("a", 2) == first
    assert (world.container("b").claim.keep, world.books.held) == (kept, held)


def test_containers_from_kubelets_static_policy_keep_their_cpus_or_are_widened_once(away):
    away.run("a", 2, cpuset="3,6")
    away.pod("b", 1, Qos.BURSTABLE)
    away.run("b", 1, cpuset="0-2,4-5,7-15")
    assert [update.setting.cpus for update in away.restart()] == [M16.online]
    assert away.cpus("a") == cpus("3,6")
    assert away.restart() == []
    away.delete("a")
    assert away.cpus("b") == M16.online


def test_what_started_meanwhile_is_pinned_late_around_what_ran_before():
    world = World()
    before = world.run("old", 4)
    world.down = True
    world.run("new", 2)
    world.restart()
    assert (world.cpus("old"), len(world.cpus("new"))) == (before, 2)
    assert world.kinds("new") == [Kind.PINNED_LATE]
    assert not world.throttled("new")


@pytest.mark.parametrize("keep_store", [True, False])
@pytest.mark.parametrize("count", [2, 6])
def test_a_resize_made_meanwhile_keeps_cpus(count, keep_store):
    world = World()
    before = world.run("a", 4)
    world.down = True
    world.resize("a", count)
    world.restart(keep_store)
    assert (len(world.cpus("a")), len(world.cpus("a") & before)) == (count, min(count, 4))


def test_a_container_restarted_meanwhile_gets_its_cpus_back():
    world = World()
    world.run("x", 4)
    before = world.run("a", 4)
    world.delete("x")
    world.down = True
    world.stop("a")
    world.run("a", 4)
    world.restart()
    assert world.cpus("a") == before


def test_what_does_not_fit_runs_shared_until_there_is_room(away):
    away.run("a", 10, cpuset="1-10")
    away.run("b", 10)
    away.restart()
    assert (away.cpus("b"), away.kinds("b")) == (cpus("0,11-15"), [Kind.DEGRADED])
    away.delete("a")
    assert len(away.cpus("b")) == 10
    assert not away.throttled("b")
    assert [update.setting.cpus for update in away.carry_updates()] == [away.cpus("b")]


def test_of_two_that_overlap_one_moves_and_only_off_the_overlap(away):
    away.run("a", 2, cpuset="1-2")
    away.run("b", 2, cpuset="2-3")
    away.restart()
    assert away.cpus("a") == cpus("1-2")
    assert (3 in away.cpus("b"), 2 in away.cpus("b"), len(away.cpus("b"))) == (True, False, 2)


def test_a_running_container_is_not_judged_again():
    world = World(rules(grid(cores=2), "0", "full-pcpus-only"))
    before = world.run("a", 2)
    assert world.restart(keep_store=False) == []
    assert world.cpus("a") == before


def test_one_left_on_a_cpu_that_is_now_reserved_stays_and_is_reported():
    world = World(rules(M8))
    before = world.run("a", 2)
    world.restart(new_rules=rules(M8, str(before.lowest), "strict-cpu-reservation"))
    assert world.cpus("a") == before
    assert "reserved" in world.problem("a")


def test_a_bad_annotation_does_not_unpin_a_running_container(away):
    away.pod("a", 2, exclusiv="true")
    away.run("a", 2, cpuset="1-2")
    away.restart()
    assert away.books.taken == cpus("1-2")
    assert Kind.DEGRADED in away.kinds("a")


def test_a_bug_with_one_container_spares_the_others(away, monkeypatch):
    place = Placer.place
    monkeypatch.setattr(
        Placer,
        "place",
        lambda self, asked, *rest: asked.cpus // (asked.cpus - 3) and place(self, asked, *rest),
    )
    away.run("a", 3)
    away.run("b", 2)
    away.restart()
    assert "ZeroDivisionError" in away.problem("a")
    assert len(away.cpus("b")) == 2


@pytest.mark.parametrize("options", ["full-pcpus-only", "idle-siblings"])
@pytest.mark.parametrize("keep_store", [True, False])
def test_a_container_larger_than_shares_can_say_keeps_its_size(options, keep_store):
    world = World(rules(grid(sockets=2, cores=96)))
    world.pod("a", 300, cpu_options=options)
    before = world.run("a", 300)
    spec = world.running["a/app"]
    spec.size = spec.size._replace(millicpus=256_000)
    world.restart(keep_store)
    assert (world.cpus("a"), len(world.books.taken)) == (before, 300)


def test_a_restart_does_not_give_held_cpus_to_a_container_that_waits():
    world = World(rules(M16, "0,8"))
    held = world.run("crashing", 4)
    world.run("big", 10)
    world.down = True
    world.run("waiting", 4)
    world.restart()
    world.stop("crashing")
    world.restart()
    assert world.run("crashing", 4) == held


def test_idle_siblings_that_were_pinned_late_stay_when_the_store_is_lost():
    world = World(rules(M16, "0,8", "idle-siblings"))
    world.run("low", 4)
    before = world.run("a", 4)
    world.delete("low")
    world.running["a/app"].cpus = cpus("")  # Only its cgroup has them.
    world.restart(keep_store=False)
    assert world.cpus("a") == before


def test_a_replacement_that_has_not_reached_the_spec_stays_when_the_store_is_lost():
    world = World()
    lost = world.run("a", 1)
    world.set_online(M16, M16.online - lost)
    world.set_online(M16, M16.online)
    replacement = world.cpus("a")
    world.restart(keep_store=False)
    assert world.cpus("a") == replacement != lost


def test_a_cgroup_that_has_drifted_onto_a_neighbour_does_not_displace_it():
    world = World()
    world.run("drifted", 2)
    neighbour = world.run("neighbour", 2)
    world.cpusets[world.running["drifted/app"].cgroup] = neighbour
    world.restart(keep_store=False)
    assert world.cpus("neighbour") == neighbour
    assert len(world.cpus("drifted") - neighbour) == 2


def test_room_for_resized_containers_survives():
    world = World()
    world.run("a", 2)
    grown = world.resize("a", 4)
    for come_back in (world.reconnect, world.restart):
        come_back()
        assert world.books.resized == grown


def test_a_bug_in_weighing_one_containers_evidence_spares_the_others(away):
    away.run("a", 2, cpuset="1-2")
    away.run("b", 2, cpuset="3-4")
    cursed = away.running["a/app"].id
    away.cpuset_of = lambda spec: 1 / (spec.id != cursed) and None
    away.restart()
    assert "ZeroDivisionError" in away.problem("a")
    assert away.cpus("b") == cpus("3-4")
