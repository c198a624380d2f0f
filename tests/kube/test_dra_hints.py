"""The real daemon reads real ResourceSlices with a node's credentials."""

import uuid

import pytest

from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from tests.allocation.world import M32
from tests.daemon.support import wait_until
from tests.devices.device_tree import DeviceTree
from tests.devices.support import device_manager
from tests.kube.slices import NUMA, PCI, device, resource_slice

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
STRICT = {"nri-cpuset/topology-policy": "single-numa-node"}
DEVICES = {"by-address": {PCI: "0000:3b:00.0"}, "on-0": {NUMA: 0}, "on-1": {NUMA: 1}, "vague": {}}


@pytest.fixture
def node(make_node, cluster):
    node = make_node(M32, cluster.settings(), start=False)
    tree = DeviceTree(node.host.root)
    tree.pci("0000:3b:00.0", 1)
    device_manager(tree)
    return node


@pytest.fixture
def kubelet(node):
    with StandInKubelet(node.host.root / "var/lib/kubelet") as kubelet:
        node.daemon.start()
        yield kubelet


@pytest.fixture
def node_for(node, kubelet):
    def node_for(*devices):
        """Run a strict pod with these devices, and return the NUMA nodes of its CPUs."""
        uid = str(uuid.uuid4())
        kubelet.admit("default", "claimant", {"app": {}})
        kubelet.prepare(uid, {"app": list(map(device, devices))})
        pod = Pod(node.runtime, make_pod("claimant", 2, annotations=STRICT), uid=uid)
        pod.start()
        assert not pod.refusals
        assert len(pod.cpus()) == 2
        nodes = str(M32.nodes_of(pod.cpus()))
        pod.delete()
        kubelet.remove("default", "claimant")
        return nodes

    return node_for


def publish(cluster, devices, name="gpus", **details):
    made = resource_slice(devices, f"{cluster.node_name}-{name}", node=cluster.node_name, **details)
    cluster.call("POST", SLICES, made)
    return f"{SLICES}/{made['metadata']['name']}"


def test_cpus_come_to_a_dra_devices_node(cluster, node_for):
    assert node_for("by-address") == "0"
    publish(cluster, DEVICES)
    wait_until(lambda: node_for("by-address") == "1")
    assert [node_for(name) for name in ("on-0", "on-1", "vague", "absent")] == list("0100")
    assert node_for("on-0", "on-1", "by-address") == "1"

    newer = publish(cluster, {"on-0": {NUMA: 1}}, "newer", generation=2)
    wait_until(lambda: node_for("on-0") == "1")
    assert node_for("on-1") == "0"
    cluster.call("DELETE", newer)
    wait_until(lambda: node_for("on-1") == "1")


def test_no_pod_is_refused_while_the_api_server_or_kubelet_is_away(
    cluster, node, kubelet, node_for
):
    publish(cluster, DEVICES)
    wait_until(lambda: node_for("on-1") == "1")
    cluster.stop_server()
    wait_until(lambda: node_for("on-1") == "1")

    kubelet.responsive.clear()
    assert node_for("on-1") == "0"
    kubelet.responsive.set()
    assert not node.port.drops

    node.daemon.stop()
    node.daemon.start()
    assert node_for("on-1") == "0"
    cluster.start()
    wait_until(lambda: node_for("on-1") == "1")
