from contextlib import contextmanager

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import IDLE, SPIN, container, manifest, sidecar
from tests.lab.processes import cpulist
from tests.lab.product import README_COMMANDS
from tests.lab.switches import threads_of, traced

pytestmark = [pytest.mark.lab, pytest.mark.every_suite]

ASSERTED = "/run/systemd/system/kubepods-.slice.d/nri-cpuset.connected"
# The kernel would put these on idle CPUs, if it were allowed to.
SPREADS = f"for i in 1 2 3 4; do timeout 1 sh -c '{SPIN}' & done; wait; {IDLE}"


def spreading(name):
    return manifest(name, app=container("app", 2, then=SPREADS))


@contextmanager
def alone_on_their_cpus(node, *pods):
    """Check that, meanwhile, the kernel runs no other process on these pods' CPUs."""
    threads = {cpu: threads_of(node, pod) for pod in pods for cpu in pod.cpus()}
    with traced(node, threads) as switches:
        yield
        pid = min(threads[min(threads)])
        node.sh(f"kill -STOP {pid}; kill -CONT {pid}")  # So that it runs.
    assert switches, "the trace sees nothing"
    assert {each for each in switches if each.pid not in threads[each.cpu]} == set()


def arrives_during_an_upgrade(node, name):
    """Hold the new service while it starts, until a pod is waiting for it."""
    node.sh(f"systemd-run --unit=lab-upgrade {README_COMMANDS[-1]}")
    starting = eventually(lambda: int(node.service("MainPID")) or False)
    node.sh(f"kill -STOP {starting}")
    try:
        (pod,) = node.create(spreading(name))
        eventually(lambda: pod.uid.replace("-", "_") in node.sh("systemctl list-jobs"))
    finally:
        node.sh(f"kill -CONT {starting}")
    return pod


@pytest.mark.every_form
def test_exclusive_cpus_stay_exclusive_through_a_stop_an_upgrade_and_a_kill(node, form):
    absent = [{"name": "absent", "configMap": {"name": "absent"}}]
    mounts = container("app", 1, volumeMounts=[{"name": "absent", "mountPath": "/absent"}])
    (unmounted,) = node.create(manifest("unmounted", app=mounts, volumes=absent))
    allowed = f"cat {unmounted.cgroup}/cpuset.cpus.effective"
    eventually(lambda: node.sh(allowed) == "0-15")
    (steady,) = node.run(manifest("steady", 2, initContainers=[sidecar("proxy", "200m")]))
    cpus, threads = steady.first_cpus(), threads_of(node, steady)
    assert cpulist(node.sh(allowed)) == ALL - cpus
    assert {each.pid for each in node.processes() if each.in_a_pod and each.cpus & cpus} == threads
    node.undo.callback(node.sh, "systemctl start nri-cpuset")

    with alone_on_their_cpus(node, steady):
        node.sh("systemctl stop nri-cpuset")
        (confined,) = node.run(spreading("confined"))
        assert {each.cpus for each in node.processes() if confined.owns(each)} == {ALL - cpus}
        assert confined.first_cpus() == ALL - cpus
        if form == "service":
            patient = arrives_during_an_upgrade(node, "patient")
        else:
            node.sh("systemctl start nri-cpuset")
            (patient,) = node.create(spreading("patient"))
        assert len(patient.running().first_cpus()) == 2
        eventually(lambda: len(confined.cpus()) == 2)

    eventually(lambda: [len(threads_of(node, pod)) for pod in (confined, patient)] == [2, 2])
    pods = [steady, confined, patient]
    with alone_on_their_cpus(node, *pods):
        node.sh(f"kill -9 {node.service('MainPID')}")
        pods += node.run(spreading("racing"))
        eventually(lambda: len(pods[-1].cpus()) == 2)

    assert steady.cpus() == cpus
    assert len(frozenset().union(*(pod.cpus() for pod in pods))) == 8
    assert [pod.status()["restartCount"] for pod in pods] == [0] * 4


@pytest.mark.every_form
def test_with_wait_a_new_pod_waits_and_then_starts_pinned(node, form):
    if form == "chart-cgroupfs":
        pytest.skip("only systemd can make a pod wait")
    node.configure(hostIsolation="slices", whileAway="wait")
    (steady,) = node.run(manifest("steady", 2))
    cpus = steady.first_cpus()
    node.sh(f"test -e {ASSERTED}")

    with alone_on_their_cpus(node, steady):
        with node.without_daemon():
            node.sh(f"test -L {ASSERTED}")
            (waiting,) = node.create(spreading("waiting"))
            events = f"/api/v1/events?fieldSelector=involvedObject.uid={waiting.uid}"
            eventually(lambda: "FailedCreatePodContainer" in str(node.get(events)))
            assert node.sh(f"shopt -s nullglob; echo {waiting.cgroup}/*.scope") == ""
        assert len(waiting.running().first_cpus()) == 2

    assert not waiting.first_cpus() & cpus
    assert (steady.cpus(), steady.status()["restartCount"]) == (cpus, 0)


def test_a_reload_of_systemd_during_an_outage_changes_nothing(node):
    with_proxy = manifest("db", 2, initContainers=[sidecar("proxy", "200m")])
    pod, leaving = node.run(with_proxy, manifest("leaving", 1))
    cpus = pod.resize(3)
    eventually(lambda: pod.quotas() == ["max", "max"])
    node.delete(leaving)  # The pool moves, so the pods in it get their drop-ins.
    eventually(lambda: pod.cpus("proxy") == node.pool() == ALL - cpus)
    node.undo.callback(node.sh, "systemctl start nri-cpuset")
    node.sh("systemctl stop nri-cpuset")
    # As if the daemon had died before it could tell systemd.
    unit = node.sh(f"basename {pod.cgroup}")
    node.sh(f"sed -i '/^AllowedCPUs=./s/=.*/=0-15/' /run/systemd/transient/{unit}.d/50-AllowedC*")
    node.sh("systemctl daemon-reload")
    checks = node.sh("nri-cpuset doctor || true")

    assert (pod.cpus(), pod.quotas()) == (cpus, ["max", "max"])
    assert pod.cpus("proxy") == node.pool() == ALL - cpus
    assert cpulist(node.sh("cat /sys/fs/cgroup/system.slice/cpuset.cpus")) == ALL - cpus
    assert "confine: without the daemon" in checks
