from dataclasses import replace

import pytest

from nri_plugin.allocation.workload import NO_HINTS, Qos
from nri_plugin.config.kubelet_files import DEVICE_MANAGER
from nri_plugin.devices.assignments import CHECKPOINT
from nri_plugin.kube.podresources import DRA_CHECKPOINT
from nri_plugin.placement.policy import Policy, Scope
from tests.devices.device_tree import places, until
from tests.devices.support import APP, LONG, POD, call, device_manager
from tests.kube.slices import DRIVER, NUMA, PCI, device, publish


@pytest.fixture(autouse=True)
def no_plugin_gave_the_pod_a_device(tree):
    device_manager(tree, checkpoint="another-uid")


@pytest.fixture
def claim(kubelet):
    def claim(**devices):
        kubelet.admit("ns", "pod", {name: {} for name in devices})
        kubelet.prepare(POD.uid, devices)

    return claim


@pytest.fixture
def patient(monkeypatch):
    """Loading gRPC on a busy machine can outlast the wait for kubelet."""
    monkeypatch.setattr("nri_plugin.devices.dra._WAIT_SECONDS", LONG)


@pytest.mark.parametrize(
    ("attributes", "node"),
    [
        pytest.param({PCI: "0000:3B:00.0"}, "1", id="an address is looked up"),
        pytest.param({PCI: "0000:3b:00.0", NUMA: 0}, "1", id="sysfs outranks the driver"),
        pytest.param({PCI: "0000:01:00.0", NUMA: 0}, None, id="even where it has no node"),
        pytest.param({PCI: "0000:99:00.0", NUMA: 0}, "0", id="but not where it has no device"),
        pytest.param({PCI: "../devices/0000:3b:00.0"}, None, id="a path is no address"),
        pytest.param({}, None, id="no place is no failure"),
    ],
)
def test_a_devices_node(tree, locator, claim, find, patient, attributes, node):
    tree.pci("0000:3b:00.0", 1)
    tree.pci("0000:01:00.0", -1)
    publish(locator.slices, {"a": attributes, "unclaimed": {NUMA: 3}})
    claim(app=[device("a")])
    assert find() == ({DRIVER: node} if node else {}, "")


def test_each_driver_gives_one_inferred_hint(locator, claim, run, patient):
    publish(locator.slices, {"a": {NUMA: 0}, "b": {NUMA: 1}, "c": {NUMA: 1}})
    publish(locator.slices, {"a": {NUMA: 2}}, "nics", driver="dra.net")
    claim(app=[*map(device, "abcc"), device("a", driver="dra.net")])
    hints = run(locator.find(POD, APP, (), LONG)).localities
    assert [(each.name, str(each.nodes), each.counts, each.inferred) for each in hints] == [
        ("dra.net", "2", (1,), True),
        (DRIVER, "0-1", (1, 2), True),
    ]


@pytest.mark.parametrize(("scope", "nodes"), [(Scope.CONTAINER, "0"), (Scope.POD, "0-1")])
def test_only_pod_scope_sees_other_containers_devices(locator, claim, find, patient, scope, nodes):
    locator.config = replace(locator.config, policy=Policy(scope=scope))
    publish(locator.slices, {"a": {NUMA: 0}, "b": {NUMA: 1}})
    claim(app=[device("a")], other=[device("b")])
    assert find() == ({DRIVER: nodes}, "")


def test_a_plugins_devices_count_beside_dras(tree, kubelet, locator, find, patient):
    device_manager(tree, checkpoint=POD.uid)
    publish(locator.slices, {"a": {NUMA: 0}})
    kubelet.admit("ns", "pod", {"app": {"nic": [1]}})
    kubelet.prepare(POD.uid, {"app": [device("a")]})
    assert find() == ({"nic": "1", DRIVER: "0"}, "")


def test_an_answer_outlives_kubelet_and_the_slices_but_not_the_pod(kubelet, locator, claim, run):
    publish(locator.slices, {"a": {NUMA: 1}})
    claim(app=[device("a")])
    run(call(locator.prefetch, POD, ()))
    run(until(lambda: locator.known(POD, APP, ())))
    kubelet.stop()
    locator.slices.replace({})
    assert places(locator.known(POD, APP, ()).localities) == {DRIVER: "1"}
    locator.forget(POD)
    assert locator.known(POD, APP, ()) is None


def test_kubelet_is_asked_again_only_once_a_device_is_published(
    kubelet, locator, claim, find, patient
):
    publish(locator.slices, {"a": {NUMA: 0}})
    claim(app=[device("a"), device("late")])
    assert find() == find() == ({DRIVER: "0"}, "")
    assert kubelet.calls["List"] == 1
    publish(locator.slices, {"late": {NUMA: 1}}, "second")
    assert find() == ({DRIVER: "0-1"}, "")


def test_nothing_is_looked_up_while_no_slice_places_a_device(tree, locator, claim):
    (tree.root / DEVICE_MANAGER / CHECKPOINT).unlink()
    claim(app=[device("a")])
    publish(locator.slices, {"a": {"model": "A100"}})
    assert locator.known(POD, APP, ()) is NO_HINTS
    publish(locator.slices, {"a": {NUMA: 1}})
    assert locator.known(POD, APP, ()) is None
    assert locator.known(replace(POD, qos=Qos.BURSTABLE), APP, ()) is NO_HINTS


def test_kubelet_is_not_asked_about_a_pod_without_a_claim(kubelet, locator, claim, find, patient):
    publish(locator.slices, {"a": {NUMA: 1}})
    claim(app=[device("a")])
    assert find(replace(POD, uid="uid-2")) == ({}, "")
    assert not kubelet.calls


def test_without_its_checkpoint_kubelet_is_asked(tree, locator, claim, find, patient):
    publish(locator.slices, {"a": {NUMA: 1}})
    claim(app=[device("a")])
    (tree.config.kubelet_root / DRA_CHECKPOINT).unlink()
    assert find() == ({DRIVER: "1"}, "")


def test_a_hung_kubelet_leaves_nothing_unknown(kubelet, locator, claim, find, run, caplog):
    publish(locator.slices, {"a": {NUMA: 1}})
    claim(app=[device("a")])
    kubelet.responsive.clear()
    assert find() == ({}, "")
    assert "ns/pod gets no hints from DRA: kubelet's PodResources API or sysfs" in caplog.text
    kubelet.responsive.set()
    run(until(lambda: locator.known(POD, APP, ())))
    assert find() == ({DRIVER: "1"}, "")


def test_a_failure_is_not_kept(kubelet, locator, claim, find, patient):
    publish(locator.slices, {"a": {NUMA: 1}})
    claim(app=[device("a")])
    claim(app=[device("b")])
    assert find() == ({}, "")
    del kubelet.pods[1]
    assert find() == ({DRIVER: "1"}, "")


def test_a_container_owns_only_its_own_claims_that_have_a_pci_address(locator, claim, run):
    attributes = {"a": {PCI: "0000:3B:00.0"}, "b": {NUMA: 1}, "c": {PCI: "0000:01:00.0"}}
    publish(locator.slices, attributes)
    claim(app=[*map(device, ("a", "b", "unpublished"))], other=[device("c")])
    assert run(locator.owned.find(POD, APP, (), LONG)) == ({"0000:3b:00.0"}, "")
