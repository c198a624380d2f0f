"""The stand-in, taken through the situations of the captures, sends what containerd sent."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.resources import Resources
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.protos import ttrpc_pb2 as ttrpc
from nri_plugin.simulation.manifest import make_pod

CAPTURES = Path(__file__).parent.parent / "data" / "captures"
VERSIONS = {"containerd-2.1": "2.1.9+unknown", "containerd-1.7": "1.7.24~ds1"}
MIB = 1 << 20
REFUSAL = ttrpc.Status(code=2, message="no")


def captured(runtime, name):
    lines = map(json.loads, (CAPTURES / runtime / f"{name}.jsonl").read_text().splitlines())
    return [(line["event"], line["method"], bytes.fromhex(line["hex"])) for line in lines]


def recording(node):
    sent = []
    node.port.observers.append(lambda event, call: sent.append((event, call.method, call.request)))
    return sent


def numbers(resources):
    cpu = resources.cpu
    return cpu.shares.value, cpu.quota.value, cpu.period.value, resources.memory.limit.value


def anonymous(path):
    return re.sub(r"[0-9a-f_-]{36,}", "ID", path)


def digest(event, method, request):
    message = (nri.StateChangeEvent if method == "StateChange" else nri.Event).FromString(request)
    pod, container = message.pod, message.container
    return {
        "event": (event, method),
        "pod": (pod.name, pod.namespace, numbers(pod.linux.pod_resources)),
        # containerd 1.7 does not name the pause image.
        "pod annotations": {k for k in keys_of(pod) if "kubernetes" in k and "image" not in k},
        "paths": [
            anonymous(path)
            for path in (
                pod.linux.cgroup_parent,
                pod.linux.cgroups_path,
                container.linux.cgroups_path,
            )
        ],
        "container": (container.name, container.state, numbers(container.linux.resources)),
        "has a quota": container.linux.resources.cpu.HasField("quota"),
        "annotations": set(container.annotations),
        "restarts": container.annotations.get("io.kubernetes.container.restartCount"),
        "wanted": numbers(message.linux_resources) if event == "UpdateContainer" else None,
    }


def assert_alike(sent, real):
    for ours, theirs in zip(sent, real, strict=True):
        assert digest(*ours) == digest(*theirs)
        assert len(ours[2]) == pytest.approx(len(theirs[2]), rel=0.15)


def guaranteed():
    pod = make_pod("guaranteed", 2, init={"init": 4}, sidecars={"sidecar": 0.5})
    return replace(pod, annotations={"example.com/note": "hello"})


@pytest.mark.parametrize("runtime", VERSIONS)
def test_connecting(bare_node, connect, runtime):
    node = bare_node(containerd=VERSIONS[runtime])
    sent = recording(node)
    connect(node.port)
    assert sent == captured(runtime, "01-connect")


@pytest.mark.parametrize("runtime", VERSIONS)
def test_a_pod_with_an_init_container_and_a_sidecar(bare_node, connect, runtime):
    node = bare_node(containerd=VERSIONS[runtime])
    connect(node.port)
    sent = recording(node)
    node.run(guaranteed())
    assert_alike(sent, captured(runtime, "02-guaranteed"))


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        (
            "03-burstable",
            PodManifest(
                "burstable",
                (ContainerManifest("app", Resources(1000, 64 * MIB), Resources(2000, 64 * MIB)),),
            ),
        ),
        ("04-besteffort", make_pod("besteffort", qos=Qos.BEST_EFFORT)),
    ],
)
def test_shared_pods(node, connect, name, manifest):
    connect(node.port)
    sent = recording(node)
    node.run(manifest)
    assert_alike(sent, captured("containerd-2.1", name))


def test_resizes_a_refused_one_a_crash_and_a_reconnection(node, connect):
    plugin = connect(node.port)
    pod = node.run(guaranteed())
    sent = recording(node)

    def compare(name):
        assert_alike(sent, captured("containerd-2.1", name))
        sent.clear()

    pod.resize(cpus=4)
    pod.resize(cpus=1)
    pod.resize(memory=96 * MIB)
    pod.resize(cpus=2, memory=128 * MIB)
    compare("05-resize")

    plugin.replies["UpdateContainer"] = REFUSAL
    assert not pod.resize(cpus=6)
    assert not pod.apply()
    assert pod.resize(cpus=2)
    compare("06-resize-refused")

    pod.restart()
    compare("07-crash")

    node.run(make_pod("burstable", qos=Qos.BURSTABLE))
    node.run(make_pod("besteffort", qos=Qos.BEST_EFFORT))
    node.port.disconnect()
    connect(node.port)
    ours, theirs = (
        nri.SynchronizeRequest.FromString(calls[-1][2])
        for calls in (sent, captured("containerd-2.1", "08-reconnect"))
    )
    assert sorted((each.name, each.state) for each in ours.containers) == sorted(
        (each.name, each.state) for each in theirs.containers
    )
    assert sorted(each.name for each in ours.pods) == sorted(each.name for each in theirs.pods)


def test_deletion(node, connect):
    connect(node.port)
    pod = node.run(guaranteed())
    pod.restart()
    sent = recording(node)
    pod.delete()
    ours, theirs = (
        [(each["event"], each["container"][:2]) for each in (digest(*call) for call in calls)]
        for calls in (sent, captured("containerd-2.1", "09-delete"))
    )
    # When a container is removed is up to the garbage collector.
    assert sorted(ours) == sorted(theirs)
    assert ours[:2] + ours[-1:] == theirs[:2] + theirs[-1:]


def test_a_refused_creation(node, connect):
    connect(node.port, CreateContainer=REFUSAL)
    sent = recording(node)
    pod = node.run(make_pod("no", 2))
    assert_alike(sent, captured("containerd-2.1", "10-create-refused"))
    assert pod.refusals == {"app": "no"}


def keys_of(pod):
    return [nri.Annotation.FromString(each).key for each in pod.annotations]
