import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.simulation.cgroups import Driver
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from tests.allocation.world import M16
from tests.daemon.support import wait_until

UID = "11111111-2222-3333-4444-555555555555"


@pytest.mark.parametrize("driver", Driver)
@pytest.mark.parametrize("made", ["before the daemon starts", "later"])
def test_a_pod_that_has_no_sandbox_yet_follows_the_pool(under_systemd, driver, made):
    node, _ = under_systemd(driver=driver, start=made == "later")
    cgroup = node.cgroups.pod_cgroup(Qos.GUARANTEED, UID)
    node.cgroups.make_pod(cgroup, {})
    if not node.daemon.running:
        node.daemon.start()
    db, cache = node.run(make_pod("db", 4)), node.run(make_pod("cache", 2))
    assert node.cgroups.effective_cpus(cgroup) == M16.online - db.cpus() - cache.cpus()
    cache.delete()
    wait_until(lambda: node.cgroups.effective_cpus(cgroup) == M16.online - db.cpus())

    pod = Pod(node.runtime, make_pod("mounted", 2), uid=UID)
    pod.start()
    assert (len(pod.cpus()), len(pod.cpus() | db.cpus())) == (2, 6)


def test_under_cgroupfs_a_new_pods_cgroup_is_confined_as_soon_as_it_appears(under_systemd):
    node, _ = under_systemd(driver=Driver.CGROUPFS)
    pool = M16.online - node.run(make_pod("db", 4)).cpus()
    cgroup = node.cgroups.pod_cgroup(Qos.GUARANTEED, UID)
    for _ in ("a static pod", "and its namesake"):
        node.cgroups.make_pod(cgroup, {})
        wait_until(lambda: node.cgroups.effective_cpus(cgroup) == pool)
        node.cgroups.remove(cgroup)
    assert "drift" not in node.daemon.log, "it took a self-check"


def test_a_pod_between_two_sandboxes_gives_cpus_up_and_costs_no_other_call(under_systemd):
    node, systemd = under_systemd()
    pod, leaving = node.run(make_pod("db", 4)), node.run(make_pod("leaving", 2))
    unit = pod.cgroup.rpartition("/")[2]
    pod.stop_container()
    wait_until(lambda: systemd.allowed[unit] == M16.online - leaving.cpus())
    systemd.calls.clear()
    node.runtime.stop_sandbox(pod.sandbox)
    leaving.delete()
    wait_until(lambda: systemd.allowed["kubepods-besteffort.slice"] == M16.online)
    assert unit not in dict(systemd.calls)

    other = node.run(make_pod("other", 8))
    assert not node.cgroups.effective_cpus(pod.cgroup) & other.cpus()


@pytest.mark.parametrize("options", [{}, {"strict-cpu-reservation": True}])
@pytest.mark.parametrize("sidecars", [{}, {"side": 0.5}])
def test_pause_stays_in_the_pool_through_resizes_of_its_own_pod(under_systemd, options, sidecars):
    node, _ = under_systemd({"cpuManagerPolicyOptions": options, "hostIsolation": "none"})
    pod = node.run(make_pod("db", 2, sidecars=sidecars))
    assert pod.pause_cpus() <= node.shared_cpus() == node.shared_cpus() - pod.cpus()
    pod.resize(cpus=6)
    other = node.run(make_pod("other", 4))
    assert (len(pod.cpus()), len(other.cpus())) == (6, 4)
    assert (pod.pause_cpus() | other.pause_cpus()) <= node.shared_cpus()
