"""The stand-in has containerd's and kubelet's traps, so that the daemon meets them in tests."""

import socket
import struct
from dataclasses import replace

import pytest

from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.resources import Resources
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.protos import ttrpc_pb2 as ttrpc
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.topology.cpuset import CpuSet

cpus = CpuSet.parse
ALL = cpus("0-11")
REFUSAL = ttrpc.Status(code=2, message="no")


def pin(cpulist):
    cpu = {"cpus": cpulist, "quota": {"value": -1}}
    return nri.CreateContainerResponse(adjust={"linux": {"resources": {"cpu": cpu}}})


def move(container, cpulist):
    linux = {"resources": {"cpu": {"cpus": cpulist}}}
    return nri.ContainerUpdate(container_id=container.id, linux=linux)


def methods(plugin):
    return [request.method for request in plugin.requests[2:]]


def test_an_adjustment_reaches_the_cgroup_but_not_the_pods_quota(node, connect):
    connect(node.port, CreateContainer=pin("2-3"))
    pod = node.run(make_pod("a", 2))
    assert (pod.cpus(), pod.pause_cpus()) == (cpus("2-3"), ALL)
    assert (node.cgroups.quota(pod.containers["app"].cgroup), pod.quota()) == (None, 200_000)


def test_a_resize_restores_the_stored_cpuset_and_both_quotas(node, connect):
    plugin = connect(node.port, CreateContainer=pin("2-3"))
    pod = node.run(make_pod("a", 2))
    scope, seen = pod.containers["app"].cgroup, []
    node.cgroups.write(scope, "cpuset.cpus", "4")
    node.cgroups.set_quota(pod.cgroup, 0)
    plugin.replies["UpdateContainer"] = lambda _: (
        seen.append(node.cgroups.quota(pod.cgroup)) or nri.Empty()
    )
    assert pod.resize(cpus=1)
    assert (seen, pod.cpus(), node.cgroups.quota(scope)) == ([100_000], cpus("2-3"), 100_000)


@pytest.mark.parametrize(
    ("steps_before", "stored", "in_force"),
    [
        pytest.param(0, "", "0-11", id="before it is stored, an update is skipped"),
        pytest.param(1, "5", "5", id="once created, it starts with the update"),
        pytest.param(2, "5", "0-11", id="while it starts, only the spec changes"),
        pytest.param(3, "5", "5", id="once running, the cgroup changes"),
    ],
)
def test_updates_to_a_starting_container(node, connect, steps_before, stored, in_force):
    plugin, runtime = connect(node.port), node.runtime
    pod = node.add(make_pod("a"))
    container = pod.begin_create("app")
    steps = [runtime.finish_create, runtime.begin_start, runtime.finish_start]
    for step in steps[:steps_before]:
        step(container)
    plugin.replies["CreateContainer"] = nri.CreateContainerResponse(update=[move(container, "5")])
    node.run(make_pod("b"))
    for step in steps[steps_before:]:
        step(container)
    assert (container.spec.cpu.cpus, pod.cpus()) == (stored, cpus(in_force))
    assert runtime.updates_of_others == 1


def test_two_entries_for_one_container_fail_the_request(node, connect):
    first = node.run(make_pod("a"))
    twice = [move(first.containers["app"], each) for each in "12"]
    connect(node.port, CreateContainer=nri.CreateContainerResponse(update=twice))
    assert "twice" in node.run(make_pod("b")).refusals["app"]
    assert first.cpus() == ALL


def test_a_failed_update_changes_only_the_others_and_is_not_confirmed(node, connect):
    pod, other = node.run(make_pod("a")), node.run(make_pod("b"))
    updates = [move(pod.containers["app"], "1"), move(other.containers["app"], "2")]
    plugin = connect(node.port, UpdateContainer=nri.UpdatesResponse(update=updates))
    assert not pod.resize(cpus=2, fail=True)
    assert (pod.cpus(), other.cpus(), methods(plugin)) == (ALL, cpus("2"), ["UpdateContainer"])
    assert pod.apply()
    assert pod.cpus() == cpus("1")


def test_a_crashed_container_comes_back_at_the_refused_size(node, connect):
    connect(node.port, UpdateContainer=REFUSAL)
    pod = node.run(make_pod("a", 2))
    assert not pod.resize(cpus=4)
    pod.restart()
    assert pod.containers["app"].spec.cpu.shares.value == 4096


def test_a_refused_init_container_holds_back_the_rest(node, connect):
    plugin = connect(node.port, CreateContainer=REFUSAL)
    pod = node.run(make_pod("a", init={"setup": 1}))
    assert (pod.refusals, pod.containers) == ({"setup": "no"}, {})
    del plugin.replies["CreateContainer"]
    pod.start()
    assert (pod.refusals, pod.is_running("setup"), pod.is_running("app")) == ({}, False, True)


def test_containers_inherit_pod_level_limits(node):
    whole = Resources(4000, 1 << 30)
    manifest = PodManifest("a", (ContainerManifest("app"),), requests=whole, limits=whole)
    pod = node.run(replace(manifest, containers=(*manifest.containers, ContainerManifest("b"))))
    specs = [container.spec for container in pod.containers.values()]
    assert [(s.cpu.shares.value, s.memory.limit.value) for s in specs] == [(4096, 1 << 30)] * 2


def test_a_slow_plugin_is_dropped_and_the_container_starts_without_it(node, connect):
    node.port.request_timeout = 0.3
    connect(node.port, CreateContainer=lambda _: None)
    assert node.run(make_pod("a")).cpus() == ALL
    assert list(node.port.drops) == ["CreateContainer: it did not answer in time"]
    assert not node.port.connected


def test_an_oversized_mux_payload_drops_the_plugin(node, connect):
    plugin = connect(node.port)
    plugin.socket.sendall(struct.pack(">II", 1, 4097) + bytes(4097))
    node.run(make_pod("a"))
    assert list(node.port.drops) == ["RunPodSandbox: it sent a mux payload of 4097 bytes"]


def test_only_subscribed_events_are_sent(node, connect):
    plugin = connect(node.port, events=0x8)
    node.run(make_pod("a")).delete()
    assert methods(plugin) == ["CreateContainer"]


@pytest.mark.parametrize(("version", "admitted"), [("2.1.9", False), ("2.2.0", True)])
def test_unknown_events_end_the_connection(bare_node, connect, version, admitted):
    node = bare_node(containerd=version)
    connect(node.port, events=0xFFF)
    assert node.port.connected is admitted


@pytest.mark.parametrize(
    ("version", "reply", "expected"),
    [
        ("2.2.0", nri.Empty(), "StateChange StateChange"),
        ("2.3.4", nri.Empty(), "RunPodSandbox StopPodSandbox"),
        ("2.3.4", ttrpc.Status(code=12), "RunPodSandbox StateChange StateChange"),
    ],
)
def test_per_event_methods(bare_node, connect, version, reply, expected):
    node = bare_node(containerd=version)
    plugin = connect(node.port, RunPodSandbox=reply)
    node.add(make_pod("a")).finish()
    assert methods(plugin) == expected.split()


def test_synchronize_comes_in_parts_and_its_updates_apply(node, connect):
    pods = [node.run(make_pod(name)) for name in "abc"]
    pods[0].stop_container()
    node.port.synchronize_part_bytes = 4000

    def answer(request):
        part = nri.SynchronizeRequest.FromString(request.payload)
        parts.append(part)
        updates = [] if part.more else [move(pods[2].containers["app"], "7")]
        return nri.SynchronizeResponse(more=part.more, update=updates)

    parts = []
    connect(node.port, Synchronize=answer)
    assert len(parts) > 1
    assert [sum(len(p.pods) for p in parts), sum(len(p.containers) for p in parts)] == [3, 2]
    assert pods[2].cpus() == cpus("7")

    node.port.disconnect()
    connect(node.port, Synchronize=nri.Empty())
    assert node.port.drops[-1] == "joining: it took a part of Synchronize for the whole"


def test_events_can_be_dropped_delayed_and_repeated(node, connect):
    pod = node.run(make_pod("a"))
    plugin = connect(node.port, events=0x208)
    with node.runtime.withholding(NriEvent.StopContainer) as held:
        pod.restart()
    for call in held * 2:
        node.runtime.deliver(call)
    assert methods(plugin) == ["CreateContainer", "StopContainer", "StopContainer"]


def test_the_socket_goes_and_comes_back(node, connect):
    plugin = connect(node.port)
    plugin.socket.shutdown(socket.SHUT_WR)
    wait_until(lambda: not node.port.connected)
    node.port.close()
    assert not node.port.path.exists()
    node.port.open()
    connect(node.port)
    assert (node.port.connected, node.port.sessions) == (True, 2)
