"""The real daemon, with a node's credentials, against a real API server."""

import json
import signal
from itertools import count

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from nri_plugin.topology.cpuset import CpuSet
from tests.daemon.support import wait_until
from tests.kube.cluster import pod_path

GATE = "nri-cpuset/Exclusive"
CPUS = "status.nri-cpuset/cpus"
_numbers = count()


@pytest.fixture
def node(cluster, make_node):
    made = make_node(config=cluster.settings())
    wait_until(lambda: label(cluster) == "true")
    return made


def label(cluster):
    metadata = cluster.call("GET", f"/api/v1/nodes/{cluster.node_name}")["metadata"]
    return metadata.get("labels", {}).get("nri-cpuset/active")


def run(cluster, node, manifest):
    pod = cluster.add_pod(node, manifest)
    pod.start()
    return pod


def condition(cluster, pod):
    conditions = cluster.get_pod(pod.manifest)["status"].get("conditions", [])
    return next((each for each in conditions if each["type"] == GATE), {})


def shows(cluster, pod, status, reason):
    """Wait for the condition, and return it."""
    wait_until(lambda: condition(cluster, pod).get("reason") == reason)
    found = condition(cluster, pod)
    assert found["status"] == status
    return found


def shown_cpus(cluster, pod):
    text = cluster.get_pod(pod.manifest)["metadata"].get("annotations", {}).get(CPUS, "{}")
    return {name: CpuSet.parse(cpus) for name, cpus in json.loads(text).items()}


def events(cluster, pod):
    """Those that `kubectl describe` would find."""
    metadata = cluster.get_pod(pod.manifest)["metadata"]
    uid = metadata.get("annotations", {}).get("kubernetes.io/config.mirror", metadata["uid"])
    return cluster.call("GET", f"/api/v1/events?fieldSelector=involvedObject.uid={uid}")["items"]


def event(cluster, pod, reason):
    wait_until(lambda: reason in [each["reason"] for each in events(cluster, pod)])
    (found,) = [each for each in events(cluster, pod) if each["reason"] == reason]
    return found


def writes(cluster, node):
    """Return the daemon's writes, once it has dealt with a later pod, whose own are left out."""
    last = run(cluster, node, make_pod(f"last-{next(_numbers)}", 1))
    event(cluster, last, "CPUsPinned")
    shows(cluster, last, "True", "Pinned")
    last.delete()
    cluster.delete_pod(last.manifest)
    made = cluster.writes()
    lasts = sum("/pods/last-" in path for _, path in made)
    return len(made) - 2 * lasts


def gate(body):
    body["spec"]["readinessGates"] = [{"conditionType": GATE}]


def add(cluster, node, manifest, change, uid=None):
    """Like `add_pod`, for a Pod that `change` edits."""
    created = cluster.create_pod(manifest, change)
    return Pod(node.runtime, manifest, uid=uid or created)


def test_a_pods_life_with_a_crash_and_a_resize_costs_at_most_five_writes(cluster, node):
    before = writes(cluster, node)
    manifest = make_pod("db", {"app": 2, "log": 1}, init={"init": 3}, sidecars={"proxy": 1})
    pod = cluster.add_pod(node, manifest)
    others = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    cluster.call("PATCH", f"{pod_path(manifest)}/status", others)
    pod.start()

    message = shows(cluster, pod, "True", "Pinned")["message"]
    assert f"app: CPUs {pod.cpus()} on NUMA node 0" in message
    assert shown_cpus(cluster, pod) == {name: pod.cpus(name) for name in ("app", "log", "proxy")}
    assert len(cluster.get_pod(manifest)["status"]["conditions"]) == 2
    pinned = event(cluster, pod, "CPUsPinned")
    assert all(f"{name}: CPUs" in pinned["message"] for name in ("init", "proxy", "app", "log"))
    assert pod.restart()
    assert writes(cluster, node) - before == 2

    assert pod.resize(cpus=4)
    assert f"grown to CPUs {pod.cpus()}" in event(cluster, pod, "CPUsResized")["message"]
    wait_until(lambda: shown_cpus(cluster, pod)["app"] == pod.cpus())
    pod.delete()
    cluster.delete_pod(manifest)
    assert writes(cluster, node) - before == 4


def test_a_restart_and_shared_pods_write_nothing(cluster, node):
    node.daemon.kill()
    degraded = run(cluster, node, make_pod("big", 20))
    node.daemon.start()
    pinned = run(cluster, node, make_pod("db", 2))
    shows(cluster, degraded, "False", "RunsShared")
    assert event(cluster, degraded, "CPUsDegraded")["type"] == "Warning"
    event(cluster, pinned, "CPUsPinned")
    before = writes(cluster, node)

    run(cluster, node, make_pod("web", 1, Qos.BURSTABLE))
    run(cluster, node, make_pod("fraction", 0.5))
    node.daemon.stop()
    node.daemon.start()
    node.reconnect()
    assert writes(cluster, node) == before
    assert label(cluster) == "true"


def test_refusals_are_folded_and_a_refused_resize_leaves_the_condition_true(cluster, node):
    first, waiting = (run(cluster, node, make_pod(name, 8)) for name in ("first", "waiting"))
    since = shows(cluster, first, "True", "Pinned")["lastTransitionTime"]
    assert "requested=8" in shows(cluster, waiting, "False", "NotEnoughCPUs")["message"]
    assert not first.resize(cpus=20)
    stuck = shows(cluster, first, "True", "ResizeRefused")
    assert "its resize is refused (NotEnoughCPUs)" in stuck["message"]
    assert stuck["lastTransitionTime"] == since
    event(cluster, first, "CPUResizeRefused")
    event(cluster, waiting, "CPUsRefused")

    before = writes(cluster, node)
    for _ in range(20):
        assert not first.apply()
        waiting.start()
    assert writes(cluster, node) == before

    first.delete()
    waiting.start()
    shows(cluster, waiting, "True", "Pinned")


def test_a_pod_that_waits_whole_costs_one_event_for_all_its_containers(cluster, node):
    before, blocker = len(cluster.writes()), node.run(make_pod("blocker", 8))
    pod = run(cluster, node, make_pod("big", {"a": 1, "b": 1, "c": 0.5, "large": 8}))
    shows(cluster, pod, "False", "NotEnoughCPUs")
    blocker.delete()
    pod.start()
    shows(cluster, pod, "True", "Pinned")
    wait_until(lambda: "CPUsPinned" in [each["reason"] for each in events(cluster, pod)])
    assert sorted(each["reason"] for each in events(cluster, pod)) == ["CPUsPinned", "CPUsRefused"]
    assert len(cluster.writes()) - before <= 5


def test_a_notice_is_an_event_and_no_warning(cluster, node):
    pod = run(cluster, node, make_pod("db", 4, annotations={"nri-cpuset/scale-down-delay": "60s"}))
    assert not pod.resize(cpus=2)
    shows(cluster, pod, "True", "ResizeDelayed")
    assert "will become" in event(cluster, pod, "CPUShrinkAnnounced")["message"]
    assert {each["type"] for each in events(cluster, pod)} == {"Normal"}


def test_a_gate_on_a_pod_that_asks_for_none_gets_a_warning(cluster, node):
    pod = add(cluster, node, make_pod("web", 2, Qos.BURSTABLE), gate)
    pod.start()
    shows(cluster, pod, "False", "NotRequested")
    assert "Burstable, not Guaranteed" in event(cluster, pod, "CPUGateClosed")["message"]


def test_a_forged_annotation_is_put_right(cluster, node):
    forged = {CPUS: '{"app":"0-15"}'}
    shared = run(cluster, node, make_pod("web", 0.5, annotations=forged))
    pod = run(cluster, node, make_pod("db", 2))
    shows(cluster, pod, "True", "Pinned")
    cluster.call("PATCH", pod_path(pod.manifest), {"metadata": {"annotations": forged}})
    wait_until(lambda: shown_cpus(cluster, pod) == {"app": pod.cpus()})
    wait_until(lambda: shown_cpus(cluster, shared) == {})


def test_a_static_pods_late_pin_is_shown_on_its_mirror(cluster, node):
    def mirror(body):
        owner = cluster.call("GET", f"/api/v1/nodes/{cluster.node_name}")["metadata"]
        reference = {"name": owner["name"], "uid": owner["uid"], "controller": True}
        body["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Node", **reference}]
        body["metadata"]["annotations"] = {
            f"kubernetes.io/config.{key}": "ab" * 16 for key in ("mirror", "hash")
        }

    node.daemon.kill()
    pod = add(cluster, node, make_pod("static", 2), mirror, uid="ab" * 16)
    pod.start()
    node.daemon.start()
    late = event(cluster, pod, "CPUsPinnedLate")
    assert f"pinned late to CPUs {pod.cpus()}" in late["message"]
    shows(cluster, pod, "True", "Pinned")


def test_a_frozen_server_holds_up_no_reply_and_gets_the_latest_afterwards(cluster, node):
    pod = run(cluster, node, make_pod("db", 2))
    shows(cluster, pod, "True", "Pinned")
    cluster.signal_server(signal.SIGSTOP)
    try:
        assert pod.resize(cpus=4)
        wait_until(lambda: "did not answer in time" in node.daemon.log)
        assert pod.resize(cpus=6)
        assert pod.restart()
    finally:
        cluster.signal_server(signal.SIGCONT)
    assert len(pod.cpus()) == 6
    wait_until(lambda: shown_cpus(cluster, pod) == {"app": pod.cpus()})
    wait_until(lambda: [each["reason"] for each in events(cluster, pod)].count("CPUsResized") == 2)


def test_what_was_forbidden_is_written_once_it_is_allowed(cluster, make_node):
    def rule(resource, *verbs):
        return {"apiGroups": [""], "resources": [resource], "verbs": verbs}

    rules = [rule("pods", "list", "watch"), rule("events", "create", "patch")]
    kubeconfig = str(cluster.service_account_kubeconfig(rules))
    node = make_node(config={"kubeconfig": kubeconfig, "nodeName": cluster.node_name})
    pod = run(cluster, node, make_pod("db", 2))
    event(cluster, pod, "CPUsPinned")
    wait_until(lambda: "writing pods' status" in node.daemon.log)
    assert not condition(cluster, pod)

    roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    rules += [rule("pods/status", "patch"), rule("nodes", "get", "patch")]
    for role in cluster.call("GET", roles)["items"]:
        if (name := role["metadata"]["name"]).startswith("account-"):
            cluster.call("PATCH", f"{roles}/{name}", {"rules": rules})
    shows(cluster, pod, "True", "Pinned")
    wait_until(lambda: label(cluster) == "true")


def test_a_standby_shows_in_the_label_and_takes_no_pod_out_of_service(cluster, node):
    pod = run(cluster, node, make_pod("db", 2))
    shows(cluster, pod, "True", "Pinned")
    state = node.host.root / "var/lib/kubelet/cpu_manager_state"
    state.write_text('{"policyName":"static"}')
    wait_until(lambda: label(cluster) == "false")
    shows(cluster, pod, "True", "Standby")
    assert shown_cpus(cluster, pod) == {}
    newcomer = add(cluster, node, make_pod("new", 2), gate)
    assert "stands by" in event(cluster, newcomer, "CPUGateClosed")["message"]

    state.write_text('{"policyName":"none"}')
    wait_until(lambda: label(cluster) == "true")
    shows(cluster, pod, "True", "Pinned")


def test_a_repaired_cgroup_is_an_event_of_the_node(cluster, node):
    pod = run(cluster, node, make_pod("db", 2))
    wait_until(lambda: not node.shared_cpus() & pod.cpus())
    burstable = node.host.root / "sys/fs/cgroup" / node.cgroups.qos_cgroup(Qos.BURSTABLE)
    (burstable / "cpuset.cpus").write_text("0-15")
    path = f"/api/v1/events?fieldSelector=involvedObject.uid={cluster.node_name}"
    wait_until(lambda: cluster.call("GET", path)["items"])
    assert cluster.call("GET", path)["items"][0]["reason"] == "CPUSettingRepaired"
