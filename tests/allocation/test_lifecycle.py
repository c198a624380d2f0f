from dataclasses import replace

import pytest

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.workload import DeviceHints, Qos
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Locality, Refusal
from nri_plugin.topology.machine import Machine
from tests.allocation.world import M8, M16, M32, MI, World, cpus, rules


@pytest.mark.parametrize(
    ("count", "pod", "exclusive"),
    [
        pytest.param(2, {}, True, id="a whole number in a Guaranteed pod"),
        pytest.param(1.5, {}, False, id="a fraction"),
        pytest.param(2, {"qos": Qos.BURSTABLE}, False, id="a Burstable pod"),
        pytest.param(2, {"exclusive": "false"}, False, id="the pod opts out"),
    ],
)
def test_who_is_exclusive(count, pod, exclusive):
    world = World()
    world.pod("a", count, **pod)
    assert len(world.run("a", count)) == (2 if exclusive else 16)
    assert world.throttled("a") != exclusive


def test_too_large_a_request_is_refused_with_the_numbers():
    world = World(rules(M8))
    world.run("a", 4)
    text = "not enough cpus available to satisfy request: requested=4, available=3"
    for _ in range(3):
        with pytest.raises(Refusal, match=text):
            world.run("b", 4)
    assert [event.repeats for event in world.events if event.kind is Kind.REFUSED] == [0, 1, 2]


@pytest.mark.parametrize("pod", [{}, {"qos": Qos.BURSTABLE}])
def test_required_refuses_what_would_run_shared(pod):
    world = World()
    world.pod("a", 2, exclusive="required", **pod)
    with pytest.raises(Refusal, match="exclusive is required, but"):
        world.run("a", 2 if pod else 1.5)


def test_required_lets_a_debug_container_in_and_it_ends_no_hold():
    world = World()
    world.pod("a", 2, exclusive="required")
    first = world.run("a", 2)
    world.stop("a")
    world.run("a/debug", 0, memory=0)
    assert world.books.held == first


def test_a_sidecar_stays_off_its_neighbours_cpus_and_follows_the_pool():
    world = World()
    world.pod("a", 2.5)
    world.run("a/side", 0.5)
    taken = world.run("a", 2) | world.run("b", 4)
    assert world.cpus("a/side") == M16.online - taken
    world.delete("b")
    assert world.cpus("a/side") == M16.online - world.cpus("a")


def test_a_restarted_container_gets_the_same_cpus_despite_a_newcomer():
    world = World()
    first = world.run("a", 4)
    world.stop("a")
    assert first <= world.books.pool
    assert not world.run("b", 4) & first
    assert world.run("a", 4) == first


def test_a_successor_created_before_the_stop_keeps_the_cpus_after_it():
    world = World(rules(M8))
    first = world.run("a", 6)
    old = world.exit("a", visibly=False)
    assert world.run("a", 6) == first
    world.report_stop(old)
    assert world.books.taken == first


def test_held_cpus_go_to_a_pod_that_would_otherwise_be_refused():
    world = World(rules(M8))
    world.run("a", 4)
    world.stop("a")
    assert len(world.run("b", 6)) == 6
    with pytest.raises(Refusal, match="not enough cpus"):
        world.run("a", 4)


def test_finished_jobs_hold_nothing():
    world = World(rules(M8, "0-1"))
    for job in range(80):
        if job >= 6:
            world.delete(f"job{job - 6}")
        assert len(world.run(f"job{job}", 1)) == 1
        assert not world.books.held


@pytest.mark.parametrize("stop", ["on time", "late", "late, and the exit unseen"])
def test_an_init_containers_cpus_are_free_for_all(stop):
    world = World()
    world.pod("a", 4)
    world.run("a/init", 4)
    init = world.exit("a/init", visibly="unseen" not in stop)
    if stop == "on time":
        world.report_stop(init)
    world.run("a", 4)
    world.report_stop(init)
    assert len(world.cpus("a")) == 4
    assert world.books.taken == world.cpus("a")
    assert not world.books.held
    assert not world.throttled("a")


def test_a_removed_init_container_and_a_restart_leave_the_app_its_cpus():
    world = World(rules(M8, "0-3"))
    world.pod("a", 4)
    init = world.run("a/init", 4)
    gone = world.exit("a/init")
    world.report_stop(gone)
    app = world.run("a", 2)
    world.report_stop(gone)
    world.restart()
    assert app <= init
    assert (world.cpus("a"), world.books.pool) == (app, M8.online - app)


def test_one_containers_restart_does_not_end_anothers_hold():
    world = World()
    world.pod("a", 4)
    sidecar = world.run("a/side", 2)
    world.run("a", 2)
    world.stop("a/side")
    world.stop("a")
    world.run("a", 2)
    assert world.books.held == sidecar


def test_with_pod_level_resources_the_second_container_runs_shared():
    world = World()
    world.pod("a", 4)
    first = world.run("a/one", 4)
    assert world.run("a/two", 4) == M16.online - first
    assert world.quotas["kubepods/poda"] == 400_000
    world.stop("a/one")
    assert world.run("a/one", 4) == first
    world.restart(keep_store=False)
    assert world.books.taken == first


def test_a_stale_pod_total_is_no_cap():
    world = World()
    world.pod("a", 4)
    for name in ("a/one", "a/two"):
        world.run(name, 2)
    grown = [world.resize(name, 4) for name in ("a/one", "a/two")]
    world.stop("a/two")
    assert world.run("a/two", 4) == grown[1]
    assert not world.throttled("a/two")


def test_a_late_stop_of_an_earlier_sandbox_spares_the_new_one():
    world = World()
    first = world.run("a", 2)
    world.exit("a")
    world.pods["a"] = replace(world.pods["a"], sandbox="second")
    assert world.run("a", 2) == first
    world.tell(lifecycle.stop_sandbox, "a", "s-a")
    assert world.books.taken == first


def test_cpus_come_to_the_devices():
    world = World(rules(M32))
    near = DeviceHints((Locality("gpu", cpus("1")),))
    assert world.run("a", 2, hints=near) <= M32.cpus_by_node[1]
    assert world.resize("a", 6) <= M32.cpus_by_node[1]


def test_unknown_devices_are_counted_under_best_effort_and_refused_under_a_strict_policy():
    world, silent = World(rules(M32)), DeviceHints(unknown="kubelet did not answer")
    world.run("a", 2, hints=silent)
    assert world.kinds("a") == [Kind.HINT_MISSING, Kind.ALLOCATED]
    world.pod("b", 2, topology_policy="restricted")
    with pytest.raises(Refusal, match="kubelet did not answer"):
        world.run("b", 2, hints=silent)


def test_pod_scope_keeps_a_pods_containers_on_one_node():
    world = World(rules(M32, topology="single-numa-node", scope=Scope.POD))
    world.run("filler", 8)
    world.pod("a", 10)
    assert len(M32.nodes_of(world.run("a/one", 4) | world.run("a/two", 6))) == 1


def with_hugepages_on_node_1(**policy):
    numa = [M32.numa[0], replace(M32.numa[1], hugepages={2 * MI: 100})]
    world = World(rules(Machine("", M32.cpus.values(), numa), **policy))
    for name in "ab":
        world.pod(name, 2.5).hugepages = {"hugepages-2Mi": 128 * MI}
    return world


def test_a_pods_huge_pages_are_booked_once_and_draw_all_its_containers():
    world = with_hugepages_on_node_1(static_memory=True)
    world.run("a/side", 0.5)
    assert world.run("a", 2) <= M32.cpus_by_node[1]
    assert [world.running[key].mems for key in ("a/side", "a/app")] == [cpus("1")] * 2
    for keep_store in (True, False):
        world.restart(keep_store)
        with pytest.raises(Refusal, match=r"hugepages-2Mi.*128Mi.*128Mi.*200Mi"):
            world.run("b", 2)
    world.delete("a")
    assert world.run("b", 2) <= M32.cpus_by_node[1]


def test_without_static_memory_huge_pages_only_steer():
    world = with_hugepages_on_node_1()
    assert world.run("a", 2) <= M32.cpus_by_node[1]
    assert not world.running["a/app"].mems
    assert len(world.run("b", 2)) == 2


def test_an_init_container_that_runs_again_in_a_new_sandbox_holds_nothing_either():
    world = World()
    for _ in range(2):
        world.pod("a", 6)
        world.run("a/init", 6)
        world.stop("a/init")
        world.run("a", 2)
        assert not world.books.held
        world.delete("a")
