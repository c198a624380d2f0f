"""Left alone, a small pod goes to node 0, which has the reserved CPU. All else is on node 1."""

import json
import re

import pytest

from tests.kube import slices
from tests.lab.guest import eventually
from tests.lab.node import ALL, NUMA
from tests.lab.pods import IDLE, container, manifest, sidecar
from tests.lab.product import PYTHON

pytestmark = pytest.mark.lab

MAP_HUGETLB = 0x40000
TOUCH_HUGE_PAGES = (
    f"import mmap; pages = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE | {MAP_HUGETLB}); "
    "pages[0] = pages[-1] = 1; print(open('/proc/self/numa_maps').read(), 'mapped')"
)


def with_huge_pages(name):
    app = container(
        "app",
        2,
        extra={"hugepages-2Mi": "64Mi"},
        then=f'chroot /host /usr/bin/python3 -ISc "{TOUCH_HUGE_PAGES}"; {IDLE}',
        volumeMounts=[{"name": "host", "mountPath": "/host", "readOnly": True}],
    )
    return manifest(name, app=app, volumes=[{"name": "host", "hostPath": {"path": "/"}}])


def pod_resources(node, method):
    grpcurl = "grpcurl -plaintext -import-path /share/clone/protos -proto podresources.proto"
    socket = "unix:///run/nri-cpuset/pod-resources/kubelet.sock"
    return json.loads(node.sh(f"{grpcurl} {socket} v1.PodResourcesLister/{method}"))


def test_cpus_and_memory_follow_huge_pages(node):
    # kubelet has 128Mi to give, so the second pod gets past it.
    reserved = [{"numaNode": 1, "limits": {"hugepages-2Mi": "32Mi"}}]
    node.configure(memoryManagerPolicy="Static", reservedMemory=reserved)
    (pod,) = node.run(with_huge_pages("first"))
    (second,) = node.create(with_huge_pages("second"))

    assert pod.first_cpus() <= NUMA[1]
    assert node.sh(f"cat {pod.scope()}/cpuset.mems.effective") == "1"
    (huge,) = [line for line in pod.logged("mapped").splitlines() if " huge " in line]
    assert re.findall(r"N\d+=\d+", huge) == ["N1=2"]
    assert "hugepages-2Mi: requested=64Mi, used=64Mi, capacity=96Mi" in second.refusal()


def test_cpus_follow_two_kinds_of_device_and_grpcurl_sees_them(node):
    devices = "lab.test/gpu=0:1,1:1 lab.test/nic=1:2"
    node.sh(f"systemd-run --unit=lab-devices {PYTHON} /share/clone/device_plugin.py {devices}")
    node.undo.callback(node.sh, "systemctl stop lab-devices")

    def offered():
        allocatable = node.get("/api/v1/nodes/lab")["status"]["allocatable"]
        return allocatable.get("lab.test/gpu") == allocatable.get("lab.test/nic") == "2"

    eventually(offered)
    app = container("app", 2, extra={"lab.test/gpu": 1, "lab.test/nic": 1}, then=f"env; {IDLE}")
    pod, plain = node.run(manifest("trainer", app=app), manifest("plain", 1))
    first = pod.first_cpus()
    assert "LAB_TEST_GPU=node1-0" in pod.logged("LAB_TEST_GPU")
    assert first <= NUMA[1]
    assert pod.uid in node.sh("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")

    grown = pod.resize(6)
    assert first < grown <= NUMA[1]

    listed = {
        each["name"]: each["containers"][0] for each in pod_resources(node, "List")["podResources"]
    }
    assert set(map(int, listed["trainer"]["cpuIds"])) == grown
    assert set(map(int, listed["plain"]["cpuIds"])) == plain.cpus()
    assert len(listed["trainer"]["devices"]) == 2
    assert "cpuIds" not in listed["burstable"]
    assert set(map(int, pod_resources(node, "GetAllocatableResources")["cpuIds"])) == ALL - {0}


def apply(node, *objects, command="apply"):
    text = "".join(map(json.dumps, objects))
    node.kubectl(*command.split(), "--validate=false", "--filename=-", text=text)


def allocate(node, pod, *devices):
    """Do the scheduler's part: give the pod each device, through a claim of the device's name."""
    wanted = {"requests": [{"name": "device", "exactly": {"deviceClassName": "any"}}]}
    user = {"resource": "pods", "name": pod.name, "uid": pod.uid}
    result = {"request": "device", "driver": slices.DRIVER, "pool": "pool"}
    claims = [
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": each},
            "spec": {"devices": wanted},
            "status": {
                "allocation": {"devices": {"results": [result | {"device": each}]}},
                "reservedFor": [user],
            },
        }
        for each in devices
    ]
    apply(node, *claims, command="create")
    node.undo.callback(node.kubectl, "delete", "resourceclaim", *devices)
    apply(node, *claims, command="apply --server-side --subresource=status")


def test_cpus_follow_each_containers_dra_device(node):
    plugin = f"{PYTHON} /share/clone/dra_plugin.py {slices.DRIVER} pool"
    node.sh(f"systemd-run --unit=lab-dra --property=RuntimeDirectory=lab-dra {plugin}")
    node.undo.callback(node.sh, "systemctl stop lab-dra")
    address = node.sh("basename $(readlink -f /sys/class/net/eth1/device | sed 's,/virtio.*,,')")
    # The kernel knows better than the driver where the NIC is.
    devices = {"gpu": {slices.NUMA: 1}, "nic": {slices.PCI: address, slices.NUMA: 0}}
    eventually(lambda: node.sh("test -e /run/lab-dra/registered"))
    apply(node, slices.resource_slice(devices, node="lab"))
    node.undo.callback(node.kubectl, "delete", "resourceslice", "--all")

    containers = [container(name, 2) for name in ("app", *devices)]
    for each in containers[1:]:
        each["resources"]["claims"] = [{"name": each["name"]}]
    claims = [{"name": each, "resourceClaimName": each} for each in devices]
    # The claims need the pod's uid, and kubelet needs the claims, so the pod is bound last.
    unbound = {"nodeName": None, "schedulerName": "nobody"}
    waiting = manifest("trainer", containers=containers, resourceClaims=claims, **unbound)
    (pod,) = node.create(waiting)
    allocate(node, pod, *devices)
    binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": "lab"}}
    apply(node, binding | {"metadata": {"name": pod.name}}, command="create")

    assert pod.running().first_cpus() <= NUMA[0]
    eventually(lambda: "running" in pod.status("nic")["state"])
    assert pod.first_cpus("gpu") | pod.first_cpus("nic") <= NUMA[1]


def test_near_follows_a_vlan_on_a_bond_to_its_port(node):
    node.sh("ip link add lab0 type bond")
    node.undo.callback(node.sh, "ip link delete lab0")
    node.sh(
        "ip link set eth1 master lab0; ip link add link lab0 name lab0.100 type vlan id 100;"
        "ip link property add dev lab0.100 altname storage"
    )
    (plain,) = node.run(manifest("plain", 1))
    assert plain.first_cpus() <= NUMA[0]

    # Only netlink knows an alternative name, so that one needs a child process in the sandbox.
    # An emulated search can outlast the reply, and only a strict policy then waits for a retry.
    strict = {"topology-policy": "single-numa-node"}
    for pod in node.run(
        manifest("by-name", 2, annotations={"near": "lab0.100"} | strict),
        manifest("by-altname", 2, annotations={"near": "storage"} | strict),
    ):
        assert pod.first_cpus() <= NUMA[1], pod


def has_gadget(node, pod, name="app"):
    """Open the hook's device from inside the container's cgroup, whose filter decides."""
    device = f"/proc/$(head -1 {pod.scope(name)}/cgroup.procs)/root/dev/gadget"
    script = f"d={device}; test -c $d && echo there; echo $$ | tee {pod.scope(name)}/cgroup.procs"
    said = node.attempt(f"{script}; true <$d")
    assert "there" in said.stdout, said
    return "not permitted" not in said.stderr


@pytest.mark.every_suite
@pytest.mark.thorough
def test_only_the_runtime_and_systemd_take_a_hooked_device_away(node, suite):
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "hooked"}
    apply(node, runtime_class | {"metadata": {"name": "hooked"}})
    hooked = {"runtimeClassName": "hooked"}
    (db,) = node.run(manifest("db", 2, initContainers=[sidecar("proxy", "200m")], **hooked))
    cpus = db.cpus()
    assert db.cpus("proxy") == ALL - cpus

    node.sh("systemctl stop nri-cpuset")
    node.undo.callback(node.sh, "systemctl start nri-cpuset")
    late, control = node.run(manifest("late", 2, **hooked), manifest("control", 1, **hooked))
    eventually(lambda: has_gadget(node, control))
    control.resize(2)
    assert not has_gadget(node, control), "a resize takes it, even without us"

    node.sh("systemctl start nri-cpuset")
    eventually(lambda: len(late.cpus()) == 2 and late.quotas() == ["max", "max"])
    node.delete(control)
    pool = ALL - cpus - late.cpus()
    eventually(lambda: db.cpus("proxy") == node.pool() == pool)
    assert [has_gadget(node, db), has_gadget(node, db, "proxy"), has_gadget(node, late)] == [1] * 3

    # A reload writes over what is no property, and the daemon has that back before any self-check.
    node.sh("systemctl daemon-reload")
    eventually(lambda: db.cpus("proxy") == pool and late.quotas() == ["max", "max"])
    # We never write this scope. systemd 257 leaves its device filter alone at a reload.
    assert has_gadget(node, db) == (suite == "trixie")
    assert (len(late.cpus()), node.metric("drift_repairs_total")) == (2, 0)
