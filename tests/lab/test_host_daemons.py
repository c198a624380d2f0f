import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, CONFIG
from tests.lab.pods import SPIN, container, manifest
from tests.lab.processes import cpulist
from tests.lab.switches import start_busy_daemons, threads_of, traced

pytestmark = [pytest.mark.lab, pytest.mark.every_suite, pytest.mark.thorough]


def of_the_host(processes):
    return {x.cpus for x in processes if "system.slice" in x.cgroup or "init.scope" in x.cgroup}


def cgroup_file(node, name):
    return node.sh(f"cat /sys/fs/cgroup/{name}")


def test_after_a_plain_install_host_daemons_leave_exclusive_cpus_and_do_not_starve(node):
    assert "\nhostIsolation: slices\n" in node.sh(f"cat {CONFIG}")
    weight = cgroup_file(node, "kubepods.slice/cpu.weight")
    node.undo.callback(node.sh, f"systemctl set-property kubepods.slice CPUWeight={weight}")
    node.sh("systemctl set-property kubepods.slice CPUWeight=10000")  # As from 256 CPUs.

    (full,) = node.run(manifest("full", 13, hostPID=True))
    cpus = full.first_cpus()
    assert of_the_host(full.first_sight()) == {ALL - cpus}
    with node.tidily():
        start_busy_daemons(node)
        with traced(node, ALL) as switches:
            node.sh("sleep 3")
        own = threads_of(node, full)
        assert [each for each in switches if each.cpu in cpus and each.pid not in own] == []
        assert sum(each.command == "sleep" for each in switches) > 3, "the trace sees nothing"

    with node.tidily():  # An operator's own set is narrowed, and put back.
        theirs, setting = {0, max(cpus)}, "systemctl set-property --runtime init.scope AllowedCPUs="
        clear = f"{setting}0-15; {setting}; rm -r /run/systemd/transient/init.scope.d"
        node.sh(f"{setting}0,{max(cpus)}")
        eventually(lambda: cgroup_file(node, "init.scope/cpuset.cpus") == "0")
        node.configure(hostIsolation="none")
        node.undo.callback(node.sh, clear)
        eventually(lambda: of_the_host(node.processes()) == {ALL, frozenset(theirs)})
        assert cpulist(node.service("AllowedCPUs", "init.scope").replace(" ", ",")) == theirs
        eventually(lambda: node.service("AllowedCPUs", "system.slice") == "")
        eventually(lambda: cgroup_file(node, "system.slice/cpu.weight") == "100")

    spin = f"({SPIN}) & ({SPIN}) & trap exit TERM; wait"
    spinners = node.run(
        manifest("best-effort-spinners", app=container("app", then=spin)),
        manifest("burstable-spinners", app=container("app", requests={"cpu": "100m"}, then=spin)),
    )
    connections, kubelet = node.metric("connections_total"), node.service("MainPID", "kubelet")
    (last,) = node.run(manifest("last", 2))
    assert len(last.first_cpus()) == 2
    assert of_the_host(node.processes()) == {spinners[0].cpus()} == {frozenset({0})}
    assert cgroup_file(node, "system.slice/cpu.weight") == "10000"

    before = node.heartbeat()
    last.crash()
    assert len(last.first_cpus()) == 2
    node.assert_ready(since=before)
    assert node.service("MainPID", "kubelet") == kubelet
    assert node.metric("connections_total") == connections, "a reply came too late"
    assert node.metric("host_lent_cpus") == 0
