"""Other OCI runtimes than runc."""

import json

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, CONTAINERD_CONFIG
from tests.lab.pods import manifest, sidecar
from tests.lab.processes import cpulist

pytestmark = pytest.mark.lab

NRI_TABLE = '[plugins."io.containerd.nri.v1.nri"]'
HANDLER = """[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{name}]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true, BinaryName = "{program}"}}

"""


def add_handler(node, name, program):
    node.undo.callback(node.connected)
    node.undo.callback(node.sh, "systemctl restart containerd")
    node.edit(CONTAINERD_CONFIG, NRI_TABLE, HANDLER.format(name=name, program=program) + NRI_TABLE)
    node.sh("systemctl restart containerd")
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": name}
    text = json.dumps(runtime_class | {"metadata": {"name": name}})
    node.kubectl("apply", "--validate=false", "--filename=-", text=text)
    node.connected()


def masks_of(node, pod, name="app"):
    identity = pod.id(name)
    return {each.pid: each.cpus for each in node.processes() if identity in each.cgroup}


def test_a_pod_is_pinned_resized_and_restarted_under_crun(node):
    add_handler(node, "crun", "crun")
    spec = {"runtimeClassName": "crun", "initContainers": [sidecar("proxy", "200m")]}
    (pod,) = node.run(manifest("db", 2, **spec))
    first, inner = pod.first_cpus(), f"{pod.scope()}/container"
    assert len(first) == 2

    def settled(cpus):
        assert set(masks_of(node, pod).values()) == {cpus}
        assert set(masks_of(node, pod, "proxy").values()) == {ALL - cpus}
        assert node.pool() == ALL - cpus
        assert pod.quotas() == ["max", "max"]
        assert node.sh(f"cat {pod.scope()}/container/cpu.max").startswith("max")

    eventually(lambda: settled(first))
    grown = pod.resize(4)
    assert (len(grown), grown > first) == (4, True)
    eventually(lambda: settled(grown))
    assert pod.resize(2) == first
    eventually(lambda: settled(first))

    node.sh("systemctl daemon-reload; systemctl restart nri-cpuset")
    node.sh(f"cd {inner}; echo {min(first)} >cpuset.cpus; echo 200000 >cpu.max")
    eventually(lambda: settled(first))
    assert cpulist(node.sh(f"cat {inner}/cpuset.cpus")) == first

    pod.crash()
    assert pod.first_cpus() == first
    eventually(lambda: settled(first))
