from dataclasses import replace

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.resources import Resources
from nri_plugin.simulation.cgroups import Driver
from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.topology.machine import Machine
from tests.allocation.world import M8, M16, M32, MI, cpus
from tests.daemon.support import metric, notice, wait_until


@pytest.mark.parametrize(
    ("driver", "containerd"),
    [(Driver.SYSTEMD, "1.7.24"), (Driver.CGROUPFS, "2.1.9"), (Driver.SYSTEMD, "2.3.4")],
)
def test_exclusive_from_the_first_instruction_until_the_pod_goes(make_node, driver, containerd):
    node = make_node(driver=driver, containerd=containerd)
    others = [node.run(make_pod(qos.lower(), 0.5, qos)) for qos in list(Qos)[:3]]
    pod = node.add(make_pod("db", 4, sidecars={"side": 0.5}))
    pod.start_container("side")
    app = pod.begin_create("app")
    node.runtime.finish_create(app)
    node.runtime.begin_start(app)

    rest = M16.online - pod.cpus()
    assert (len(pod.cpus()), pod.quota()) == (4, None)
    assert pod.cpus("side") == rest
    assert all(other.cpus() == other.pause_cpus() == rest for other in others)
    assert metric(node, "exclusive_cpus") == 4

    pod.finish()
    assert all(other.cpus() == M16.online for other in others)
    assert node.runtime.updates_of_others == 0


def test_no_container_runs_on_strictly_reserved_or_isolated_cpus(make_node):
    options = {"strict-cpu-reservation": True}
    config = {"reservedSystemCPUs": "0,8", "isolatedCPUs": "7,15"}
    node = make_node(M16, {**config, "cpuManagerPolicyOptions": options})
    pods = [node.run(make_pod(qos.lower(), 0.5, qos)) for qos in list(Qos)[:3]]
    assert all(pod.cpus() == cpus("1-6,9-14") for pod in pods)
    assert "app" in node.run(make_pod("all", 12)).refusals
    asks = {"nri-cpuset/cpu-options": "prefer-isolated-cpus"}
    assert node.run(make_pod("dpdk", 2, annotations=asks)).cpus() == cpus("7,15")


def test_a_refusal_is_logged_once_and_the_pod_starts_when_there_is_room(make_node):
    node = make_node(M8)
    first, second = node.run(make_pod("first", 6)), node.run(make_pod("second", 2))
    text = "not enough cpus available to satisfy request: requested=2, available=1"
    for _ in range(5):
        second.start()
    assert text in second.refusals["app"]
    first.delete()
    second.start()
    assert len(second.cpus()) == 2
    node.daemon.stop()
    assert node.daemon.log.count(text) == 1


def test_resizes_keep_cpus_and_the_quota_lifted(node):
    shared, pod = node.run(make_pod("b", 1, Qos.BURSTABLE)), node.run(make_pod("db", 2))
    first = pod.cpus()
    assert pod.resize(cpus=6, memory=128 * MI)
    assert first <= pod.cpus() == M16.online - shared.cpus()
    assert (pod.quota(), pod.containers["app"].spec.cpu.quota.value) == (None, 600_000)
    assert pod.resize(memory=256 * MI)
    assert pod.quota() is None
    assert not pod.resize(cpus=16)
    assert (len(pod.cpus()), pod.quota()) == (6, None)
    assert pod.resize(cpus=2)
    assert pod.cpus() == first == M16.online - shared.cpus()
    assert pod.resize(cpus=1.5)
    assert (pod.cpus(), pod.quota()) == (M16.online, 150_000)
    assert pod.resize(cpus=2)
    assert (len(pod.cpus()), pod.quota()) == (2, None)


def test_the_pool_regains_cpus_only_at_the_confirmation(node):
    pod = node.run(make_pod("db", 4))
    node.run(make_pod("b", 1, Qos.BURSTABLE))
    with node.runtime.withholding(NriEvent.PostUpdateContainer) as late:
        pod.resize(cpus=2)
    assert len(node.shared_cpus()) == 12
    node.runtime.deliver(*late)
    assert len(node.shared_cpus()) == 14


def test_a_shrink_spares_threads_pinned_in_a_sub_cgroup_among_50000(node):
    pod = node.run(make_pod("db", 2))
    first = pod.cpus()
    pod.resize(cpus=4)
    added, scope = pod.cpus() - first, pod.containers["app"].cgroup
    thread = pod.pin_thread("app", added)
    node.cgroups.write(scope, "cgroup.threads", "\n".join(map(str, range(10**6, 10**6 + 50_000))))
    node.cgroups.write(f"{scope}/workers", "cgroup.threads", thread)
    assert pod.resize(cpus=2)
    assert pod.cpus() == added


def test_a_shrink_with_notice_is_published_first_and_survives_a_kill(node):
    pod = node.run(make_pod("db", 4, annotations={"nri-cpuset/scale-down-delay": "2s"}))
    assert notice(pod, "current") == notice(pod, "coming") == str(pod.cpus())
    assert not pod.resize(cpus=2)
    until, coming = pod.refusals["app"], notice(pod, "coming")
    assert ("put off until" in until, notice(pod, "current")) == (True, str(pod.cpus()))
    node.daemon.restart()
    assert pod.apply() or pod.refusals["app"] == until
    wait_until(pod.apply)
    assert str(pod.cpus()) == coming == notice(pod, "current")
    pod.delete()
    assert not list((node.run_dir / "notices").iterdir())


def test_a_must_keep_set_survives_a_kill_straight_after_the_reply(node):
    pod = node.run(make_pod("db", 4))
    kept = max(pod.cpus())
    assert node.cli("keep", "default/db/app", str(kept)).returncode == 0
    node.daemon.restart()
    assert pod.resize(cpus=1)
    assert list(pod.cpus()) == [kept]


def test_an_init_container_of_the_pods_size_whose_stop_is_late(node):
    with node.runtime.withholding(NriEvent.StopContainer) as late:
        pod = node.run(make_pod("db", 4, init={"init": 4}))
    before = pod.cpus()
    node.runtime.deliver(*late)
    assert (len(before), pod.cpus(), pod.quota()) == (4, before, None)


def test_pod_level_resources(node):
    total = Resources(4000, 64 * MI)
    containers = ContainerManifest("one"), ContainerManifest("two")
    pod = node.run(PodManifest("db", containers, requests=total, limits=total))
    assert (len(pod.cpus("one")), len(pod.cpus("two"))) == (4, 12)
    assert node.cgroups.quota(pod.cgroup) == 400_000


def test_huge_pages_are_read_from_the_pods_cgroup(make_node):
    numa = [M32.numa[0], replace(M32.numa[1], hugepages={2 * MI: 100})]
    memory = [{"numaNode": 0, "limits": {"memory": "100Mi"}}]
    config = {"memoryManagerPolicy": "Static", "reservedMemory": memory}
    node = make_node(Machine("", M32.cpus.values(), numa), config)
    first, second = (node.run(make_pod(n, 2, scalars={"hugepages-2Mi": 128 * MI})) for n in "ab")
    assert M32.nodes_of(first.cpus()) == first.mems() == cpus("1")
    assert "hugepages-2Mi" in second.refusals["app"]


def test_cpus_follow_kubelets_devices_and_a_hung_kubelet_stalls_nothing(make_node):
    node = make_node(M32, start=False)
    with StandInKubelet(node.host.root / "var/lib/kubelet") as kubelet:
        kubelet.offer({"example.com/gpu": [1, 1]})
        kubelet.admit("default", "gpu", {"app": {"example.com/gpu": [1]}})
        node.daemon.start()
        wait_until(lambda: kubelet.calls)
        assert node.run(make_pod("gpu", 2)).cpus() <= M32.cpus_by_node[1]

        kubelet.responsive.clear()
        assert len(node.run(make_pod("lenient", 2)).cpus()) == 2
        strict = make_pod("strict", 2, annotations={"nri-cpuset/topology-policy": "restricted"})
        assert "DevicesUnknown" in node.run(strict).refusals["app"]
        assert metric(node, "allocation_events_total", 'event="hint_missing"') == 1
    assert not node.port.drops


def test_a_bad_near_refuses_that_pod_alone(node):
    asks = {"nri-cpuset/near": "../../etc"}
    assert "BadAnnotation" in node.run(make_pod("bad", 2, annotations=asks)).refusals["app"]
    assert len(node.run(make_pod("good", 2)).cpus()) == 2
