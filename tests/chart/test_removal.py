"""The removal's Job, with its own rights on a real API server. The tests play the controllers."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from nri_plugin.simulation.node import COMMAND
from tests.chart.helm import CHART, HELM, NAME, NAMESPACE, helm, needs_helm, render
from tests.daemon.support import wait_until
from tests.examples import BASH, EXAMPLES

pytestmark = needs_helm

REMOVAL = f"{NAME}-removal"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
DAEMON_SETS = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
PATHS = {
    "ServiceAccount": f"{CORE}/serviceaccounts",
    "Role": f"{RBAC}/namespaces/{NAMESPACE}/roles",
    "RoleBinding": f"{RBAC}/namespaces/{NAMESPACE}/rolebindings",
    "ClusterRole": f"{RBAC}/clusterroles",
    "ClusterRoleBinding": f"{RBAC}/clusterrolebindings",
    "DaemonSet": DAEMON_SETS,
    "Job": f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs",
}


@pytest.fixture
def nodes(cluster):
    """Two nodes that are up and one that is down, each with a pod of the removal."""
    objects = render()
    made = [*((kind, REMOVAL) for kind in PATHS), ("DaemonSet", NAME)]
    for kind, name in made:
        cluster.call("POST", PATHS[kind], objects[kind, name])
    counts = {"observedGeneration": 1, "desiredNumberScheduled": 3}
    owner = cluster.call("PATCH", f"{DAEMON_SETS}/{REMOVAL}/status", {"status": counts})
    pod, names = owner["spec"]["template"], []
    reference = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": REMOVAL}
    pod["metadata"]["ownerReferences"] = [reference | {"uid": owner["metadata"]["uid"]}]
    for ready in ("True", "True", "Unknown"):
        cluster.add_node()
        names.append(cluster.node_name)
        status = {"conditions": [{"type": "Ready", "status": ready}]}
        cluster.call("PATCH", f"/api/v1/nodes/{cluster.node_name}/status", {"status": status})
        pod["metadata"]["name"] = pod["spec"]["nodeName"] = cluster.node_name
        cluster.call("POST", f"{CORE}/pods", pod)
    yield names
    for kind, name in made:
        cluster.http.delete(f"{PATHS[kind]}/{name}?propagationPolicy=Background")


@contextmanager
def job(cluster, timeout=120):
    answer = cluster.call("POST", f"{CORE}/serviceaccounts/{REMOVAL}/token", {"spec": {}})
    kubeconfig = cluster.kubeconfig({"token": answer["status"]["token"]})
    command = [*COMMAND, "chart", "remove", f"{NAMESPACE}/{NAME}", f"--kubeconfig={kubeconfig}"]
    with subprocess.Popen([*command, f"--timeout={timeout}"], stderr=-1, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def reach(cluster, node, condition):
    status = {"conditions": [{"type": condition, "status": "True"}]}
    cluster.call("PATCH", f"{CORE}/pods/{node}/status", {"status": status})


def daemon_sets(cluster):
    return {each["metadata"]["name"] for each in cluster.call("GET", DAEMON_SETS)["items"]}


def test_one_node_with_exclusive_containers_keeps_every_daemon_running(cluster, nodes):
    reach(cluster, nodes[0], "Initialized")
    end = {"exitCode": 1, "message": "Error: these containers have exclusive CPUs: a/b/c\n"}
    failed = {"initContainerStatuses": [{"name": "check", "lastState": {"terminated": end}}]}
    cluster.call("PATCH", f"{CORE}/pods/{nodes[1]}/status", {"status": failed})
    with job(cluster) as process:
        assert process.wait(60) == 1
        said = process.stderr.read()
    assert f"removed.\n  {nodes[1]}: these containers have exclusive CPUs: a/b/c\nDrain" in said
    assert daemon_sets(cluster) == {NAME}


def test_the_daemons_stop_once_all_are_checked_and_a_node_that_is_down_is_left_out(cluster, nodes):
    with job(cluster) as process:
        for node in nodes[:2]:
            reach(cluster, node, "Initialized")
        wait_until(lambda: daemon_sets(cluster) == {REMOVAL})
        for node in nodes[:2]:
            assert process.poll() is None
            reach(cluster, node, "Ready")
        assert process.wait(60) == 0
        assert f"{nodes[2]} is not ready, and is left out" in process.stderr.read()
    assert daemon_sets(cluster) == set()


def test_a_node_that_does_not_finish_is_named_and_a_check_that_passed_at_last_is_not(
    cluster, nodes
):
    for node in nodes[:2]:
        reach(cluster, node, "Initialized")
    tries = {"lastState": {"terminated": {"exitCode": 1}}, "state": {"terminated": {"exitCode": 0}}}
    passed = {"initContainerStatuses": [{"name": "check", **tries}]}
    cluster.call("PATCH", f"{CORE}/pods/{nodes[1]}/status", {"status": passed})
    reach(cluster, nodes[0], "Ready")
    with job(cluster, timeout=0) as process:
        assert process.wait(60) == 1
        assert f"given back.\n  {nodes[1]}: not done in time\nUninstall" in process.stderr.read()


def test_a_failed_uninstall_leaves_no_pods_that_give_back_and_the_release_can_be_kept(cluster):
    kubeconfig = cluster.admin_kubeconfig
    helm("install", NAME, CHART, kubeconfig=kubeconfig)
    try:
        # No controller runs the Job.
        failed = helm("uninstall", NAME, "--timeout=5s", kubeconfig=kubeconfig, check=False)
        assert failed.returncode
        wait_until(lambda: daemon_sets(cluster) == {NAME})

        (rollback,) = [each.script for each in EXAMPLES if "helm rollback" in each.script]
        path = f"{HELM.parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "KUBECONFIG": str(kubeconfig)}
        subprocess.run([*BASH, rollback], env=environment, check=True)
        helm("upgrade", NAME, CHART, kubeconfig=kubeconfig)
    finally:
        helm("uninstall", NAME, "--no-hooks", kubeconfig=kubeconfig)
        cluster.http.delete(f"{PATHS['Job']}/{REMOVAL}?propagationPolicy=Background")
