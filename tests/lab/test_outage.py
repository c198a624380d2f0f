import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import IDLE, SPIN, container, manifest, sidecar
from tests.lab.processes import cpulist
from tests.lab.product import README_COMMANDS
from tests.lab.switches import threads_of, traced

pytestmark = pytest.mark.lab

ASSERTED = "/run/systemd/system/kubepods-.slice.d/nri-cpuset.connected"
# The kernel would put these on idle CPUs, if it were allowed to.
SPREADS = f"for i in 1 2 3 4; do timeout 1 sh -c '{SPIN}' & done; wait; {IDLE}"


def spreading(name):
    return manifest(name, app=container("app", 2, then=SPREADS))


@pytest.mark.every_suite
def test_exclusive_cpus_stay_exclusive_through_a_stop_an_upgrade_and_a_kill(node):
    absent = [{"name": "absent", "configMap": {"name": "absent"}}]
    mounts = container("app", 1, volumeMounts=[{"name": "absent", "mountPath": "/absent"}])
    (unmounted,) = node.create(manifest("unmounted", app=mounts, volumes=absent))
    eventually(lambda: node.sh(f"cat {unmounted.cgroup}/cpuset.cpus") == "0-15")
    (steady,) = node.run(manifest("steady", 2, initContainers=[sidecar("proxy", "200m")]))
    cpus, threads = steady.first_cpus(), threads_of(node, steady)
    assert cpulist(node.sh(f"cat {unmounted.cgroup}/cpuset.cpus")) == ALL - cpus
    assert {each.pid for each in node.processes() if each.in_a_pod and each.cpus & cpus} == threads
    node.undo.callback(node.sh, "systemctl start nri-cpuset")

    with traced(node, cpus) as switches:
        node.sh("systemctl stop nri-cpuset")
        (confined,) = node.run(spreading("confined"))
        assert {each.cpus for each in node.processes() if confined.owns(each)} == {ALL - cpus}
        assert confined.first_cpus() == ALL - cpus

        # The upgrade's new daemon is held while it starts, until a pod is waiting for it.
        node.sh(f"systemd-run --unit=lab-upgrade {README_COMMANDS[-1]}")
        starting = eventually(lambda: int(node.service("MainPID")) or False)
        node.sh(f"kill -STOP {starting}")
        try:
            (patient,) = node.create(spreading("patient"))
            eventually(lambda: patient.uid.replace("-", "_") in node.sh("systemctl list-jobs"))
        finally:
            node.sh(f"kill -CONT {starting}")
        assert len(patient.running().first_cpus()) == 2
        eventually(lambda: len(confined.cpus()) == 2)
        assert len(cpus | confined.cpus() | patient.cpus()) == 6

        node.configure(hostIsolation="slices", whileAway="wait")
        node.undo.callback(node.sh, "systemctl start nri-cpuset")
        node.sh(f"test -e {ASSERTED}")
        node.sh(f"kill -9 {node.service('MainPID')}; systemctl stop nri-cpuset; test -L {ASSERTED}")
        (waiting,) = node.create(spreading("waiting"))
        events = "/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid=" + waiting.uid
        eventually(lambda: "FailedCreatePodContainer" in str(node.get(events)))
        assert node.sh(f"shopt -s nullglob; echo {waiting.cgroup}/*.scope") == ""
        node.delete(confined)
        node.sh("systemctl start nri-cpuset")
        assert len(waiting.running().first_cpus()) == 2
        assert not waiting.first_cpus() & (cpus | patient.cpus())
        node.sh(f"kill -STOP {min(threads)}; kill -CONT {min(threads)}")  # So that it runs.

    assert switches, "the trace sees nothing"
    assert [each for each in switches if each.pid not in threads] == []
    assert steady.cpus() == cpus
    assert [pod.status()["restartCount"] for pod in (steady, patient)] == [0, 0]


def test_a_reload_of_systemd_during_an_outage_changes_nothing(node):
    (pod,) = node.run(manifest("db", 2, initContainers=[sidecar("proxy", "200m")]))
    cpus = pod.resize(3)
    eventually(lambda: pod.quotas() == ["max", "max"])
    node.undo.callback(node.sh, "systemctl start nri-cpuset")
    node.sh("systemctl stop nri-cpuset; systemctl daemon-reload")
    checks = node.sh("nri-cpuset doctor || true")

    assert (pod.cpus(), pod.quotas()) == (cpus, ["max", "max"])
    assert pod.cpus("proxy") == node.pool() == ALL - cpus
    assert cpulist(node.sh("cat /sys/fs/cgroup/system.slice/cpuset.cpus")) == ALL - cpus
    assert "confine: without the daemon" in checks
