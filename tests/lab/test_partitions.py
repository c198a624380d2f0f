import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import SPIN, container, manifest
from tests.lab.processes import cpulist

pytestmark = pytest.mark.lab

RESERVED = {0, 1}


@pytest.fixture
def strict(node):
    """Under strict reservation, `hostIsolation: auto` makes partitions."""
    options = {"strict-cpu-reservation": "true"}
    node.configure(reservedSystemCPUs="0-1", cpuManagerPolicyOptions=options)


@pytest.mark.every_suite
@pytest.mark.usefixtures("strict")
@pytest.mark.every_form
def test_host_daemons_and_unseen_pods_stay_off_exclusive_cpus(node, form):
    node.sh(f"systemd-run --unit=lab-busy --property=CPUQuota=10% sh -c '{SPIN}'")
    node.undo.callback(node.sh, "systemctl stop lab-busy")

    def busy(processes):
        (cpus,) = [each.cpus for each in processes if each.cgroup.endswith("/lab-busy.service")]
        return cpus

    assert busy(node.processes()) == ALL
    (pod,) = node.run(manifest("db", 2, hostPID=True))
    first = pod.first_cpus()
    assert len(first) == 2
    assert busy(pod.first_sight()) == ALL - first
    assert node.pool() == ALL - first - RESERVED

    grown = pod.resize(4)
    assert len(grown) == 4
    assert busy(node.processes()) == ALL - grown
    assert pod.resize(2) == first
    eventually(lambda: busy(node.processes()) == ALL - first)
    assert node.sh(f"cat {pod.scope()}/cpuset.cpus.partition") == "root"

    node.sh("systemctl stop nri-cpuset")
    node.undo.callback(node.sh, "systemctl start nri-cpuset")
    (unseen,) = node.run(manifest("unseen", 2))
    # Only systemd's drop-in can hold a new pod to the pool. Partitions spare just their own CPUs.
    spared = first if form == "chart-cgroupfs" else first | RESERVED
    assert unseen.first_cpus() == ALL - spared

    node.sh("systemctl start nri-cpuset")
    eventually(lambda: len(unseen.cpus()) == 2)
    eventually(lambda: busy(node.processes()) == ALL - first - unseen.cpus())
    assert pod.cpus() == first

    node.delete(pod, unseen)
    assert busy(node.processes()) == ALL
    eventually(lambda: node.pool() == ALL - RESERVED)
    eventually(lambda: not node.sh("cat /sys/fs/cgroup/kubepods*/cpuset.cpus.exclusive"))


@pytest.mark.usefixtures("strict")
@pytest.mark.thorough
def test_kubelet_stays_healthy_on_a_full_node_with_spinners(node):
    spinners = container("app", then=f"for i in 1 2 3 4; do ({SPIN}) & done; trap exit TERM; wait")
    full, spinning = node.run(manifest("full", 13), manifest("spinning", app=spinners))
    spinning.logged("recorded")
    kubelet = node.service("MainPID", "kubelet")
    allowed = node.sh(f"grep Cpus_allowed_list /proc/{kubelet}/status").split()[1]
    assert len(node.pool()) == 1
    assert cpulist(allowed) == ALL - full.cpus() == RESERVED | spinning.cpus()

    before = node.heartbeat()
    node.run(manifest("latecomer"))
    node.assert_ready(since=before)
    assert node.service("MainPID", "kubelet") == kubelet
