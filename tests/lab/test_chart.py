"""The chart, from the README's `helm install` on a bare node to its removal, in this order.

`--lab-form chart` runs those of other files against it too.
"""

import json
from datetime import datetime

import pytest

from tests.chart.helm import NAME, NAMESPACE
from tests.lab.chart import charted, import_kube_scheduler
from tests.lab.guest import eventually
from tests.lab.node import ALL, NUMA
from tests.lab.pods import container, manifest
from tests.lab.processes import cpulist
from tests.lab.product import README_COMMANDS

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def release(guests):
    with charted(guests.node("forky")) as node:
        yield node


@pytest.fixture
def node(release, suite):
    release.neighbours()
    with release.tidily():
        yield release


def label(node):
    return node.get("/api/v1/nodes/lab")["metadata"]["labels"].get("nri-cpuset/active")


def deploy(node, pod):
    """Make a Deployment of a pod's manifest, and return its first pod."""
    name = pod["metadata"].pop("name")
    pod["metadata"]["labels"] = labels = {"app": name}
    del pod["spec"]["nodeName"]
    template = {key: pod[key] for key in ("metadata", "spec")}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    made = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}
    node.kubectl("create", "--validate=false", "--filename=-", text=json.dumps(made))
    node.undo.callback(node.kubectl, "delete", "deployment", name, "--cascade=foreground")
    path = f"/api/v1/namespaces/default/pods?labelSelector=app={name}"
    (found,) = eventually(lambda: node.get(path)["items"] or False)
    return node.pod(found["metadata"]["name"])


def test_a_deployments_pod_is_pinned_and_the_commands_work_through_exec(node):
    annotations = {"near": "eth1", "topology-policy": "restricted", "scale-down-delay": "1s"}
    user = {"runAsUser": 1000}
    pod = deploy(node, manifest("db", 4, annotations=annotations, securityContext=user)).running()
    cpus = pod.first_cpus()
    assert len(cpus) == 4
    assert cpus <= NUMA[1]
    assert node.intruders(pod) == []
    assert pod.quotas() == ["max", "max"]
    eventually(lambda: label(node) == "true")
    assert cpulist(node.service("AllowedCPUs", "system.slice").replace(" ", ",")) == ALL - cpus

    pod.exec(f"taskset -c {max(cpus)} sleep 1000 >/dev/null 2>&1 &")
    eventually(lambda: {max(cpus)} in [each.cpus for each in node.processes() if pod.owns(each)])
    assert pod.resize(1) == {max(cpus)}
    assert cpulist(pod.exec("cat /run/nri-cpuset/current").stdout) == {max(cpus)}
    described = "CPUsResized", f'status.nri-cpuset/cpus: {{"app":"{max(cpus)}"}}'
    eventually(
        lambda: all(x in node.kubectl("describe", "pod", pod.name).stdout for x in described)
    )

    said = node.as_printed("nri-cpuset doctor").stdout
    assert pod.name in said
    assert "No check failed" in said
    assert "helm uninstall" in node.exec("nri-cpuset", "uninstall", check=False).stderr

    # Only netlink knows an alternative name, and in the lab it takes a while to say so.
    node.sh("ip link property add dev eth1 altname storage")
    node.undo.callback(node.sh, "ip link property del dev eth1 altname storage")
    near = json.dumps(manifest("near", 2, annotations={"near": "storage"}))
    eventually(lambda: "no such" not in node.exec("nri-cpuset", "plan", "-", text=near).stdout)


def test_the_daemons_token_writes_only_its_own_nodes_pods(node):
    node.create(manifest("elsewhere", nodeName="other"))
    token = node.exec("cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout

    def write(name):
        path = f"/api/v1/namespaces/default/pods/{name}/status?dryRun=All"
        return node.request("PATCH", path, {"status": {"message": "written"}}, token)

    assert write("best-effort")[0] == 200
    status, answer = write("elsewhere")
    assert status == 403
    assert b"the node of its own pod" in answer


@pytest.mark.thorough
def test_a_node_pools_config_is_followed_and_a_crash_is_mended_in_the_same_container(node):
    (pod,) = node.run(manifest("db", 2))
    cpus, daemon = pod.first_cpus(), node.service("MainPID")
    node.undo.callback(node.kubectl, "label", "node", "lab", "nri-cpuset/config-")

    node.as_printed("nri-cpuset/config=")

    def has_pools_config():
        node.hurry_kubelet()
        return "topology policy single-numa-node" in node.journal()

    eventually(has_pools_config)
    (wide,) = node.create(manifest("wide", 9))
    assert "TopologyAffinityError" in wide.refusal()
    assert node.service("MainPID") == daemon

    before = node.journal().count("synchronized:")
    node.sh(f"kill -KILL {daemon}")
    eventually(lambda: node.journal().count("synchronized:") > before)
    assert node.journal().count("topology policy single-numa-node") >= 2
    assert node.daemon_pod()["status"]["containerStatuses"][0]["restartCount"] == 0
    assert pod.cpus() == cpus


@pytest.mark.thorough
def test_an_upgrade_of_a_full_node_moves_and_preempts_nothing(node):
    def log_of_pod():
        return f"/var/log/pods/*_{node.daemon_pod()['metadata']['uid']}/*/0.log"

    def time_of(words, log):
        return datetime.fromisoformat(node.sh(f"grep -h '{words}' {log}").split()[0])

    # With the daemon's and the neighbours' requests, these leave 50m of the 16 CPUs.
    pods = node.run(manifest("db", 8), manifest("cache", 4))
    filler = manifest("filler", app=container("app", requests={"cpu": "3"}))
    everyone = [*pods, *node.run(filler), *node.neighbours()]
    before = [(pod.id(), pod.cpus()) for pod in everyone]
    pool, old = node.pool(), node.daemon_pod()["metadata"]["name"]

    # A version that cannot start holds the gap open.
    node.upgrade(wait=False, image={"tag": "missing", "pullPolicy": "Never"})
    eventually(lambda: old not in [each["metadata"]["name"] for each in node.daemon_pods()])
    assert label(node) == "false"
    (meanwhile,) = node.run(manifest("meanwhile", "100m"))
    assert meanwhile.first_cpus() == node.pool() == pool

    node.upgrade()
    node.daemon_pod()
    eventually(lambda: label(node) == "true")

    kept = "/var/log/lab-old-daemon.log"
    node.sh(f"ln -f {log_of_pod()} {kept}")
    node.undo.callback(node.sh, f"rm {kept}")
    node.as_printed("podAnnotations")
    gap = time_of("synchronized:", log_of_pod()) - time_of("stopping;", kept)
    print(f"the node had no daemon for {gap.total_seconds():.1f} s")

    assert [(pod.id(), pod.cpus()) for pod in everyone] == before
    assert [node.intruders(pod) for pod in pods] == [[], []]
    assert "Preempt" not in node.kubectl("get", "events", "--all-namespaces").stdout


@pytest.mark.thorough
def test_our_scheduler_lets_a_pod_wait_for_room_and_a_stranded_one_is_evicted_once(node):
    """The NUMA nodes have 7 and 8 CPUs to give, and every pod here fits the node's total."""

    def strict(name, cpus, **spec):
        return manifest(name, cpus, annotations={"topology-policy": "single-numa-node"}, **spec)

    def ours(name, cpus):
        return strict(name, cpus, nodeName="", schedulerName="nri-cpuset")

    def stored(pod):
        return node.get(f"/api/v1/namespaces/default/pods/{pod.name}")

    def publishes():
        node.hurry_kubelet()
        return node.metric("topology_published") == 1

    def evicted():
        events = node.get("/api/v1/namespaces/default/events?fieldSelector=reason=EvictedForCPUs")
        return [each["involvedObject"]["name"] for each in events["items"]]

    import_kube_scheduler(node)
    node.undo.callback(node.upgrade)
    node.upgrade(scheduler={"enabled": True, "replicas": 1}, config={"evictRefusedAfter": "10s"})
    eventually(publishes)

    first, second = node.run(ours("first", 5), ours("second", 5))
    for pod in (first, second):
        choice = json.loads(stored(pod)["metadata"]["annotations"]["scheduler.nri-cpuset/choice"])
        assert pod.first_cpus() == cpulist(choice["containers"]["app"]["cpus"])
    (waiting,) = node.create(ours("waiting", 4))
    eventually(lambda: "TopologyAffinityError" in str(stored(waiting)["status"]))
    assert "nodeName" not in stored(waiting)["spec"]
    node.delete(second)
    assert any(waiting.running().first_cpus() <= numa for numa in NUMA)

    stranded = deploy(node, strict("stock", 5))
    eventually(lambda: "nodeName" in stored(stranded)["spec"])
    # The cordon keeps its successor waiting, as if for another node.
    node.undo.callback(node.kubectl, "uncordon", "lab")
    node.kubectl("cordon", "lab")
    eventually(lambda: evicted() == [stranded.name])
    node.delete(first, stranded)
    node.kubectl("uncordon", "lab")
    path = "/api/v1/namespaces/default/pods?labelSelector=app=stock"
    (successor,) = eventually(lambda: node.get(path)["items"] or False)
    assert len(node.pod(successor["metadata"]["name"]).running().first_cpus()) == 5
    assert (evicted(), node.metric("evicted_pods_total")) == ([stranded.name], 1)


def test_removal_refuses_while_a_pod_is_pinned_and_then_leaves_nothing(node):
    (pod,) = node.run(manifest("db", 2))
    cpus, daemon = pod.first_cpus(), node.service("MainPID")
    assert node.traces() > node.traces_when_bare

    refused = node.as_printed("helm uninstall", check=False)
    assert refused.returncode
    assert "lab: these containers have exclusive CPUs: default/db/app" in refused.stderr, refused
    node.as_printed("helm rollback")
    assert (pod.cpus(), node.pool(), node.service("MainPID")) == (cpus, ALL - cpus, daemon)

    node.delete(pod)
    node.undo.callback(node.kubectl, "uncordon", "lab")
    node.kubectl("cordon", "lab")
    node.as_printed("helm uninstall")
    assert node.traces() <= node.traces_when_bare
    assert node.pool() == ALL
    assert node.neighbours()[2].quotas() == ["50000", "50000"]
    assert label(node) == "false"
    kinds = "pods,daemonsets,jobs,configmaps,serviceaccounts,roles,rolebindings"
    kinds += ",clusterroles,clusterrolebindings,validatingadmissionpolicies"
    eventually(lambda: NAME not in node.in_namespace("get", kinds, "--output=name").stdout)


@pytest.mark.thorough
def test_a_pod_leaves_a_node_to_the_service_until_that_is_disabled(node):
    def why_not_ready():
        events = node.get(f"/api/v1/namespaces/{NAMESPACE}/events")["items"]
        return " ".join(each["message"] for each in events if each["reason"] == "Unhealthy")

    node.sh(README_COMMANDS[-1])
    (pod,) = node.run(manifest("db", 2))
    cpus = pod.first_cpus()
    node.upgrade(wait=False)
    eventually(lambda: "has nri-cpuset.service enabled" in why_not_ready())
    node.daemon_pod(ready=False)
    assert label(node) == "true"

    node.sh("systemctl disable --no-reload --now nri-cpuset")
    node.daemon_pod()
    assert (pod.cpus(), node.pool()) == (cpus, ALL - cpus)
    grown = pod.resize(4)
    assert grown > cpus

    node.sh(README_COMMANDS[-1])
    node.daemon_pod(ready=False)
    node.sh("/opt/nri-cpuset/bin/nri-cpuset uninstall")
    node.daemon_pod()
    assert (pod.cpus(), node.pool()) == (grown, ALL - grown)
