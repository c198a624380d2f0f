import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, OUR_CGROUP
from tests.lab.pods import container, manifest
from tests.lab.processes import cpulist
from tests.lab.product import README_COMMANDS

pytestmark = pytest.mark.lab


def assert_apart(node, pods, size):
    """Each has `size` CPUs that no other pod's process is allowed on."""
    for pod in pods:
        assert len(pod.cpus()) == size, pod
        assert node.intruders(pod) == [], pod
        assert pod.quotas() == ["max", "max"], pod


def test_the_watchdog_restarts_a_stuck_daemon_which_adopts_what_it_missed(node):
    (old,) = node.run(manifest("old", 2))
    cpus, stuck = old.first_cpus(), node.service("MainPID")

    node.sh(f"kill -STOP {stuck}")
    (missed,) = node.run(manifest("missed", 2))
    assert missed.first_cpus() == ALL - cpus
    assert node.pool() == ALL - cpus

    eventually(lambda: node.service("MainPID") not in ("0", stuck))
    assert "Watchdog timeout" in node.journal("--boot")
    node.connected()
    eventually(lambda: assert_apart(node, [old, missed], 2))
    assert old.cpus() == cpus
    assert "default/missed/app" in node.sh("nri-cpuset events --kind pinned_late")


def test_running_pods_never_notice_a_kill_for_memory_during_churn(node):
    # Prints its CPUs whenever they change.
    watch = """trap exit TERM; while sleep 0.5; do
        set -- $(grep Cpus_allowed_list /proc/self/status)
        [ "$2" = "$last" ] || echo "now on $2"; last=$2
    done"""
    steady = manifest("steady", app=container("app", 2, then=watch))
    steady, leaving = node.run(steady, manifest("leaving", 2))
    cpus, kills = steady.cpus(), node.journal("--boot").count("oom-kill")

    arriving = node.create(manifest("first", 2), manifest("second", 2))
    node.kubectl("delete", "pod", "leaving", "--wait=false")
    eventually(lambda: bool(node.sh(f"ls -d {arriving[0].cgroup}/*.scope")))
    node.sh(f"echo 4M >{OUR_CGROUP}/memory.max")
    assert steady.cpus() == cpus
    assert not node.pool() & cpus
    arriving += node.run(manifest("third", 2))
    node.delete(leaving)

    assert node.journal("--boot").count("oom-kill") > kills
    node.connected()
    eventually(lambda: assert_apart(node, [steady, *(pod.running() for pod in arriving)], 2))
    eventually(lambda: len(node.pool()) == len(ALL) - 8)
    assert steady.cpus() == cpus
    assert steady.log().count("now on") == 1
    assert steady.status()["restartCount"] == 0


@pytest.mark.thorough
def test_pods_start_exclusive_while_systemd_keeps_reloading(node):
    connections = node.metric("connections_total")
    loop = "while sleep 1; do systemctl daemon-reload; done"
    node.sh(f"systemd-run --unit=lab-reloads sh -c '{loop}'")
    try:
        pods = node.run(*(manifest(name, 2, hostPID=True) for name in ("first", "second")))
        assert_apart(node, pods, 2)
    finally:
        node.sh("systemctl stop lab-reloads")

    for pod in pods:
        cpus, seen = pod.first_cpus(), pod.first_sight()
        assert len(cpus) == 2
        for neighbour in node.neighbours():
            assert {each.cpus & cpus for each in seen if neighbour.owns(each)} == {frozenset()}
    assert node.metric("connections_total") == connections, "a reply came too late"


@pytest.mark.every_form
def test_a_held_cpu_that_goes_offline_is_replaced(node):
    (pod,) = node.run(manifest("db", 4))
    first = pod.first_cpus()
    lost = max(first)
    switch = f"/sys/devices/system/cpu/cpu{lost}/online"

    node.sh(f"echo 0 >{switch}")
    node.undo.callback(node.sh, f"echo 1 >{switch}")
    eventually(lambda: len(pod.cpus() - {lost}) == 4)
    cpus = pod.cpus()
    assert cpus > first - {lost}
    eventually(lambda: node.pool() == ALL - cpus - {lost})

    node.sh(f"echo 1 >{switch}")
    eventually(lambda: node.pool() == ALL - cpus)
    assert pod.cpus() == cpus
    assert pod.status()["restartCount"] == 0


def test_the_quota_that_each_try_of_a_refused_resize_puts_back_is_lifted_without_blame(node):
    (pod,) = node.run(manifest("db", 2, annotations={"topology-policy": "single-numa-node"}))
    repairs, rounds = node.metric("drift_repairs_total"), set()
    pod.ask_for(10)
    pod.resize_refusal()
    eventually(
        lambda: rounds.add(node.metric("last_self_check_timestamp_seconds")) or len(rounds) > 6
    )
    eventually(lambda: pod.quotas() == ["max", "max"])
    assert node.metric("drift_repairs_total") == repairs
    assert node.metric("overlapping_cpus") == 0


@pytest.mark.every_suite
def test_without_a_system_bus_properties_are_set_and_cleared(node):
    bus, allowed = "dbus.socket dbus.service", "kubepods-burstable.slice"
    node.undo.callback(node.sh, README_COMMANDS[-1])
    node.undo.callback(node.sh, f"systemctl unmask --runtime {bus}; systemctl start {bus}")
    node.sh(f"systemctl mask --runtime --now {bus}")
    (pod,) = node.run(manifest("db", 2))
    pool = ALL - pod.first_cpus()
    eventually(lambda: cpulist(node.service("AllowedCPUs", allowed).replace(" ", ",")) == pool)
    assert node.pool() == pool
    assert "through systemd, at /run/systemd/private" in node.journal("--lines=20")

    node.delete(pod)
    node.sh("nri-cpuset uninstall")
    assert (node.service("AllowedCPUs", allowed), node.pool()) == ("", ALL)
