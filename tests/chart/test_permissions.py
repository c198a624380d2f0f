"""The chart on a real API server, which has no kubelet or controller to run its pods."""

import json
import shutil

import httpx2
import pytest
from click.testing import CliRunner

from nri_plugin.cli import main
from nri_plugin.config.kubeconfig import read_login
from nri_plugin.config.paths import HostPaths
from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from tests.chart.helm import CHART, NAME, NAMESPACE, helm, needs_helm, render
from tests.daemon.support import wait_until
from tests.kube.cluster import pod_path

pytestmark = needs_helm

EVENTS = "/api/v1/namespaces/default/events"


@pytest.fixture(scope="module")
def release(cluster_session):
    kubeconfig = cluster_session.admin_kubeconfig
    helm("install", NAME, CHART, kubeconfig=kubeconfig)
    yield
    helm("uninstall", NAME, "--no-hooks", kubeconfig=kubeconfig)


def token_of(cluster, *, in_a_pod=True):
    """Return the token that kubelet would give the daemon's pod on the present node."""
    core, spec = f"/api/v1/namespaces/{NAMESPACE}", {}
    if in_a_pod:
        daemon_set = cluster.call("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/{NAME}")
        pod = daemon_set["spec"]["template"]
        pod["metadata"]["name"] = pod["spec"]["nodeName"] = cluster.node_name
        cluster.call("POST", f"{core}/pods", pod)
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": cluster.node_name}}
    answer = cluster.call("POST", f"{core}/serviceaccounts/{NAME}/token", {"spec": spec})
    return answer["status"]["token"]


def attempt(cluster, token, method, path, body) -> httpx2.Response:
    kind = "merge-patch+json" if method == "PATCH" else "json"
    headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
    return cluster.http.request(method, path, json=body, headers=headers)


def event(node_name):
    about = {"kind": "Node", "name": node_name}
    return {"metadata": {"name": node_name}, "involvedObject": about, "source": {"host": node_name}}


@pytest.mark.usefixtures("release")
def test_the_token_writes_only_our_own_fields_of_its_own_node(cluster):
    other, theirs, ours = cluster.node_name, make_pod("theirs", 1), make_pod("ours", 1)
    cluster.create_pod(theirs)
    cluster.call("POST", EVENTS, event(other))
    cluster.add_node()
    cluster.create_pod(ours)
    token, node = token_of(cluster), f"/api/v1/nodes/{cluster.node_name}"
    status, active = {"status": {"message": "x"}}, {"labels": {"nri-cpuset/active": "true"}}
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}

    def refusal(*request, token=token):
        response = attempt(cluster, token, *request)
        assert response.is_success or response.status_code == 403, response.text
        return "" if response.is_success else response.json()["message"]

    # The server takes a moment to load a policy.
    wait_until(lambda: "own pod" in refusal("PATCH", f"{pod_path(theirs)}/status", status))
    for reason, *request in [
        ("own pod", "PATCH", f"/api/v1/nodes/{other}", {"metadata": active}),
        ("own pod", "POST", EVENTS, event("a-third")),
        ("own pod", "PATCH", f"{EVENTS}/{other}", {"source": {"host": cluster.node_name}}),
        ("own labels", "PATCH", node, {"metadata": {"labels": {"nri-cpuset/config": "x"}}}),
        ("own labels", "PATCH", node, {"metadata": {"annotations": {"a": "b"}}}),
        ("own labels", "PATCH", f"{pod_path(ours)}/status", {"metadata": active}),
        ("a spec", "PATCH", node, {"spec": {"unschedulable": True}}),
        ("owners", "PATCH", node, {"metadata": {"ownerReferences": [owner]}}),
        ("cannot patch", "PATCH", pod_path(ours), {}),
        ("cannot delete", "DELETE", pod_path(ours), {}),
    ]:
        assert reason in refusal(*request), request
    assert refusal("PATCH", f"{pod_path(ours)}/status", status) == ""
    assert refusal("PATCH", node, {"metadata": active}) == ""
    assert refusal("POST", EVENTS, event(cluster.node_name)) == ""
    unbound = token_of(cluster, in_a_pod=False)
    assert "own pod" in refusal("PATCH", f"{pod_path(ours)}/status", status, token=unbound)


@pytest.mark.usefixtures("release")
def test_the_token_is_enough_for_all_that_the_daemon_does(cluster, make_pod_of_chart):
    kubeconfig = str(cluster.kubeconfig({"token": token_of(cluster)}))
    chart = make_pod_of_chart(config={"kubeconfig": kubeconfig, "nodeName": cluster.node_name})
    chart.set_config("pool")
    chart.node.daemon.start()
    db = make_pod("db", 2)
    cluster.add_pod(chart.node, db).start()

    wait_until(lambda: "status.nri-cpuset/cpus" in str(cluster.get_pod(db)))
    wait_until(lambda: "CPUsPinned" in str(cluster.call("GET", EVENTS)))
    chart.stop()
    labels = cluster.call("GET", f"/api/v1/nodes/{cluster.node_name}")["metadata"]["labels"]
    assert labels == {"nri-cpuset/active": "false"}
    assert "Kubernetes API" not in chart.node.daemon.log


@pytest.mark.usefixtures("release")
def test_with_the_keys_the_token_publishes_and_evicts_on_its_own_node_only(cluster, make_node):
    def upgrade(config):
        kubeconfig = cluster.admin_kubeconfig
        helm("upgrade", NAME, CHART, values={"config": config}, kubeconfig=kubeconfig)

    def owned(body):
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "1"}
        body["metadata"]["ownerReferences"] = [owner | {"controller": True}]

    cluster.create_pod(theirs := make_pod("theirs", 1))
    cluster.add_node()
    config = {"publishTopology": True, "evictRefusedAfter": "1s"}
    upgrade(config)
    token, ours = token_of(cluster), f"{TOPOLOGIES}/{cluster.node_name}"
    login = {"kubeconfig": str(cluster.kubeconfig({"token": token})), "nodeName": cluster.node_name}
    node = make_node(config=login | config)
    wait_until(lambda: cluster.http.get(ours).is_success)
    big = make_pod("big", 99)
    Pod(node.runtime, big, uid=cluster.create_pod(big, owned)).start()
    wait_until(lambda: "deletionTimestamp" in cluster.get_pod(big)["metadata"])

    another = cluster.call("GET", ours) | {"metadata": {"name": "another"}}
    for request in (("POST", TOPOLOGIES, another), ("DELETE", pod_path(theirs), {})):
        assert "own pod" in attempt(cluster, token, *request).text

    upgrade({"publishTopology": False})
    node.configure(login | {"reservedSystemCPUs": "0"})
    node.daemon.restart()
    wait_until(lambda: cluster.http.get(ours).status_code == 404)
    assert cluster.http.get(TOPOLOGIES).is_success


def test_the_definition_comes_only_where_it_is_wanted():
    def kinds(**values):
        return {kind for kind, _ in render(**values)}

    on = {"pool": {"publishTopology": True}}
    assert kinds(configs=on) - kinds() == {"CustomResourceDefinition"}
    assert kinds(configs=on, installTopologyCRD=False) == kinds()


@pytest.mark.usefixtures("release")
def test_in_the_pod_nodes_uses_the_token(cluster, monkeypatch, tmp_path):
    values = {"config": {"publishTopology": True}}
    helm("upgrade", NAME, CHART, values=values, kubeconfig=cluster.admin_kubeconfig)
    wait_until(lambda: cluster.http.get(TOPOLOGIES).is_success)
    login = read_login(HostPaths(), cluster.kubeconfig({"token": token_of(cluster)}))
    (tmp_path / "token").write_text(login.user["token"])
    shutil.copy(login.cluster["certificate-authority"], tmp_path / "ca.crt")
    monkeypatch.setattr("nri_plugin.config.kubeconfig.SERVICE_ACCOUNT_DIR", tmp_path)
    in_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    without_file = {"HOME": str(tmp_path), "KUBECONFIG": None}
    result = CliRunner().invoke(main, ["nodes", "--json"], env=in_pod | without_file)
    assert result.exit_code == 0, result.output
    assert "nodes" in json.loads(result.stdout)
