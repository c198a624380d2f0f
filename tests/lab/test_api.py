import json
import re

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, NUMA
from tests.lab.pods import container, manifest
from tests.lab.processes import cpulist

pytestmark = pytest.mark.lab

GATE = [{"conditionType": "nri-cpuset/Exclusive"}]


def described(node, pod, pattern):
    """Wait until `kubectl describe` says it, and return the match."""

    def find():
        text = node.kubectl("describe", "pod", pod.name).stdout
        match = re.search(pattern, text)
        assert match, text
        return match

    return eventually(find)


def described_cpus(node, pod):
    listed = json.loads(described(node, pod, r"status\.nri-cpuset/cpus:\s+(\{.*\})")[1])
    return {name: cpulist(cpus) for name, cpus in listed.items()}


def label(node):
    return node.get("/api/v1/nodes/lab")["metadata"]["labels"].get("nri-cpuset/active")


def label_written(node):
    managers = node.get("/api/v1/nodes/lab")["metadata"]["managedFields"]
    (time,) = [each["time"] for each in managers if each["manager"] == "nri-cpuset"]
    return time


def test_describe_tells_the_cpus_a_refused_resize_and_a_late_pin(node):
    strict = {"topology-policy": "single-numa-node"}
    (db,) = node.run(manifest("db", 2, annotations=strict, readinessGates=GATE))
    assert described_cpus(node, db) == {"app": db.first_cpus()}
    assert cpulist(described(node, db, r"CPUsPinned .* app: CPUs (\S+) on NUMA")[1]) == db.cpus()
    described(node, db, r"\n +Ready +True")

    db.ask_for(10)
    described(node, db, r"Warning +CPUResizeRefused .*TopologyAffinityError")
    described(node, db, r"\n +Ready +True")

    before = label_written(node)
    node.sh("systemctl restart nri-cpuset")
    grown = db.resize(3)
    # The daemon is ready before its client is, so wait until that has written something.
    eventually(lambda: described_cpus(node, db) == {"app": grown})
    assert (label(node), label_written(node)) == ("true", before)

    node.undo.callback(node.sh, "systemctl start nri-cpuset")
    node.sh("systemctl stop nri-cpuset")
    assert label(node) == "false"
    (late,) = node.run(manifest("late", 2))
    node.sh("systemctl start nri-cpuset")
    pinned = described(node, late, r"Warning +CPUsPinnedLate .*pinned late to CPUs (\S+)")[1]
    assert described_cpus(node, late) == {"app": cpulist(pinned)} == {"app": late.cpus()}
    eventually(lambda: label(node) == "true")


def test_pods_of_several_containers_that_start_together_under_pod_scope_both_run(node):
    node.configure(topologyManagerPolicy="single-numa-node", topologyManagerScope="pod")
    # The first containers of both would fit on one NUMA node, and then neither pod's second.
    containers = [container("helper", 1), container("app", 5)]
    pods = node.run(*(manifest(name, containers=containers) for name in ("left", "right")))

    has = [{name: pod.first_cpus(name) for name in ("helper", "app")} for pod in pods]
    low, high = sorted((each["helper"] | each["app"] for each in has), key=min)
    assert (len(low), len(high)) == (6, 6)
    assert low <= NUMA[0]
    assert high <= NUMA[1]
    assert [described_cpus(node, pod) for pod in pods] == has
    assert "CPUsRefused" not in node.kubectl("describe", "pod", "left", "right").stdout


def test_a_container_that_restarts_for_a_resize_gets_a_whole_core(node):
    policy = [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]
    (pod,) = node.run(manifest("jvm", app=container("app", 1, resizePolicy=policy)))
    assert pod.first_cpus() == {1}, "the reserved CPU's sibling"

    pod.ask_for(2)
    low, high = sorted(pod.running(restarts=1).first_cpus())
    assert (low % 2, high) == (0, low + 1)
    described(node, pod, rf"CPUsPinned .*CPUs {low}-{high} ")


def test_a_pod_that_is_resized_before_it_starts_is_planned_at_the_size_that_kubelet_grants(node):
    node.configure(memoryManagerPolicy="Static")
    absent = {"image": "lab.test/absent:1", "imagePullPolicy": "Never"}
    containers = [container(name, 1) | absent for name in ("first", "app")]
    granted, denied = pods = node.create(
        *(manifest(name, containers=containers) for name in ("granted", "denied"))
    )
    for pod in pods:
        described(node, pod, "ErrImageNeverPull")
    granted.ask_for(3)
    denied.ask_for(1, memory="900Gi")
    described(node, denied, r"PodResizePending +True")
    for pod in pods:
        node.kubectl("set", "image", f"pod/{pod.name}", "first=lab.test/busybox:1")

    eventually(lambda: all("running" in pod.status("first")["state"] for pod in pods))
    held = json.loads(node.sh("nri-cpuset explain --json default/granted/app"))
    assert (held["state"], len(cpulist(held["cpus"]))) == ("held", 3)


def test_without_the_api_server_a_crash_and_a_static_pod_are_served(node):
    (db,) = node.run(manifest("db", 2))
    cpus, scope = db.first_cpus(), db.scope()
    first = {each.cgroup for each in node.processes() if db.owns(each)}
    path = "/etc/kubernetes/manifests/static.json"

    def newcomers():
        """The CPUs of db's new processes, and of those on other exclusive CPUs."""
        pinned = [each for each in node.processes() if each.in_a_pod and len(each.cpus) == 2]
        own = {each.cpus for each in pinned if db.owns(each) and each.cgroup not in first}
        others = {each.cpus for each in pinned if not db.owns(each)}
        assert own
        assert others
        return own, others

    node.undo.callback(node.sh, f"rm -f {path}")
    node.sh("systemctl stop lab-apiserver.socket lab-apiserver")
    try:
        node.sh(f"echo 1 | tee {scope}/cgroup.kill")
        node.sh(f"cat >{path}", json.dumps(manifest("static", 2)))
        own, (static_cpus,) = eventually(newcomers)
    finally:
        node.sh("systemctl start lab-apiserver.socket")
    assert own == {cpus}
    assert not static_cpus & cpus
    assert db.running(restarts=1).first_cpus() == cpus

    static = eventually(lambda: node.pod("static-lab")).running()
    assert static.first_cpus() == static_cpus
    assert described_cpus(node, static) == {"app": static_cpus}
    described(node, static, "CPUsPinned ")
    node.sh(f"rm {path}")
    eventually(lambda: node.pool() == ALL - cpus)
