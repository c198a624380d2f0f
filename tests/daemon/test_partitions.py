import signal

import pytest

from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M16
from tests.daemon.support import metric, wait_until

STRICT = {"cpuManagerPolicyOptions": {"strict-cpu-reservation": True}}


def host_cpus(node):
    return node.cgroups.effective_cpus("system.slice")


def leftovers(node):
    files = node.cgroups.root.rglob("cpuset.cpus.exclusive")
    return [path for path in files if path.read_text().strip()]


def test_partitions_follow_resizes_exits_and_restarts(make_node):
    node = make_node(M16, STRICT, partitions=True)
    pod, other = node.run(make_pod("db", 2)), node.run(make_pod("other", 2))
    for count in (6, 1):
        pod.resize(cpus=count)
        assert len(pod.cpus()) == count
        assert host_cpus(node) == M16.online - pod.cpus() - other.cpus()
    pod.resize(cpus=1.5)
    assert host_cpus(node) == M16.online - other.cpus()
    node.daemon.kill()
    other.delete()
    node.daemon.start()
    assert not leftovers(node)


def test_a_broken_partition_is_repaired_and_a_reload_can_dissolve_it(make_node):
    node = make_node(M16, {"hostIsolation": "isolated"}, partitions=True)
    pod = node.run(make_pod("db", 2))
    scope = pod.containers["app"].cgroup
    node.cgroups.write(pod.cgroup, "cpuset.cpus.exclusive", "")
    node.cgroups.write(scope, "cpuset.cpus.partition", "isolated invalid (Invalid cpu list)")
    wait_until(lambda: metric(node, "drift_repairs_total") == 1)
    assert host_cpus(node) == M16.online - pod.cpus()
    assert node.cgroups.read(scope, "cpuset.cpus.partition") == "isolated"
    node.configure({"reservedSystemCPUs": "0", "hostIsolation": "none"})
    node.daemon.signal(signal.SIGHUP)
    wait_until(lambda: not leftovers(node))


@pytest.mark.parametrize(("config", "kernel"), [({}, "6.18.0"), (STRICT, "6.1.0-28-amd64")])
def test_none_are_made_by_default_or_on_an_old_kernel(make_node, config, kernel):
    node = make_node(M16, config, partitions=True, start=False)
    (node.host.root / "proc/sys/kernel/osrelease").write_text(kernel)
    node.daemon.start()
    assert len(node.run(make_pod("db", 2)).cpus()) == 2
    assert not leftovers(node)


@pytest.mark.parametrize("runtime", ["gVisor", "Kata"])
def test_a_pod_that_runs_outside_its_containers_cgroups_stays_on_its_own_cpus(make_node, runtime):
    node = make_node(M16, STRICT, partitions=True, start=runtime == "gVisor")
    pod = node.run(make_pod("sandboxed", 4), gvisor=True)
    if runtime == "Kata":
        node.cgroups.remove(pod.containers["app"].cgroup)
        node.daemon.start()
    own = CpuSet.parse(pod.containers["app"].spec.cpu.cpus)
    other = node.run(make_pod("other", 2))
    assert (len(own), pod.cpus()) == (4, own)
    assert node.cgroups.read(pod.cgroup, "cpuset.cpus") == str(own)
    assert host_cpus(node) == M16.online - other.cpus()
