"""The real daemon publishes to a real API server, with a node's credentials."""

import random
import signal
import ssl
from dataclasses import replace

import httpx2
import pytest

from nri_plugin.allocation.choice import CHOICE_ANNOTATION, write_choice
from nri_plugin.allocation.forecast import forecast
from nri_plugin.allocation.published import read_node
from nri_plugin.allocation.workload import PodSpec, Qos
from nri_plugin.daemon.topology_switch import MARK
from nri_plugin.kube.fingerprint import pods_fingerprint
from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.manifests.shape import shape_of
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import M32
from tests.daemon.support import metric, status, wait_until, with_prelude
from tests.kube.cluster import pod_path

_STOPS_FOR_GOOD = """
from nri_plugin.host.systemd import Systemd
async def for_good(*_): return True
Systemd.is_stopping_for_good = for_good
"""


@pytest.fixture
def settings(cluster):
    cluster.allow_topology()
    return cluster.settings() | {
        "publishTopology": True,
        "topologyManagerPolicy": "single-numa-node",
    }


@pytest.fixture
def node(cluster, make_node, settings):
    made = make_node(M32, settings)
    wait_until(lambda: attributes(cluster))
    return made


def stored(cluster):
    return cluster.http.get(f"{TOPOLOGIES}/{cluster.node_name}").json()


def attributes(cluster):
    return {each["name"]: each["value"] for each in stored(cluster).get("attributes", ())}


def free(cluster):
    return list(read_node(attributes(cluster)).free_by_node.values())


def set_phase(cluster, manifest, phase):
    cluster.call("PATCH", f"{pod_path(manifest)}/status", {"status": {"phase": phase}})


def topology_writes(cluster):
    return [verb for verb, path in cluster.writes() if path.startswith(TOPOLOGIES)]


def test_it_follows_the_books_and_writes_nothing_else(cluster, node):
    owner = cluster.call("GET", f"/api/v1/nodes/{cluster.node_name}")["metadata"]
    (reference,) = stored(cluster)["metadata"]["ownerReferences"]
    assert (reference["kind"], reference["uid"]) == ("Node", owner["uid"])
    pod = cluster.add_pod(node, make_pod("db", 4))
    pod.start()
    wait_until(lambda: free(cluster) == [11, 16])
    assert stored(cluster)["zones"][0]["resources"][0]["available"] == "11"

    node.daemon.restart()
    wait_until(lambda: metric(node, "topology_published"))
    assert topology_writes(cluster) == ["create", "patch"]
    assert pod.resize(cpus=6)
    wait_until(lambda: free(cluster) == [9, 16])
    wait_until(lambda: metric(node, "topology_writes_total"))

    cluster.call("DELETE", f"{TOPOLOGIES}/{cluster.node_name}")
    wait_until(lambda: attributes(cluster))
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    wait_until(lambda: read_node(attributes(cluster)).mode == "standby")


def test_the_fingerprint_has_every_pod_that_is_not_pending(cluster, node):
    vast = make_pod("vast", {f"container-{n}": 0.01 for n in range(400)})
    phases = [
        (make_pod("pending", 99), "Pending"),
        (vast, "Running"),
        (replace(make_pod("done", 1), namespace="other"), "Succeeded"),
        (make_pod("web", 1, Qos.BEST_EFFORT), "Running"),
    ]
    for manifest, phase in phases:
        cluster.create_pod(manifest)
        set_phase(cluster, manifest, phase)

    def shows(*pods):
        return attributes(cluster)["nodeTopologyPodsFingerprint"] == pods_fingerprint(pods)

    wait_until(lambda: shows(("default", "vast"), ("other", "done"), ("default", "web")))
    cluster.delete_pod(vast)
    wait_until(lambda: shows(("other", "done"), ("default", "web")))


def test_a_burst_that_fills_the_node_starts_in_any_order_in_few_writes(cluster, node):
    room, pods = read_node(attributes(cluster)), []
    for number, count in enumerate([12, 8, 4, 4, 1, 1, 1]):
        manifest = make_pod(f"p{number}", count)
        pod = cluster.add_pod(node, manifest)
        choice = forecast(room, PodSpec(pod.uid, "default", ""), shape_of(manifest)).choice
        annotations = {CHOICE_ANNOTATION: write_choice(choice, pod.uid)}
        cluster.call("PATCH", pod_path(manifest), {"metadata": {"annotations": annotations}})
        room = room.with_pod(pod.uid, choice.share)
        pods.append((pod, choice.share.cpus))
    # The watch is in order, so the daemon has seen every choice once it shows this pod.
    cluster.create_pod(last := make_pod("last", 1, Qos.BEST_EFFORT))
    set_phase(cluster, last, "Running")
    wait_until(lambda: attributes(cluster)["nodeTopologyPodsFingerprint"] != pods_fingerprint([]))

    random.Random(1).shuffle(pods)
    for pod, _ in pods:
        pod.start()
    assert [(pod, pod.cpus()) for pod, _ in pods] == pods
    wait_until(lambda: free(cluster) == [0, 0])
    assert len(topology_writes(cluster)) < 2 + len(pods)


def test_another_publisher_is_left_in_charge_until_its_object_is_deleted(cluster, node):
    path, zones = f"{TOPOLOGIES}/{cluster.node_name}", [{"name": "theirs", "type": "Node"}]
    cluster.call(
        "PUT", f"{path}?fieldManager=nfd-topology-updater", stored(cluster) | {"zones": zones}
    )
    wait_until(lambda: "nri-cpuset/format" not in attributes(cluster))
    node.run(make_pod("db", 4))
    node.daemon.restart()
    wait_until(lambda: "'nfd-topology-updater' writes" in str(status(node)["api"]["troubles"]))
    assert (stored(cluster)["zones"], metric(node, "topology_published")) == (zones, 0)
    assert topology_writes(cluster) == ["create", "patch"]

    cluster.call("DELETE", path)
    wait_until(lambda: attributes(cluster) and not status(node)["api"]["troubles"])
    assert free(cluster) == [11, 16]


def test_the_object_goes_with_the_setting_and_with_the_daemon(cluster, node, settings):
    def turn(on, apply=lambda: node.daemon.signal(signal.SIGHUP)):
        node.configure(settings | {"reservedSystemCPUs": "0", "publishTopology": on})
        apply()
        wait_until(lambda: bool(attributes(cluster)) == (node.state_dir / MARK).exists() == on)

    turn(True)
    turn(False, node.daemon.restart)
    turn(True)
    turn(False)
    turn(True)

    node.daemon.stop()
    with_prelude(node, _STOPS_FOR_GOOD)
    wait_until(lambda: metric(node, "topology_published"))
    assert (node.daemon.stop(), attributes(cluster)) == (0, {})


def test_a_node_may_write_only_its_own(cluster, settings):
    tls = ssl.create_default_context(cafile=cluster.ca)
    tls.load_cert_chain(cluster.node_certificate())
    body = {"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology"}

    def create(name):
        named = body | {"metadata": {"name": name}, "zones": []}
        url = f"{cluster.url}{TOPOLOGIES}?dryRun=All"
        return httpx2.post(url, json=named, verify=tls, trust_env=False)

    wait_until(lambda: "only its own" in create("another").text)
    assert create(cluster.node_name).is_success
