import asyncio
import json
import shutil
import stat
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from nri_plugin.engine.mode import Mode
from nri_plugin.kube.podresources import KubeletError
from nri_plugin.kube.podresources_client import PodResourcesClient
from nri_plugin.kube.podresources_server import MAX_CALLS, PodResourcesServer
from nri_plugin.placement.resources import Resources
from nri_plugin.protos import podresources_pb2 as api
from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M8, M32, MI, World, rules
from tests.devices.device_tree import device_tree, until

BOOKING = {0: Resources(memory=10, scalars={"hugepages-2Mi": 4}), 1: Resources(memory=5)}
GET = api.GetPodResourcesRequest(pod_namespace="ns", pod_name="pod").SerializeToString()


def snapshot(**policy):
    """`ns/pod/app` has the CPUs 2-3 of 1-7, and all of BOOKING."""
    world = World(replace(rules(M8, **policy), capacity=BOOKING))
    world.down = True
    world.run("pod", 2, cpuset="2-3")
    world.restart()
    taken = world.engine.snapshot()
    views = [v._replace(grant=v.grant._replace(booking=BOOKING)) for v in taken.containers]
    return replace(taken, containers=tuple(views))


@pytest.fixture
def node():
    with (
        device_tree() as tree,
        StandInKubelet(tree.config.kubelet_root, burst=100) as kubelet,
        asyncio.Runner() as runner,
    ):
        kubelet.offer({"gpu": [0, 1]})
        kubelet.admit("ns", "pod", {"app": {"gpu": [1]}, "shared": {}})
        node = SimpleNamespace(kubelet=kubelet, run=runner.run, run_dir=tree.config.run_dir)
        node.snapshot = snapshot()
        node.server = PodResourcesServer(tree.config, lambda: node.snapshot)
        node.client = PodResourcesClient(tree.config.run_dir)
        node.call = lambda method, request=b"": runner.run(node.client.call(method, request, 20))

        async def start():
            node.server.start()
            await until(node.server.socket.exists)

        node.start = lambda: runner.run(start())
        node.start()
        yield node
        node.server.close()


def memory(entries):
    return [(each.memory_type, each.size, [n.ID for n in each.topology.nodes]) for each in entries]


def test_list_and_get_add_cpus_and_nothing_else(node):
    expected = api.PodResources()
    expected.CopyFrom(node.kubelet.pods[0])
    expected.containers[0].cpu_ids[:] = [2, 3]
    assert list(api.ListPodResourcesResponse.FromString(node.call("List")).pod_resources) == [
        expected
    ]
    assert api.GetPodResourcesResponse.FromString(node.call("Get", GET)).pod_resources == expected


def test_allocatable_adds_cpus_to_kubelets_devices(node):
    reply = api.AllocatableResourcesResponse.FromString(node.call("GetAllocatableResources"))
    assert reply == api.AllocatableResourcesResponse(
        devices=node.kubelet.allocatable.devices, cpu_ids=range(1, 8)
    )


def test_static_memory_is_totalled_for_a_container_and_listed_by_node_for_the_machine(node):
    node.snapshot = snapshot(static_memory=True)
    pod = api.GetPodResourcesResponse.FromString(node.call("Get", GET)).pod_resources
    assert memory(pod.containers[0].memory) == [
        ("memory", 15, [0, 1]),
        ("hugepages-2Mi", 4, [0, 1]),
    ]
    assert not pod.containers[1].memory
    total = api.AllocatableResourcesResponse.FromString(node.call("GetAllocatableResources"))
    assert memory(total.memory) == [
        ("memory", 10, [0]),
        ("hugepages-2Mi", 4, [0]),
        ("memory", 5, [1]),
    ]


@pytest.mark.parametrize(
    ("method", "request_"), [("List", b""), ("Get", GET), ("GetAllocatableResources", b"")]
)
def test_unknown_fields_are_kept(node, method, request_):
    field_15 = b"\x7a\x06future"
    node.kubelet.pods[0].containers[0].MergeFromString(field_15)
    node.kubelet.allocatable.MergeFromString(field_15)
    assert field_15 in node.call(method, request_)


def test_kubelets_errors_pass_through(node):
    node.kubelet.remove("ns", "pod")
    with pytest.raises(KubeletError, match=r"^UNKNOWN: pod pod in namespace ns not found$"):
        node.call("Get", GET)
    node.kubelet.stop()
    with pytest.raises(KubeletError, match=r"^UNAVAILABLE"):
        node.call("List")
    node.kubelet.start()
    assert node.call("List") == b""


def test_calls_beyond_the_limit_are_turned_away(node):
    async def flood():
        calls = [asyncio.create_task(node.client.call("List", b"", 20)) for _ in range(MAX_CALLS)]
        await until(lambda: node.kubelet.calls["List"] == MAX_CALLS)
        with pytest.raises(KubeletError, match=grpc.StatusCode.RESOURCE_EXHAUSTED.name):
            await node.client.call("List", b"", 20)
        node.kubelet.responsive.set()
        return await asyncio.gather(*calls)

    node.kubelet.responsive.clear()
    assert all(node.run(flood()))


def test_the_socket_is_private_and_its_directory_survives_a_restart(node):
    socket = node.server.socket
    directory = socket.parent.stat()
    assert stat.S_IMODE(directory.st_mode) == 0o700
    assert stat.S_IMODE(socket.stat().st_mode) == 0o600
    node.server.close()
    node.run(until(lambda: not socket.exists()))
    node.start()
    assert socket.parent.stat().st_ino == directory.st_ino
    assert (node.run_dir / "pod-resources.sock").samefile(socket)
    assert node.call("List")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
@pytest.mark.parametrize("authority", ["localhost", "/run/kubelet.sock", "%2Frun%2Fkubelet.sock"])
def test_a_go_client_reads_the_cpus(node, authority):
    command = [
        *("grpcurl", "-plaintext", "-authority", authority, "-proto", "podresources.proto"),
        *("-import-path", Path(__file__).parents[2] / "protos"),
        *(f"unix://{node.server.socket}", "v1.PodResourcesLister/List"),
    ]

    async def read():
        return json.loads(await asyncio.to_thread(subprocess.check_output, command, timeout=20))

    assert node.run(read())["podResources"][0]["containers"][0]["cpuIds"] == ["2", "3"]


def test_static_memory_is_reported_on_every_node_that_it_may_come_from(node):
    world = World(rules(M32, static_memory=True))
    cpus = world.run("pod", 20, memory=MI)
    node.snapshot = world.engine.snapshot()
    app = api.GetPodResourcesResponse.FromString(node.call("Get", GET)).pod_resources.containers[0]
    assert (CpuSet.of(app.cpu_ids), memory(app.memory)) == (cpus, [("memory", MI, [0, 1])])


def test_in_standby_kubelets_own_cpus_pass_through(node):
    node.kubelet.pods[0].containers[0].cpu_ids[:] = [4, 5]
    node.snapshot = replace(node.snapshot, mode=Mode.STANDBY, containers=())
    assert (
        api.GetPodResourcesResponse.FromString(node.call("Get", GET)).pod_resources
        == (node.kubelet.pods[0])
    )


def test_before_the_runtime_has_listed_its_containers_calls_fail(node):
    node.snapshot = replace(node.snapshot, mode=Mode.STARTING, containers=())
    with pytest.raises(KubeletError, match=r"^UNAVAILABLE: nri-cpuset has not yet"):
        node.call("List")
