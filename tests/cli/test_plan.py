import json

import pytest

from nri_plugin.allocation.shape import Role
from nri_plugin.control.client import ask
from nri_plugin.manifests.reader import read_pods
from nri_plugin.manifests.spec import MAX_AMOUNT, MAX_CONTAINERS, MAX_CPUS
from nri_plugin.simulation.equipment import equip
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until
from tests.devices.device_tree import DeviceTree
from tests.monitoring.support import failure, history, output, report


def container(name, cpu, more=None, **fields):
    limits = {"cpu": cpu, "memory": "1Gi", **(more or {})}
    return {"name": name, "resources": {"limits": limits}, **fields}


def pod(name, *containers, init=(), wishes=None):
    annotations = {f"nri-cpuset/{key}": value for key, value in (wishes or {}).items()}
    return {
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"containers": containers, "initContainers": init},
    }


PODS = [
    pod("plain", container("app", 3), container("half", "500m")),
    pod(
        "staged",
        container("app", 6),
        container("second", 2),
        init=[container("setup", 8), container("proxy", 2, restartPolicy="Always")],
    ),
    pod("near", container("app", 4), wishes={"near": "eth1"}),
    pod("near-too", container("app", 2), wishes={"near": "eth1"}),
    pod("lost", container("app", 4), wishes={"near": "eth9"}),
    pod("lost-too", container("app", 2), wishes={"near": "eth9"}),
    pod("pages", container("app", 2, {"hugepages-1Gi": "2Gi"})),
    pod("stuck", container("app", 2), init=[container("setup", 500)]),
    pod("partly", container("big", 500), container("small", 2)),
    pod("opted-out", container("app", 2), wishes={"exclusive": "false"}),
    *(pod(f"filler-{n}", container("app", cpus)) for n, cpus in enumerate((40, 40, 12, 6, 2, 1))),
]


@pytest.mark.parametrize(
    "config",
    [
        pytest.param({}, id="defaults"),
        pytest.param(
            {"placement": "kubelet", "cpuManagerPolicyOptions": {"full-pcpus-only": True}},
            id="kubelet's packing in whole cores",
        ),
        pytest.param(
            {
                "topologyManagerPolicy": "single-numa-node",
                "topologyManagerScope": "pod",
                "memoryManagerPolicy": "Static",
                "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1Gi"}}],
            },
            id="pod scope and static memory",
        ),
    ],
)
def test_a_plan_changes_nothing_and_is_what_the_pods_then_get(make_node, config):
    machine, _ = equip(load_machine("xeon-2s-128"), ["hugepages-1Gi=4Gi@1"])
    node = make_node(machine, config)
    tree = DeviceTree(node.host.root)
    tree.interface("eth1", tree.pci("0000:81:00.0", 1))
    node.run(make_pod("running", 6))
    node.run(make_pod("crashed", 4)).stop_container()
    path = node.directory / "pods.json"
    path.write_text(json.dumps({"kind": "List", "items": PODS}))

    def state():
        status = ask(node.run_dir, "status")
        return history(node), [status[key] for key in ("cpus", "containers", "held", "refused")]

    before = state()
    planned = report(node, "plan", str(path))
    assert state() == before
    rows = {each["subject"]: each for each in planned["containers"]}
    assert {each["state"] for each in rows.values()} == {
        "exclusive",
        "shared",
        "refused",
        "waiting",
    }
    assert rows["default/near/app"]["numa_nodes"] == "1"

    for manifest in read_pods([path]):
        real = node.run(manifest)
        for each in manifest.containers:
            row = rows.pop(f"{manifest.key}/{each.name}")
            if row["state"] == "refused":
                assert row["why"][0] in real.refusals[each.name]
            elif row["state"] == "waiting":
                assert each.name not in {**real.containers, **real.refusals}
            elif row["state"] == "shared":
                assert real.quota(each.name)
            else:
                spec = real.containers[each.name].spec.cpu
                assert (spec.cpus, spec.mems) == (row["cpus"], row["mems"]), row["subject"]
                assert real.is_running(each.name) == (each.role is not Role.INIT)
    assert not rows
    wait_until(lambda: str(node.shared_cpus()) == planned["shared"])


def test_it_says_what_it_cannot_know(node):
    node.run(make_pod("db", 2))
    pods = [pod("db", container("app", 4, {"example.com/gpu": 1})), pod("big", container("a", 99))]
    text = output(node, "plan", "-", stdin=json.dumps(pods))
    assert "default/db is on this node already" in text
    assert "asks for example.com/gpu, which kubelet picks" in text
    assert "default/big/a: NotEnoughCPUs: not enough cpus" in text


def test_it_says_why_whole_cpus_would_run_shared(node):
    pods = [pod("lax", container("app", 2, {"memory": 0})), pod("half", container("app", 0.5))]
    text = output(node, "plan", "-", stdin=json.dumps(pods))
    assert "default/lax/app: Its pod is Burstable, not Guaranteed." in text
    assert "default/half/app:" not in text


def test_the_most_containers_fit_a_request_with_long_names_and_annotations(node):
    wishes = {"topology-policy": "best-effort", "scale-down-delay": "5s", "exclusive": "required"}
    template = pod("w" * 58, container("c" * 63, 1), wishes=wishes)
    many = {**template, "kind": "Deployment", "spec": {"replicas": 2000, "template": template}}
    states = [e["state"] for e in report(node, "plan", "-", stdin=json.dumps(many))["containers"]]
    assert states == ["exclusive"] * 15 + ["refused"] * 1985


def test_too_many_containers_are_refused(node):
    template = pod("web", container("app", 1))
    many = {**template, "kind": "Deployment", "spec": {"replicas": 2001, "template": template}}
    assert "2000 at most" in failure(node, "plan", "-", stdin=json.dumps(many))


def test_the_largest_pod_that_can_be_read_is_planned_with_its_warnings(node, tmp_path):
    most = {"memory": MAX_AMOUNT, "hugepages-2Mi": MAX_AMOUNT}
    containers = [container(f"c{n}", MAX_CPUS, most) for n in range(MAX_CONTAINERS)]
    path = tmp_path / "pod.json"
    path.write_text(json.dumps(pod("huge", *containers, wishes={"near.c": "eth0"})))
    done = node.cli("plan", str(path), "--json")
    assert {row["state"] for row in json.loads(done.stdout)["containers"]} == {"refused"}
    assert "has no such container" in done.stderr
