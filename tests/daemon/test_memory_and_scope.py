"""The memory books match the machine, and a pod is not judged one container at a time."""

import json
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.resources import Resources
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.machine import Machine
from tests.allocation.world import M32, MI, cpus
from tests.daemon.support import status, wait_until
from tests.devices.device_tree import DeviceTree

GI = 1024 * MI
PAGES = {"hugepages-2Mi": 2 * GI}
STRICT = {"topologyManagerPolicy": "single-numa-node"}
STATIC = {"memoryManagerPolicy": "Static"}
POD_SCOPE = STRICT | {"topologyManagerScope": "pod"}
BIG = Machine(
    "",
    M32.cpus.values(),
    [replace(n, memory_bytes=64 * GI, hugepages={2 * MI: 1024}) for n in M32.numa.values()],
)


def where(pod, name="app"):
    return str(BIG.nodes_of(pod.cpus(name))), str(pod.mems(name))


def test_a_container_that_spanned_nodes_and_shrank_blocks_nobody(make_node):
    node = make_node(BIG, STATIC | STRICT)
    annotations = {"nri-cpuset/topology-policy": "best-effort"}
    node.run(make_pod("wide", 1, memory=65 * GI, annotations=annotations)).resize(memory=64 * MI)
    assert [len(node.run(make_pod(name, 10, memory=GI)).mems()) for name in "ab"] == [1, 1]


def test_a_small_pod_does_not_keep_out_one_that_needs_both_nodes(make_node):
    node = make_node(BIG, STATIC)
    small = node.run(make_pod("small", 1, memory=256 * MI))
    before = small.mems()
    assert node.run(make_pod("large", 2, memory=72 * GI)).mems() == cpus("0-1")
    assert small.mems() == before


@pytest.mark.parametrize("used_up", [0, 1])
def test_huge_pages_that_others_have_used_are_not_promised(make_node, used_up):
    node = make_node(BIG, STATIC | STRICT)
    node.host.set_free_hugepages(used_up, 2 * MI, 0)
    pod = node.run(make_pod("db", 4, scalars=PAGES))
    assert where(pod) == (str(1 - used_up),) * 2
    node.host.set_free_hugepages(1 - used_up, 2 * MI, 0)  # It has touched its own.
    assert pod.resize(cpus=6)
    assert pod.restart()
    assert not status(node)["containers"][0]["problem"]


def test_a_container_that_is_pinned_late_gets_its_memory_where_its_cpus_are(make_node):
    node = make_node(BIG, STATIC | STRICT)
    node.run(make_pod("first", 15))
    second = node.run(make_pod("second", 16))
    node.daemon.stop()
    late = node.run(make_pod("late", 4))
    node.daemon.start()
    second.delete()
    assert where(late) == ("1", "1")


@pytest.mark.parametrize(("before", "after"), [({}, STATIC), (STATIC, {})], ids=["on", "off"])
def test_reported_memory_nodes_are_the_cgroups_when_the_policy_changes(make_node, before, after):
    node = make_node(BIG, before)
    pods = [node.run(make_pod("db", 2)), node.run(make_pod("fraction", 0.5))]

    def check():
        bound = [node.cgroups.read(p.containers["app"].cgroup, "cpuset.mems") for p in pods]
        assert [each["mems"] for each in status(node)["containers"]] == bound

    node.configure({"reservedSystemCPUs": "0", **after})
    node.daemon.signal(signal.SIGHUP)
    wait_until(lambda: "reloaded the config" in node.daemon.log)
    check()
    node.daemon.restart()
    check()
    assert pods[0].resize(cpus=4)
    assert pods[1].resize(cpus=0.7)
    check()


@pytest.mark.parametrize(("size", "keeps"), [(1, 1), (0.5, 0)])
def test_memory_that_outgrew_its_node_in_an_outage_keeps_no_cpus_from_others(
    make_node, size, keeps
):
    node = make_node(BIG, STATIC | STRICT)
    pod = node.run(make_pod("db", 12))
    node.daemon.stop()
    assert pod.resize(cpus=size, memory=65 * GI)
    node.daemon.start()
    assert len(BIG.online - node.shared_cpus()) == keeps


def test_a_gpus_memory_is_not_for_ordinary_pods(make_node):
    node = make_node("grace-2s-34numa-144", STATIC)
    assert "NotEnoughMemory" in node.run(make_pod("huge", 2, memory=1000 * GI)).refusals["app"]
    assert node.run(make_pod("large", 2, memory=900 * GI)).mems() == cpus("0-1")


@pytest.mark.parametrize("first", [0.2, 2], ids=["a shared sidecar", "an exclusive one"])
@pytest.mark.parametrize("scope", ["container", "pod"])
def test_a_sidecar_does_not_tie_the_pods_huge_pages_to_its_node(make_node, first, scope):
    node = make_node(BIG, STATIC | STRICT | {"topologyManagerScope": scope})
    tree = DeviceTree(node.host.root)
    tree.interface("vf", tree.pci("0000:81:00.0", 1))
    annotations = {"nri-cpuset/near.app": "vf"}
    manifest = make_pod("db", 4, sidecars={"side": first}, scalars=PAGES, annotations=annotations)
    assert where(node.run(manifest)) == ("1", "1")


def test_under_pod_scope_a_resize_asks_for_its_own_size(make_node):
    node = make_node(config=POD_SCOPE)
    pod = node.run(make_pod("db", 12))
    pod.resize(cpus=0.5)
    node.run(make_pod("other", 8))
    assert pod.resize(cpus=2), pod.refusals


@pytest.mark.parametrize("config", [{}, STATIC], ids=["", "static memory"])
def test_under_pod_scope_the_room_for_later_containers_is_kept(make_node, config):
    node = make_node(BIG, POD_SCOPE | config)
    node.run(make_pod("filler", 16))
    pod = node.add(make_pod("db", {"one": 2, "two": 10}, init={"init": 1}, memory=20 * GI))
    pod.start_container("init")
    for name in ("one", "two"):
        node.daemon.restart()
        rival = node.run(make_pod("rival", 1, memory=30 * GI) if config else make_pod("rival", 6))
        assert rival.refusals
        rival.delete()
        pod.stop_container("init")
        assert pod.start_container(name), pod.refusals
    assert status(node)["held"] == []


def test_under_pod_scope_an_init_containers_size_is_not_kept_from_others(make_node):
    node = make_node(config=POD_SCOPE)
    node.run(make_pod("db", 2, init={"init": 12}))
    assert len(node.run(make_pod("other", 13)).cpus()) == 13


@pytest.mark.parametrize("returns", [True, False])
def test_memory_is_held_across_a_reboot_but_refuses_nobody(make_node, returns):
    node = make_node(BIG, STATIC | STRICT)
    sizes = {"a": (8, 40), "b": (0.5, 40), "c": (10, 10)}
    pods = [node.run(make_pod(name, n, memory=gi * GI)) for name, (n, gi) in sizes.items()]
    before = [pod.mems() for pod in pods]
    node.daemon.stop()
    node.reboot()
    if not returns:
        assert not node.run(make_pod("new", 2, memory=60 * GI)).refusals
        return
    for pod in reversed(pods):
        pod.start()
    assert [pod.mems() for pod in pods] == before


@pytest.mark.parametrize("first", ["sidecars", "init"])
def test_a_restart_of_all_containers_widens_no_binding(make_node, first):
    node = make_node(BIG, STATIC | STRICT)
    tree = DeviceTree(node.host.root)
    tree.interface("vf", tree.pci("0000:81:00.0", 1))
    annotations = {"nri-cpuset/near.app": "vf"}
    pod = node.run(make_pod("db", 4, scalars=PAGES, annotations=annotations, **{first: {"x": 0.2}}))
    before = [each["mems"] for each in status(node)["containers"]]
    pod.restart_all()
    assert [each["mems"] for each in status(node)["containers"]] == before


def test_under_pod_scope_a_resize_leaves_the_room_and_may_use_it(make_node):
    node = make_node(config=POD_SCOPE)
    pod = node.run(make_pod("db", 2, pod_cpus=12))
    pod.resize(memory=32 * MI)
    assert node.run(make_pod("rival", 6)).refusals
    assert pod.resize(cpus=12)


def test_under_pod_scope_a_container_that_opts_out_need_not_fit(make_node):
    node = make_node(config=POD_SCOPE)
    annotations = {"nri-cpuset/exclusive.big": "false"}
    assert not node.run(make_pod("db", {"app": 2, "big": 16}, annotations=annotations)).refusals


@pytest.mark.parametrize(
    "shape",
    [
        {"sizes": {"app": None, "b": None}},
        {"sizes": {"app": 2}, "sidecars": {"side": None}},
    ],
    ids=["none has resources", "a sidecar without comes first"],
)
def test_a_pods_memory_is_booked_once_however_many_inherit_it(make_node, shape):
    node = make_node(BIG, STATIC)
    sizes, sidecars = shape["sizes"], shape.get("sidecars", {})
    pod = node.run(make_pod("a", sizes, sidecars=sidecars, pod_cpus=4, memory=30 * GI))
    pod.debug()
    assert not pod.refusals
    assert not node.run(make_pod("b", 2, memory=55 * GI)).refusals


def sharing_memory(total, containers, pod_cpus=8, pages=None):
    """A pod with pod-level memory. Each container has its CPUs, and a limit in GiB or None."""
    own = (
        ContainerManifest(
            name,
            Resources(round(count * 1000), MI if limit else 0),
            Resources(round(count * 1000), (limit or 0) * GI),
        )
        for name, (count, limit) in containers.items()
    )
    whole = Resources(pod_cpus * 1000, total * GI, pages or {})
    return PodManifest("a", tuple(own), requests=whole, limits=whole)


SHARING = [
    pytest.param({"side": (0.5, None), "app": (2, 25)}, id="a shared one inherits it first"),
    pytest.param({"app": (2, 25), "side": (0.5, None)}, id="or second"),
    pytest.param({"app": (2, None), "side": (0.5, 10)}, id="an exclusive one inherits it first"),
    pytest.param({"side": (0.5, 10), "app": (2, None)}, id="or second too"),
    pytest.param({"side": (0.5, None), "app": (2, None)}, id="both inherit it"),
    pytest.param(dict.fromkeys(("app", "b", "c", "d", "e"), (1, 29)), id="limits add up to more"),
]


def booked(node):
    """In GiB, by container. A booking has at least one byte."""
    with closing(sqlite3.connect(node.run_dir / "state.db")) as store:
        records = [json.loads(each) for (each,) in store.execute("SELECT record FROM pods")]
    return {
        name: round(sum(memory for memory, _ in claim["grant"].get("booking", {}).values()) / GI)
        for record in records
        for name, claim in record["claims"].items()
    }


@pytest.mark.parametrize("containers", SHARING)
def test_a_pod_is_never_charged_more_than_its_total(make_node, containers):
    node = make_node(BIG, STATIC | STRICT)
    pod = node.run(sharing_memory(30, containers))
    assert not pod.refusals
    before = booked(node)
    assert sum(before.values()) <= 30
    assert before["app"] >= 20
    pod.restart()
    node.daemon.restart()
    assert booked(node) == before
    assert pod.resize_pod(memory=40 * GI)
    assert sum(booked(node).values()) <= 40
    assert pod.resize_pod(memory=29 * GI)
    wait_until(lambda: sum(booked(node).values()) <= 29)


def test_a_container_that_is_refused_takes_no_booking_from_its_neighbour(make_node):
    node = make_node(BIG, STATIC | STRICT)
    pod = node.run(sharing_memory(30, {"app": (2, None), "big": (20, 10)}, pod_cpus=22))
    assert (list(pod.refusals), booked(node)) == (["big"], {"app": 30})


@pytest.mark.parametrize("cri_o", [False, True], ids=["hidden", "shown"])
@pytest.mark.parametrize(
    "manifest",
    [
        pytest.param(make_pod("a", 2, sidecars={"side": 0.5}, scalars=PAGES), id="the app's"),
        pytest.param(
            make_pod("a", {"app": 2, "b": 2}, sidecars={"s": 1}, scalars={"hugepages-2Mi": GI}),
            id="half each",
        ),
        pytest.param(
            sharing_memory(2, {"side": (0.5, 1), "app": (2, 1), "b": (1, 1)}, pages=PAGES),
            id="pod-level",
        ),
    ],
)
def test_a_pods_huge_pages_are_booked_once(make_node, manifest, cri_o):
    node = make_node(BIG, STATIC | STRICT, cri_o=cri_o)
    pod = node.run(manifest)
    assert pod.resize(cpus=3), pod.refusals
    node.daemon.restart()
    assert pod.resize(cpus=2, memory=2 * GI), pod.refusals
    assert not node.run(make_pod("second", 2, scalars=PAGES)).refusals
    assert node.run(make_pod("third", 2, scalars={"hugepages-2Mi": 2 * MI})).refusals
