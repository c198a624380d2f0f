from contextlib import suppress

import pytest

from nri_plugin.allocation.events import Kind
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import MI, World, rules
from tests.placement.support import TWO_L3S


@pytest.fixture
def announced():
    world = World()
    world.pod("a", 4, scale_down_delay="5s")
    world.run("a", 4)
    with pytest.raises(Refusal, match="put off until 1970-01-01T00:16:45Z"):
        world.resize("a", 2)
    return world


def test_a_shrink_with_notice_waits_and_then_gives_what_was_announced(announced):
    coming = announced.container("a").claim.notice.coming.cpus
    announced.wait(4)
    announced.restart()
    with pytest.raises(Refusal, match="00:16:45Z"):
        announced.resize("a", 2)
    announced.wait(1)
    announced.pinned[announced.running["a/app"].id] = map(str, announced.cpus("a") - coming)
    assert announced.resize("a", 2) == coming


def test_a_notice_that_kubelet_stops_asking_for_is_withdrawn(announced):
    announced.wait(10)
    assert announced.kinds("a")[-1] is Kind.NOTICE_WITHDRAWN
    with pytest.raises(Refusal, match="put off"):
        announced.resize("a", 2)


def test_a_kubelet_that_asks_seldom_still_gets_its_shrink(announced):
    announced.wait(60)
    with pytest.raises(Refusal, match="put off"):
        announced.resize("a", 2)
    announced.wait(60)
    assert len(announced.resize("a", 2)) == 2


def test_growth_withdraws_a_notice_and_does_not_wait(announced):
    assert len(announced.resize("a", 6)) == 6
    assert Kind.NOTICE_WITHDRAWN in announced.kinds("a")


def test_a_must_keep_set_that_contradicts_a_notice_starts_a_new_one(announced):
    kept = max(announced.cpus("a") - announced.container("a").claim.notice.coming.cpus)
    announced.keep("a", kept)
    announced.wait(5)
    with pytest.raises(Refusal, match="put off"):
        announced.resize("a", 2)
    announced.wait(5)
    assert CpuSet.of([kept]) <= announced.resize("a", 2)


def test_a_shrink_that_passes_while_we_are_away_still_waits_for_its_deadline(announced):
    before, coming = announced.cpus("a"), announced.container("a").claim.notice.coming.cpus
    announced.wait(2)
    announced.down = True
    announced.resize("a", 2)
    announced.pinned[announced.running["a/app"].id] = [str(before - coming)]
    announced.restart()
    announced.wait(2)
    assert (announced.cpus("a"), announced.throttled("a")) == (before, False)
    announced.wait(1)
    assert (announced.cpus("a"), announced.problem("a")) == (coming, "")


@pytest.mark.parametrize(("size", "left"), [(2, 2), (1.5, 0)])
def test_a_shrink_first_asked_for_while_we_are_away_gets_its_notice(size, left):
    world = World()
    world.pod("a", 4, scale_down_delay="30s")
    before = world.run("a", 4)
    world.down = True
    world.resize("a", size)
    world.restart()
    for _ in range(10):
        assert world.cpus("a") == before
        world.wait(3)
    assert len(world.books.taken) == left
    assert world.kinds("a").count(Kind.NOTICE_GIVEN) == 1


@pytest.fixture
def shrunk_while_away():
    world = World()
    world.pod("a", 4, scale_down_delay="5s")
    world.run("a", 4)
    world.down = True
    world.resize("a", 2)
    world.restart()
    return world


@pytest.mark.parametrize("size", [1, 3])
def test_a_further_shrink_takes_over_such_a_notice(shrunk_while_away, size):
    for _ in range(2):
        with pytest.raises(Refusal, match="put off"):
            shrunk_while_away.resize("a", size)
        shrunk_while_away.wait(3)
    assert len(shrunk_while_away.resize("a", size)) == size


def test_a_change_of_memory_alone_leaves_such_a_notice_standing(shrunk_while_away):
    shrunk_while_away.wait(3)
    shrunk_while_away.resize("a", 2, memory=2 * MI)
    shrunk_while_away.wait(3)
    assert len(shrunk_while_away.cpus("a")) == 2


def test_cpus_given_on_a_wrong_guess_go_back_without_notice():
    world = World()
    world.totals["mesh"] = 6000
    world.pod("mesh", 6, scale_down_delay="60s")
    assert len(world.run("mesh/sidecar", 6, 2 * MI)) == 6
    world.run("mesh/app", 1)
    assert len(world.books.taken) == 1


@pytest.fixture
def about_to_move():
    world = World(rules(TWO_L3S))
    world.pod("db", 2, scale_down_delay="5s", retain="false")
    before = world.run("db", 2)
    world.run("neighbour", 5)
    with pytest.raises(Refusal, match=f"the move from {before} to 4-5,12-13 is put off"):
        world.resize("db", 4)
    world.wait(3)
    with pytest.raises(Refusal, match="put off"):
        world.resize("db", 4)
    world.wait(3)
    assert world.cpus("db") == before
    return world


def test_a_growth_that_gives_cpus_up_has_its_notice_too(about_to_move):
    assert about_to_move.resize("db", 4) == CpuSet.parse("4-5,12-13")


def test_a_move_whose_cpus_have_gone_to_another_is_announced_anew(about_to_move):
    assert about_to_move.run("newcomer", 2) == CpuSet.parse("4,12")
    with pytest.raises(Refusal, match="to 5-6,13-14 is put off"):
        about_to_move.resize("db", 4)


def test_a_growth_that_need_not_move_any_more_waits_no_longer(about_to_move):
    before = about_to_move.cpus("db")
    about_to_move.run("newcomer", 2)
    about_to_move.delete("neighbour")
    assert before <= about_to_move.resize("db", 4)


def test_a_move_does_not_take_the_last_of_the_shared_pool():
    world = World(rules(TWO_L3S, "0", "strict-cpu-reservation"))
    world.pod("db", 2, retain="false", scale_down_delay="5s")
    world.run("db", 2)
    world.run("neighbour", 5)
    with pytest.raises(Refusal, match="the move from"):
        world.resize("db", 4)
    world.run("passing", 4)
    world.run("newcomer", 3)
    world.delete("passing")
    world.run("last", 1)
    assert world.books.pool == world.container("db").claim.notice.coming.cpus
    world.wait(5)
    with suppress(Refusal):
        world.resize("db", 4, outcome="failed")
    assert not world.books.pool & world.books.rules.reserved
