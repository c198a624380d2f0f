"""Other OCI runtimes than runc."""

import json

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, CONTAINERD_CONFIG
from tests.lab.pods import container, manifest, sidecar
from tests.lab.processes import cpulist

pytestmark = pytest.mark.lab

NRI_TABLE = '[plugins."io.containerd.nri.v1.nri"]'
HANDLER = """[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{name}]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true, BinaryName = "{program}"}}

"""
# Debian has runsc without its own shim, so runc's drives it. That waits for the end of `start`'s
# output, which runsc hands to the container.
RUNSC = """#!/bin/sh
case " $* " in *" start "*) exec >>/run/lab-runsc.log 2>&1 ;; esac
exec runsc --network=none "$@"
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


@pytest.mark.thorough
def test_a_pod_is_pinned_resized_and_restarted_under_crun(node):
    add_handler(node, "crun", "crun")
    spec = {"runtimeClassName": "crun", "initContainers": [sidecar("proxy", "200m")]}
    (pod,) = node.run(manifest("db", 2, **spec))
    first, inner = pod.first_cpus(), f"{pod.scope()}/container"
    assert len(first) == 2

    def settled(cpus):
        assert set(node.masks_of(pod).values()) == {cpus}
        assert set(node.masks_of(pod, "proxy").values()) == {ALL - cpus}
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


@pytest.mark.suites("bookworm")
def test_a_pod_is_pinned_under_gvisor(node):
    node.write("/usr/local/bin/lab-runsc", RUNSC)
    node.write("/run/lab-runsc.log", "")
    node.sh("chmod +x /usr/local/bin/lab-runsc")
    add_handler(node, "gvisor", "lab-runsc")
    app = container("app", 2, then="dmesg; sleep inf")
    app["resources"]["limits"]["memory"] = "512Mi"
    (pod,) = node.create(manifest("db", app=app, runtimeClassName="gvisor"))
    try:
        pod.running()
        eventually(lambda: "Starting gVisor" in node.sh("cat /run/lab-runsc.log"))
        (cpus,) = {each.cpus for each in node.processes() if pod.owns(each)}
        assert len(cpus) == 2
        assert node.pool() == ALL - cpus
        assert node.sh(f"cat {pod.cgroup}/cpu.max").startswith("max")
    finally:
        # runc's shim never sees such a container exit, so it has to go too.
        sandbox = f"$(sort -n {pod.cgroup}/*/cgroup.procs | head -1)"
        node.kubectl("delete", "pod", pod.name, "--wait=false")
        node.attempt(
            f"kill -KILL $(ps -o ppid= -p {sandbox}); echo 1 | tee {pod.cgroup}/cgroup.kill"
        )
