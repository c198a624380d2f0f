import asyncio
import gc
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import pytest

from nri_plugin.allocation.workload import Device, DeviceHints, PodSpec, Qos
from nri_plugin.devices.locator import MOST_NEAR_NAMES
from nri_plugin.placement.policy import Policy, Scope
from nri_plugin.placement.request import Refusal
from nri_plugin.simulation.kubelet import StandInKubelet
from tests.devices.device_tree import places, until
from tests.devices.support import APP, LONG, POD, call, device_manager

GPU = {"app": {"gpu": [1]}}
SHORT = 0.2


@pytest.mark.parametrize(
    ("containers", "expected"),
    [
        pytest.param({"app": {"gpu": [0]}}, {"gpu": "0"}, id="node 0 is a node"),
        pytest.param(
            {"app": {"gpu": [0, 2], "nic": [2]}}, {"gpu": "0,2", "nic": "2"}, id="one hint a kind"
        ),
        pytest.param({"app": {"gpu": [None]}}, {}, id="no topology gives no hint"),
        pytest.param({"app": {"gpu": [-1, 1 << 62]}}, {}, id="nor do impossible nodes"),
        pytest.param({"app": {}, "other": {"gpu": [1]}}, {}, id="nor another container's device"),
        pytest.param({"other": {"gpu": [1]}}, {}, id="an init container is not listed"),
    ],
)
def test_kubelets_devices(kubelet, find, containers, expected):
    kubelet.admit("other-ns", "pod", {"app": {"gpu": [7]}})
    kubelet.admit("ns", "pod", containers)
    assert find() == (expected, "")


def test_kubelets_devices_are_counted_by_node(kubelet, locator, run):
    kubelet.admit("ns", "pod", {"app": {"gpu": [0, 1, 1]}})
    (hint,) = run(locator.find(POD, APP, (), LONG)).localities
    assert (hint.counts, hint.inferred) == ((1, 2), False)


def test_one_device_on_two_nodes_does_not_demand_both(kubelet, locator, run):
    kubelet.admit("ns", "pod", GPU)
    kubelet.pods[0].containers[0].devices[0].topology.nodes.add(ID=0)
    (hint,) = run(locator.find(POD, APP, (), LONG)).localities
    assert (str(hint.nodes), hint.inferred) == ("0-1", True)


def test_pod_scope_sees_every_containers_devices(kubelet, locator, find):
    locator.config = replace(locator.config, policy=Policy(scope=Scope.POD))
    kubelet.admit("ns", "pod", {"one": {"gpu": [0]}, "two": {"gpu": [1]}})
    assert find() == ({"gpu": "0-1"}, "")


def test_a_prefetched_answer_outlives_kubelet_but_not_the_pod(tree, kubelet, locator, run):
    tree.interface("eth0", tree.pci("0000:01:00.0", 0))
    kubelet.admit("ns", "pod", GPU)
    run(call(locator.prefetch, POD, ["eth0"]))
    run(until(lambda: locator.known(POD, APP, ["eth0"])))
    kubelet.stop()
    assert places(locator.known(POD, APP, ["eth0"]).localities) == {"eth0": "0", "gpu": "1"}
    locator.forget(POD)
    assert locator.known(POD, APP, ["eth0"]) is None


def test_a_reused_name_gets_its_own_devices(kubelet, find):
    kubelet.admit("ns", "pod", GPU)
    assert find() == ({"gpu": "1"}, "")
    successor = replace(POD, uid="uid-2")
    kubelet.admit("ns", "pod", {"app": {"gpu": [0]}})
    assert find(successor) == ({}, "kubelet still lists an earlier pod of the same name")
    del kubelet.pods[0]
    assert find(successor) == ({"gpu": "0"}, "")


def test_a_pod_that_is_not_listed_is_asked_about_again(kubelet, find):
    assert find() == ({}, "")
    kubelet.admit("ns", "pod", GPU)
    assert find() == ({"gpu": "1"}, "")


def test_a_hung_kubelet_costs_only_its_own_hints(tree, kubelet, find):
    tree.interface("eth0", tree.pci("0000:01:00.0", 0))
    kubelet.admit("ns", "pod", GPU)
    kubelet.responsive.clear()
    found, unknown = find(near=["eth0"], timeout=0.7)
    assert found == {"eth0": "0"}
    assert unknown == "kubelet's PodResources API did not answer within 0.7 s"
    kubelet.responsive.set()
    assert find() == ({"gpu": "1"}, "")


def test_one_stuck_call_does_not_hide_a_recovery(kubelet, locator, run, find):
    kubelet.admit("ns", "pod", GPU)
    stuck = kubelet.responsive
    stuck.clear()
    run(call(locator.prefetch, POD, ()))
    run(until(lambda: kubelet.calls["List"]))
    kubelet.responsive = threading.Event()
    kubelet.responsive.set()
    found = find()
    stuck.set()
    assert found == ({"gpu": "1"}, "")


def test_a_restarting_kubelet_is_unknown_until_it_is_back(kubelet, find):
    kubelet.admit("ns", "pod", GPU)
    assert find(replace(POD, uid="earlier")) == ({"gpu": "1"}, "")
    kubelet.stop()
    assert "UNAVAILABLE" in find()[1]
    kubelet.start()
    assert find() == ({"gpu": "1"}, "")


def test_a_dead_socket_is_unknown(tree, find):
    socket = StandInKubelet(tree.config.kubelet_root).socket
    socket.parent.mkdir(parents=True)
    socket.touch()
    assert "UNAVAILABLE" in find()[1]


def test_a_burst_of_pods_shares_calls(kubelet, locator, run):
    pods = [PodSpec(f"uid-{n}", "ns", f"pod-{n}") for n in range(100)]
    for n, pod in enumerate(pods):
        kubelet.admit("ns", pod.name, {"app": {"gpu": [n % 4]}})

    async def burst():
        return await asyncio.gather(*(locator.find(pod, APP, (), LONG) for pod in pods))

    assert [places(each.localities) for each in run(burst())] == [
        {"gpu": str(n % 4)} for n in range(100)
    ]
    assert kubelet.calls["List"] < 10


def test_the_rate_limit_is_waited_out(tree, find):
    with StandInKubelet(tree.config.kubelet_root, rate=4, burst=1) as kubelet:
        kubelet.admit("ns", "pod", GPU)
        for uid in "abc":
            assert find(replace(POD, uid=uid)) == ({"gpu": "1"}, "")
        assert kubelet.calls["List"] > 3


@pytest.mark.parametrize(
    ("offered", "waits"),
    [
        pytest.param({}, False, id="no devices"),
        pytest.param({"fuse": [None]}, False, id="none with topology"),
        pytest.param({"gpu": [0]}, True, id="a device with topology"),
    ],
)
def test_the_inventory_decides_whether_a_hung_kubelet_matters(
    kubelet, locator, run, find, offered, waits
):
    kubelet.offer(offered)
    run(call(locator.start))
    run(until(lambda: locator._assignments.unlikely or locator._assignments._devices_seen))
    kubelet.responsive.clear()
    assert bool(find(timeout=SHORT)[1]) is waits


def test_a_plugin_that_registers_late_is_noticed(kubelet, locator, run, find):
    run(call(locator.start))
    run(until(lambda: locator._assignments.unlikely))
    kubelet.admit("ns", "pod", GPU)
    run(call(locator.prefetch, POD, ()))
    run(until(lambda: locator.known(POD, APP, ())))
    assert find() == ({"gpu": "1"}, "")
    assert not locator._assignments.unlikely


@pytest.mark.parametrize(
    ("checkpoint", "expected", "calls"),
    [
        pytest.param(None, {}, 0, id="no plugin has ever registered"),
        pytest.param("uid-2", {}, 0, id="only another pod has devices"),
        pytest.param("uid-1", {"gpu": "1"}, 1, id="this pod has devices"),
    ],
)
def test_the_checkpoint_says_whom_to_ask_about(tree, kubelet, find, checkpoint, expected, calls):
    kubelet.admit("ns", "pod", GPU)
    device_manager(tree, checkpoint)
    assert find() == (expected, "")
    assert kubelet.calls["List"] == calls


def test_a_checkpointed_pod_needs_kubelets_answer(tree, find):
    device_manager(tree, POD.uid)
    assert "does not exist" in find()[1]
    with StandInKubelet(tree.config.kubelet_root):
        assert "does not list it yet" in find()[1]


def test_other_classes_of_pod_never_wait(kubelet, locator):
    assert locator.known(POD, APP, ()) is None
    assert locator.known(replace(POD, qos=Qos.BURSTABLE), APP, ()) == DeviceHints()


def test_device_nodes_need_no_kubelet(tree, locator, find):
    tree.device_node("char/226:0", tree.pci("0000:01:00.0", 1) / "drm/card0")
    card = Device("c", 226, 0, "/dev/card0")
    assert find(container=replace(APP, devices=(card,))) == ({"/dev/card0": "1"}, "")
    privileged = (card, Device("c", 1, 3, "/dev/null"), Device("c", 1, 11, "/dev/kmsg"))
    assert locator.known(POD, replace(APP, devices=privileged), ()) == DeviceHints()


def test_a_missing_interface_is_refused_until_it_exists(tree, find):
    with pytest.raises(Refusal, match="no such network interface"):
        find(near=["eth0"])
    tree.interface("eth0", tree.pci("0000:01:00.0", 1))
    assert find(near=["eth0"]) == ({"eth0": "1"}, "")


def kept_after(work):
    """The bytes that are still allocated once `work` has run."""
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("near", ["eth0", "bad{}", "eth0" + " " * 50_000 + "{}"], ids=len)
def test_nothing_of_a_large_request_is_kept(tree, find, near):
    tree.interface("eth0", tree.pci("0000:01:00.0", 1))

    def ask():
        for number in range(20):
            devices = tuple(Device("b", 7, n, f"/{number}/{n}" * 200) for n in range(200))
            with suppress(Refusal):
                find(container=replace(APP, devices=devices), near=[near.format(number)])
        find(near=["eth0"])

    assert kept_after(ask) < 1_000_000


def test_a_pod_keeps_only_its_latest_lists_of_device_nodes(locator, find):
    containers = [replace(APP, devices=(Device("b", 7, n, "/dev/x"),)) for n in range(100)]
    for container in containers:
        find(container=container)
    assert locator.known(POD, containers[0], ()) is None
    assert locator.known(POD, containers[-1], ()) == DeviceHints()


def test_a_pod_may_name_only_so_many_devices(tree, find):
    for number in range(MOST_NEAR_NAMES + 1):
        tree.interface(f"eth{number}")
    for number in range(MOST_NEAR_NAMES):
        with pytest.raises(Refusal, match="no such network interface"):
            find(near=[f"bad{number}"])
        find(near=[f"eth{number}"])
    with pytest.raises(Refusal, match=f"more than {MOST_NEAR_NAMES} different devices"):
        find(near=[f"eth{MOST_NEAR_NAMES}"])
    assert find(near=["eth0"]) == ({}, "")


def test_grpc_is_loaded_only_once_there_is_a_socket(tree):
    program = """
import asyncio, pathlib, sys
from nri_plugin.allocation.workload import *
from nri_plugin.devices.locator import Locator
from nri_plugin.kube.podresources_server import PodResourcesServer
from tests.devices.device_tree import DeviceTree, until

async def main():
    config = DeviceTree(pathlib.Path(sys.argv[1])).config
    locator, server = Locator(config), PodResourcesServer(config, None)
    locator.start(), server.start()
    await asyncio.sleep(0)
    found = await locator.find(PodSpec("u", "n", "p"), ContainerSpec("i", "c", Size()), (), 9)
    await asyncio.get_running_loop().run_in_executor(None, int)
    print(found == DeviceHints(), "grpc" in sys.modules)
    (config.kubelet_root / "pod-resources").mkdir(parents=True)
    (config.kubelet_root / "pod-resources/kubelet.sock").touch()
    await until(server.socket.exists)
    locator.close(), server.close()

asyncio.run(main())
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tree.root], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "True False\n", "")
