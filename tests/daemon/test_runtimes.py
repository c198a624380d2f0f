"""The promises under CRI-O and crun, as the stand-in has them."""

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import load_config
from nri_plugin.enforcement.release import exclusive_containers, release_all
from nri_plugin.simulation.cgroups import Driver
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import M16
from tests.daemon.support import metric, status, wait_until

RUNTIMES = [
    pytest.param({"crun": True}, id="containerd with crun"),
    pytest.param({"cri_o": True}, id="CRI-O with runc"),
    pytest.param({"cri_o": True, "crun": True}, id="CRI-O with crun"),
    pytest.param({"cri_o": True, "crun": True, "driver": Driver.CGROUPFS}, id="under cgroupfs"),
]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_pod_is_pinned_resized_and_restarted(make_node, runtime):
    node = make_node(**runtime)
    shared = node.run(make_pod("web", 1, Qos.BURSTABLE))
    pod = node.run(make_pod("db", {"app": 2, "proxy": 0.5}))

    def settles_on(count):
        wait_until(lambda: pod.quota() is None)
        wait_until(lambda: shared.cpus() == pod.cpus("proxy") == M16.online - pod.cpus())
        assert len(pod.cpus()) == count
        return pod.cpus()

    first = settles_on(2)
    pod.resize(cpus=6)
    grown = settles_on(6)
    assert first <= grown
    node.restart_runtime()
    node.daemon.restart()
    assert settles_on(6) == grown
    pod.resize(cpus=2)
    assert settles_on(2) == first
    pod.restart()
    assert settles_on(2) == first
    pod.delete()
    wait_until(lambda: shared.cpus() == M16.online)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_container_that_has_lost_its_cpus_follows_a_pool_that_grows(make_node, runtime):
    node = make_node(**runtime)
    pod = node.run(make_pod("db", {"app": 2, "other": 4}))
    pod.resize(cpus=1.5)
    wait_until(lambda: pod.cpus() == M16.online - pod.cpus("other"))
    pod.resize("other", cpus=1)
    wait_until(lambda: pod.cpus() == M16.online - pod.cpus("other"))
    assert (len(pod.cpus()), pod.quota()) == (15, 150_000)


def test_drift_in_cruns_sub_cgroup_is_repaired(make_node):
    node = make_node(crun=True)
    pod, shared = node.run(make_pod("db", 2)), node.run(make_pod("b", 1, Qos.BURSTABLE))
    before, inner = pod.cpus(), f"{pod.containers['app'].cgroup}/container"
    node.cgroups.write(inner, "cpuset.cpus", before.lowest)
    node.cgroups.set_quota(inner, 200_000)
    node.cgroups.write(f"{shared.containers['app'].cgroup}/container", "cpuset.cpus", "0")
    wait_until(lambda: metric(node, "drift_repairs_total") == 3)
    assert (pod.cpus(), pod.quota(), shared.cpus()) == (before, None, M16.online - before)


def test_cri_os_cgroups_are_known_and_its_refusals_leave_nothing(make_node):
    node = make_node(cri_o=True)
    pod = node.run(make_pod("db", 2))
    app = pod.containers["app"]
    names = {path.name for path in (node.cgroups.root / pod.cgroup).glob(f"*{app.id}*")}
    assert names == {f"crio-{app.id}.scope", f"crio-conmon-{app.id}.scope"}
    assert "/" not in pod.sandbox.message.linux.cgroup_parent
    assert status(node)["runtime"] == "cri-o 1.36.0"

    assert node.run(make_pod("big", 14)).refusals
    assert not node.run(make_pod("fits", 13)).refusals


def test_uninstall_gives_back_the_containers_cgroups_and_not_conmons(make_node):
    node = make_node(cri_o=True, crun=True)
    pod = node.run(make_pod("db", {"app": 2, **{f"shared{n}": 0.1 for n in range(8)}}))
    wait_until(lambda: pod.cpus("shared7") == M16.online - pod.cpus())
    node.daemon.stop()
    config = load_config(node.config_path)
    assert exclusive_containers(config) == ["default/db/app"]
    release_all(config)
    for each in (pod.containers[f"shared{n}"] for n in range(8)):
        left = [node.cgroups.read(path, "cpuset.cpus") for path in (each.cgroup, each.inner_cgroup)]
        assert left == ["", ""]
