"""The real daemon beside the real API server."""

import json
import signal

from nri_plugin.simulation.manifest import make_pod
from tests.daemon.support import copy_credentials, metric, status, wait_until, with_prelude

_TELL_OF_IMPORT = """
import sys, threading
def tell(event, arguments):
    if event == "import" and arguments[0] == "lightkube":
        print("lightkube in", threading.current_thread().name, file=sys.stderr, flush=True)
sys.addaudithook(tell)
"""


def doctor(node):
    checks = json.loads(node.cli("doctor", "--json").stdout)["checks"]
    return next(each for each in checks if each["name"] == "api")


def test_without_the_key_the_client_is_never_loaded(make_node):
    node = make_node(start=False)
    with_prelude(node, _TELL_OF_IMPORT)
    assert len(node.run(make_pod("db", 2)).cpus()) == 2
    assert (status(node)["api"], metric(node, "api_failing")) == (None, 0)
    assert "lightkube" not in node.daemon.log


def test_the_client_is_loaded_in_a_thread(make_node, cluster):
    node = make_node(config=cluster.settings(), start=False)
    with_prelude(node, _TELL_OF_IMPORT)
    wait_until(lambda: "lightkube in" in node.daemon.log)
    assert "lightkube in MainThread" not in node.daemon.log
    assert doctor(node)["verdict"] == "ok"


def test_a_forbidding_server_is_shown_and_pods_are_pinned(make_node, cluster):
    kubeconfig = cluster.service_account_kubeconfig([])
    node = make_node(config=cluster.settings() | {"kubeconfig": str(kubeconfig)})
    wait_until(lambda: metric(node, "api_failing") and "403" in str(status(node)["api"]))
    assert len(node.run(make_pod("db", 2)).cpus()) == 2
    assert metric(node, "api_failures_total")
    assert "pods is forbidden" in " ".join(node.cli("status").stdout.split())
    finding = doctor(node)
    assert (finding["verdict"], "forbidden" in finding["detail"]) == ("warn", True)
    kubeconfig.write_text(cluster.node_kubeconfig().read_text())
    copy_credentials(node, kubeconfig)
    wait_until(lambda: "watching pods" not in status(node)["api"]["troubles"])


def test_a_node_name_that_the_cluster_lacks_is_shown(make_node, cluster):
    """A service account may watch any node's pods, so a wrong name only finds none."""
    everything = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
    kubeconfig = cluster.service_account_kubeconfig(everything)
    node = make_node(config={"kubeconfig": str(kubeconfig), "nodeName": "misnamed"})
    wait_until(lambda: metric(node, "api_failing"))
    finding = doctor(node)
    assert 'nodes "misnamed" not found' in finding["detail"]
    assert (finding["verdict"], "nodeName" in finding["fix"]) == ("warn", True)


def test_the_spec_reaches_the_reply(make_node, cluster):
    """Only the spec can tell that the first container, which fits, is of a pod that does not."""
    node = make_node(config=cluster.settings())

    def is_refused_whole():
        pod = cluster.add_pod(node, manifest := make_pod("big", {"small": 2, "large": 99}))
        pod.start()
        refused = "small" in pod.refusals
        pod.delete()
        cluster.delete_pod(manifest)
        return refused

    wait_until(is_refused_whole)
    assert "HTTP Request" not in node.daemon.log


def test_a_server_that_hangs_costs_no_reply(make_node, cluster):
    node = make_node(config=cluster.settings())
    cluster.signal_server(signal.SIGSTOP)
    try:
        pods = [node.run(make_pod(f"db-{number}", 2)) for number in range(3)]
        assert pods[0].restart()
    finally:
        cluster.signal_server(signal.SIGCONT)
    assert [len(pod.cpus()) for pod in pods] == [2, 2, 2]
    assert (metric(node, "api_late_pods_total"), metric(node, "connections_total")) == (3, 1)
    assert doctor(node)["verdict"] == "warn"
    assert "late for 3 pods" in node.cli("status").stdout
