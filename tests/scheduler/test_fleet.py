"""The fleet's rules, on nodes of 7 + 8 free CPUs under single-numa-node."""

from dataclasses import replace

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.scheduler import fleet as module
from nri_plugin.scheduler.demand import Demand
from nri_plugin.scheduler.fleet import NOMINATION_S, PUBLISHING_S, RESERVATION_S, Declined
from tests.scheduler.support import Paper, pod, room

GI = 1 << 30
PREFERS = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}
REQUIRED = {"nri-cpuset/exclusive": "required"}


@pytest.mark.parametrize(
    ("wanted", "nodes"),
    [
        pytest.param(pod("a", 2), ["plain"], id="exclusive CPUs need an active node"),
        pytest.param(pod("a", 2, Qos.BURSTABLE), "all", id="a Burstable pod goes anywhere"),
        pytest.param(pod("a", 1.5), "all", id="so does a fraction of a CPU"),
        pytest.param(
            pod("a", 99, annotations={"nri-cpuset/exclusive": "false"}),
            "all",
            id="or one opted out",
        ),
        pytest.param(pod("a", 1.5, annotations=REQUIRED), [], id="what every node refuses waits"),
        pytest.param(pod("a", 1, Qos.BURSTABLE, annotations=REQUIRED), [], id="even if Burstable"),
        pytest.param(pod("a", 0.5, init={"i": 2}), ["plain"], id="an init container counts"),
        pytest.param(pod("a", 9), [], id="no NUMA node is large enough"),
        pytest.param(
            pod("a", 9, annotations={"nri-cpuset/topology-policy": "best-effort"}),
            ["plain"],
            id="unless the pod's own policy allows two",
        ),
        pytest.param(pod("a", {f"c{n}": 0.01 for n in range(201)}), [], id="past the limits"),
    ],
)
def test_who_is_offered_what(wanted, nodes):
    fleet = Paper(silent=None, standby=replace(room(), mode="standby"), plain=room())
    assert fleet.ask(wanted).nodes == (fleet.names if nodes == "all" else nodes)


def test_static_memory_keeps_a_shared_pod_off_a_node():
    fleet = Paper(silent=None, plain=room(), static=room(static_memory=True))
    assert fleet.ask(pod("a", 0.5, memory=GI // 2)).nodes == fleet.names
    assert fleet.ask(pod("b", 0.5, memory=GI + 1)).nodes == ["silent", "plain"]


def test_room_is_taken_from_the_offer_until_the_node_frees_it():
    fleet, first, second = Paper(n=room()), pod("a", 8), pod("b", 8)
    fleet.ask(first)
    assert fleet.reasons(second)
    bound = fleet.run(first)
    assert len(fleet.nodes["n"].room.free) == 7
    fleet.set_pod("a", None)
    assert fleet.reasons(second)
    fleet.take_changes()
    fleet.end(bound)
    assert fleet.take_changes() == {"n"}
    assert fleet.fits(second, "n")


def test_a_new_extender_finds_the_same_room_in_the_api():
    fleet, successor = Paper(n=room()), Paper(n=room())
    bound = {name: fleet.bind(pod(name, size)) for name, size in zip("abc", (3, 5, 2), strict=True)}
    successor.set_pods(dict(reversed(bound.items())))
    assert successor.nodes["n"].room.free == fleet.nodes["n"].room.free
    with pytest.raises(Declined, match="restarted"):
        successor.confirm("a", "n")
    successor.set_pods({})
    assert len(successor.nodes["n"].room.free) == 15


def test_another_schedulers_pod_is_counted_before_it_starts():
    fleet = Paper(n=room())
    fleet.set_pod("theirs", pod("theirs", 8, spec={"nodeName": "n"}))
    assert fleet.reasons(pod("ours", 8))


def test_pods_that_take_nothing_are_not_planned_at_each_change_of_their_node(monkeypatch):
    fleet, here, counted = Paper(n=room()), {"nodeName": "n"}, []
    opted_out = {"nri-cpuset/exclusive": "false"}
    monkeypatch.setattr(Demand, "counted", lambda _, room, uid, __: counted.append(uid) or room)
    fleet.set_pod("fraction", pod("fraction", 0.5, spec=here))
    fleet.set_pod("opted-out", pod("opted-out", 2, spec=here, annotations=opted_out))
    fleet.set_pod("whole", pod("whole", 2, spec=here))
    assert fleet.nodes["n"].room
    assert counted == ["whole"]


def test_a_shared_pod_on_its_way_takes_static_memory():
    fleet = Paper(n=room(static_memory=True))
    for name in "ab":
        fleet.set_pod(name, pod(name, 0.5, memory=GI, spec={"nodeName": "n"}))
    assert fleet.reasons(pod("c", 1))


def test_asking_again_does_not_reserve_twice():
    fleet = Paper(n=room())
    assert [fleet.ask(pod("a", 8)).nodes for _ in range(2)] == [["n"], ["n"]]


def test_a_late_question_about_a_bound_pod_takes_nothing_from_it():
    fleet = Paper(n=room())
    fleet.bind(pod("a", 8))
    with pytest.raises(Declined, match="bound to n"):
        fleet.offer(pod("a", 8), ["n"])
    assert fleet.reasons(pod("b", 8))


@pytest.mark.parametrize("taken", [False, True])
def test_a_lapsed_reservation_is_planned_again_at_the_bind(taken):
    fleet = Paper(n=room())
    fleet.ask(pod("slow", 8))
    fleet.now += RESERVATION_S + 1
    fleet.take_changes()
    if taken:
        fleet.bind(pod("quick", 8))
        with pytest.raises(Declined, match="no longer fits on n"):
            fleet.confirm("slow", "n")
    else:
        assert "4-7,12-15" in fleet.confirm("slow", "n")


def test_a_bind_is_declined_if_the_node_has_given_the_room_away():
    fleet, elsewhere = Paper(n=room()), Paper(n=room())
    fleet.ask(pod("a", 8))
    elsewhere.run(pod("resized", 8))
    fleet.publish("n", elsewhere.nodes["n"].published)
    with pytest.raises(Declined, match="no longer fits"):
        fleet.confirm("a", "n")


def test_a_pod_with_preferences_takes_room_only_where_it_is_bound():
    fleet = Paper(x=room(), y=room())
    assert fleet.ask(pod("a", 8, spec=PREFERS)).nodes == ["x", "y"]
    assert fleet.is_open("a")
    fleet.confirm("a", "y")
    assert fleet.ask(pod("b", 8, spec=PREFERS)).nodes == ["x"]


def preempted():
    """Return a fleet in which `urgent`, of 8 CPUs, waits for a victim that has 4 of them."""
    fleet = Paper(n=room(), other=room())
    fleet.run(pod("stays", 6), ["n"])
    victim = fleet.run(pod("victim", 4), ["n"])
    fleet.run(pod("other-victim", 8), ["other"])
    urgent = pod("urgent", 8, spec={"priority": 9}, status={"nominatedNodeName": "n"})
    fleet.set_pod("victim", victim._replace(deleting=True))
    fleet.set_pod("urgent", urgent)
    return fleet, victim, urgent


def test_only_victims_that_make_room_are_worth_it():
    fleet, _, urgent = preempted()
    assert fleet.worth_preempting(urgent, {"n": ["stays"], "other": ["other-victim"]}) == {"other"}
    assert fleet.worth_preempting(pod("web", 1, Qos.BURSTABLE), {"n": ["stays"]}) == {"n"}


def test_the_freed_room_is_kept_from_all_but_higher_priorities():
    fleet, _, urgent = preempted()
    assert fleet.ask(pod("low", 2), ["n"]).misfits["n"].reason == "KeptForAnother"
    assert fleet.fits(pod("harmless", 1), "n")
    assert fleet.fits(pod("higher", 2, spec={"priority": 10}), "n")
    fleet.set_pod("urgent", urgent._replace(nominated=""))
    fleet.take_changes()
    assert not fleet.fits(pod("low", 2), "n")
    fleet.now += NOMINATION_S + 1
    assert "n" in fleet.take_changes()
    assert fleet.fits(pod("low", 2), "n")


def test_nobody_else_is_preempted_while_the_node_has_yet_to_publish_the_victims_end():
    fleet, victim, urgent = preempted()
    fleet.set_pod("victim", None)
    assert not fleet.ask(urgent, ["n"]).nodes
    assert not fleet.worth_preempting(urgent, {"other": ["other-victim"]})
    fleet.end(victim)
    assert not fleet.worth_preempting(urgent, {"other": ["other-victim"]})
    assert fleet.ask(urgent).nodes == ["n"]


def test_a_pod_that_an_earlier_extender_turned_away_waits_for_any_node():
    fleet = Paper(n=room())
    fleet.take_changes()
    failed = {"type": "PodScheduled", "message": "0/1 nodes are available: 1 nri-cpuset: Standby"}
    fleet.set_pods({"a": pod("a", 2, status={"conditions": [failed]}), "b": pod("b", 2)})
    assert (fleet.waiting, fleet.take_changes()) == ({"a": None}, {"n"})


def test_planning_that_runs_out_of_time_goes_on_at_the_next_attempt(monkeypatch):
    fleet, wanted = Paper(**{f"n{number}": room() for number in range(5)}), pod("a", 9)
    plan = type(wanted.demand).fit

    def slowly(*arguments):
        fleet.now += module.PLANNING_S * 0.4
        return plan(*arguments)

    assert wanted.demand.exclusive
    monkeypatch.setattr(type(wanted.demand), "fit", slowly)
    with pytest.raises(Declined, match="takes more than 2 s"):
        fleet.ask(wanted)
    assert fleet.reasons(wanted) == ["TopologyAffinityError"] * 5


@pytest.mark.parametrize("published", [True, False])
def test_a_better_gap_is_waited_for_until_it_is_published_or_overdue(published):
    fleet = Paper(n=room())
    old = fleet.run(pod("old", 3))
    fleet.run(pod("stays", 4))
    fleet.set_pod("old", None)
    assert fleet.expects_better(pod("same", 3), ["n"])
    assert not fleet.expects_better(pod("too large for it", 8), ["n"])
    if published:
        fleet.end(old)
    else:
        fleet.now += PUBLISHING_S + 0.1
    assert not fleet.expects_better(pod("same", 3), ["n"])


def test_a_node_that_breaks_the_planner_is_only_left_out():
    fleet = Paper(broken=replace(room(), placer=object()), sound=room())
    fleet.set_pod("theirs", pod("theirs", 2, spec={"nodeName": "broken"}))
    assert fleet.ask(pod("a", 8)).nodes == ["sound"]
    assert fleet.reasons(pod("b", 8)) == ["InternalError", "TopologyAffinityError"]
