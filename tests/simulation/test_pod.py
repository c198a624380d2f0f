"""The stand-in sends what kubelet sends for pod-level resources, restarts and reboots."""

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.manifests.cri import Cfs
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.protos import ttrpc_pb2 as ttrpc
from nri_plugin.simulation.manifest import make_pod

MIB = 1 << 20


def numbers(resources):
    return (
        resources.cpu.shares.value,
        resources.cpu.quota.value,
        resources.memory.limit.value // MIB,
    )


def record(node):
    """Collect each event as its name and its message."""
    sent = []

    def observe(event, call):
        kind = nri.StateChangeEvent if call.method == "StateChange" else nri.Event
        if event not in ("Configure", "Synchronize"):
            sent.append((event, kind.FromString(call.request)))

    node.port.observers.append(observe)
    return sent


def updates(sent, event="UpdateContainer"):
    return [(m.container.name, *numbers(m.linux_resources)) for name, m in sent if name == event]


def pod_files(node, pod):
    return node.cgroups.read(pod.cgroup, "cpu.max"), node.cgroups.read(pod.cgroup, "cpu.weight")


@pytest.mark.parametrize(
    ("own", "sent"),
    [
        pytest.param(None, (4096, 400_000, 128), id="no resources: the pod's limit, and shares"),
        pytest.param((1, None), (1024, 400_000, 128), id="only a request: the pod's limit"),
        pytest.param((1, 2), (1024, 200_000, 64), id="a limit above the request"),
        pytest.param(2, (2048, 200_000, 64), id="its own"),
    ],
)
def test_a_container_under_pod_level_resources(node, own, sent):
    pod = node.run(make_pod("a", {"app": own, "other": 1}, pod_cpus=4))
    assert (pod.manifest.qos, numbers(pod.containers["app"].spec)) == (Qos.GUARANTEED, sent)
    assert numbers(pod.sandbox.message.linux.pod_resources) == (4096, 400_000, 128)
    assert pod_files(node, pod) == ("400000 100000", "157")


@pytest.mark.parametrize(("pod_cpus", "sent"), [(4, (4096, 400_000, 64)), (0, (2, 0, 0))])
def test_an_ephemeral_container_inherits_only_pod_level_limits(node, pod_cpus, sent):
    pod = node.run(make_pod("a", 2, pod_cpus=pod_cpus))
    assert pod.debug()
    assert pod.resize_pod(cpus=6) if pod_cpus else pod.resize(cpus=6)
    assert numbers(pod.containers["debugger"].spec) == sent


def test_a_pod_level_resize_updates_those_that_inherit_and_drops_their_shares(node, connect):
    connect(node.port)
    pod = node.run(make_pod("a", {"bare": None, "request": (1, None), "own": 1}, pod_cpus=4))
    sent = record(node)
    assert pod.resize_pod(cpus=6)
    assert updates(sent) == [("bare", 2, 600_000, 192), ("request", 1024, 600_000, 192)]
    assert pod_files(node, pod) == ("600000 100000", "235")
    assert numbers(pod.sandbox.message.linux.pod_resources) == (4096, 400_000, 192)


def test_without_its_record_kubelet_first_sends_no_cpu_values(node, connect):
    connect(node.port)
    pod = node.run(make_pod("a", {"helper": 1, "app": 5}))
    sent = record(node)
    pod.forget_sizes()
    assert pod.apply()
    assert updates(sent) == [
        *(("helper", 2, 0, 64), ("app", 2, 0, 64)),
        *(("helper", 1024, 100_000, 64), ("app", 5120, 500_000, 64)),
    ]


def test_a_pod_level_resize_of_memory_drops_the_shares_and_restores_the_quota(node, connect):
    connect(node.port)
    pod = node.run(make_pod("a", None, pod_cpus=2))
    node.cgroups.set_quota(pod.cgroup, 0)
    sent = record(node)
    assert pod.resize_pod(memory=128 * MIB)
    assert updates(sent) == [("app", 2, 200_000, 128)]
    assert pod_files(node, pod) == ("200000 100000", "79")


@pytest.mark.parametrize(
    ("cpus", "meanwhile"), [(6, ("600000 100000", "235")), (2, ("400000 100000", "157"))]
)
def test_the_pod_grows_before_its_containers_and_shrinks_after(node, connect, cpus, meanwhile):
    connect(node.port, UpdateContainer=ttrpc.Status(code=2, message="no"))
    pod = node.run(make_pod("a", None, pod_cpus=4))
    assert not pod.resize_pod(cpus=cpus)
    assert pod_files(node, pod) == meanwhile


def test_containerd_2_3_passes_on_the_new_total_even_if_no_container_changes(bare_node, connect):
    node = bare_node(containerd="2.3.4")
    connect(node.port, events=0x1FFF)
    pod = node.run(make_pod("a", 2, pod_cpus=4))
    sent = record(node)
    assert pod.resize_pod(cpus=6)
    assert (updates(sent), updates(sent, "UpdatePodSandbox")[-1]) == ([], ("", 6144, 600_000, 64))


def test_without_cfs_quota_nothing_has_a_quota(bare_node):
    node = bare_node(cfs=Cfs(enabled=False))
    pod = node.run(make_pod("a", None, pod_cpus=2))
    assert numbers(pod.containers["app"].spec) == (2048, 0, 64)
    assert pod.resize_pod(memory=128 * MIB)
    assert (numbers(pod.containers["app"].spec), pod.quota()) == ((2, 0, 128), None)
    assert "cpuCFSQuota: false" in (node.host.root / "var/lib/kubelet/config.yaml").read_text()


def test_systemd_resets_another_period_only_while_there_is_no_quota(bare_node):
    node = bare_node(cfs=Cfs(period_us=10_000))
    pod = node.run(make_pod("a", 4))
    assert node.cgroups.read(pod.containers["app"].cgroup, "cpu.max") == "40000 10000"
    node.cgroups.set_quota_per_second(pod.cgroup, None)
    assert pod_files(node, pod)[0] == "max 100000"
    node.cgroups.set_quota_per_second(pod.cgroup, 4_000_000)
    assert pod_files(node, pod)[0] == "40000 10000"


def test_restarting_all_containers_keeps_the_sandbox_and_runs_init_again(node, connect):
    connect(node.port, events=0x60F)
    pod = node.run(make_pod("a", init={"setup": 1}))
    sent = record(node)
    pod.restart_all()
    assert [f"{event.removesuffix('Container')} {m.container.name}" for event, m in sent] == [
        *("Stop app", "Remove app", "Remove setup"),
        *("Create setup", "Stop setup", "Create app"),
    ]


@pytest.mark.parametrize(("cri_o", "listed"), [(False, 6144), (True, 2048)])
def test_a_runtime_may_list_the_first_size_after_its_restart(bare_node, cri_o, listed):
    node = bare_node(cri_o=cri_o)
    pod = node.run(make_pod("a", 2))
    pod.resize(cpus=6)
    node.restart_runtime()
    (container,) = node.runtime.listing()[1]
    assert (container.linux.resources.cpu.shares.value, pod.quota()) == (listed, 600_000)


def test_after_a_reboot_pods_start_again_under_their_uids(node, connect):
    first, second = node.run(make_pod("a", init={"setup": 1})), node.run(make_pod("b"))
    node.cgroups.write(node.cgroups.qos_cgroup(Qos.BURSTABLE), "cpuset.cpus", "0")
    for directory in (node.run_dir, node.state_dir):
        directory.mkdir()
    boot_id = node.host.root / "proc/sys/kernel/random/boot_id"
    before, old_sandbox = boot_id.read_text(), first.sandbox.message.id
    node.reboot(start=False)
    assert (node.run_dir.exists(), node.state_dir.exists()) == (False, True)
    assert (boot_id.read_text() != before, node.shared_cpus()) == (True, node.machine.online)
    assert not (node.cgroups.root / first.cgroup).exists()
    assert [len(each) for each in node.runtime.listing()] == [2, 0]

    connect(node.port, events=0xF)
    second.start()
    sent = record(node)
    first.start()
    first.collect_garbage()
    assert {message.pod.uid for _, message in sent} == {first.uid}
    assert [(event, message.pod.id == old_sandbox) for event, message in sent] == [
        ("StopPodSandbox", True),
        ("RunPodSandbox", False),
        *[("CreateContainer", False)] * 2,
        ("RemovePodSandbox", True),
    ]
    assert (first.quota(), second.is_running()) == (100_000, True)
