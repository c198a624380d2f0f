import json

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, CONFIG, CONTAINERD_CONFIG, FORGET_POLICY, KUBELET_CONFIG
from tests.lab.pods import container, manifest, sidecar
from tests.lab.product import CHECKOUT, README_COMMANDS

pytestmark = pytest.mark.lab

INSTALL = README_COMMANDS[-1]


def test_the_node_was_set_up_with_the_readmes_commands_and_doctor_agrees(node):
    readme = (CHECKOUT / "README.md").read_text()
    assert [command for command in README_COMMANDS if command not in readme] == []
    assert node.doctor() == {}
    node.sh("systemd-analyze security --threshold=27 nri-cpuset")


@pytest.mark.thorough
def test_doctor_names_each_way_in_which_the_node_is_broken(node):
    node.undo.callback(node.sh, "systemctl daemon-reload; systemctl restart containerd nri-cpuset")
    node.edit(
        CONTAINERD_CONFIG, "disable = false", "disable = true\ndefault_validator.enable = true"
    )
    node.edit(CONTAINERD_CONFIG, "SystemdCgroup = true", "SystemdCgroup = false")
    node.write("/etc/systemd/system/containerd.service.d/lab.conf", "[Service]\nCPUAffinity=0-1\n")
    node.sh("systemctl stop nri-cpuset; systemctl daemon-reload; systemctl restart containerd")
    node.edit(KUBELET_CONFIG, "cpuManagerPolicy: none", "cpuManagerPolicy: static")
    node.edit(KUBELET_CONFIG, "staticPodPath:", 'reservedSystemCPUs: "2-3"\nstaticPodPath:')
    node.write(CONFIG, 'reservedSystemCPUs: "0"\nhostIsolation: partition\n')
    node.write("/var/lib/kubelet/device-plugins/kubevirt-kvm.sock", "")
    hook = {"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}}
    node.write("/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json", json.dumps(hook))

    # An old kernel, runtime and runc cannot be had here, so doctor alone is shown their versions.
    node.write("/run/lab/osrelease", "6.6.0\n")
    node.write("/run/lab/containerd", "#!/bin/sh\necho containerd containerd.io v1.6.20\n")
    node.write("/run/lab/runc", "#!/bin/sh\necho runc version 1.1.15\n")
    old = "chmod +x /run/lab/*; mount --bind /run/lab/osrelease /proc/sys/kernel/osrelease;"
    old += "".join(f"mount --bind /run/lab/{x} $(which {x});" for x in ("containerd", "runc"))
    failed = node.doctor(f"unshare --mount sh -ec '{old} {{}}'")
    assert failed.keys() == {
        *("cgroup-driver", "runtime", "nri", "kubelet", "reserved-cpus", "partitions"),
        *("cpu-affinity", "gpus", "kubevirt", "daemon", "fail-closed"),
    }
    assert all(each["fix"] for each in failed.values())

    node.write(CONFIG, "reservedSystemCPU: 0\n")
    like_v1 = "mount -t tmpfs cgroup /sys/fs/cgroup; mkdir /sys/fs/cgroup/cpuset"
    failed = node.doctor(f"unshare --mount sh -ec '{like_v1}; {{}}'")
    assert "reservedSystemCPUs" in failed["config"]["detail"]
    assert "v2" in failed["cgroup"]["detail"]


def with_hooked_device(node, name, cpu=None):
    """Start a pod whose /dev/gadget comes from an OCI hook."""
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "hooked"}
    text = json.dumps(runtime_class | {"metadata": {"name": "hooked"}})
    node.kubectl("apply", "--validate=false", "--filename=-", text=text)
    app = container("app", cpu) if cpu else container("app", requests={"cpu": "100m"})
    (pod,) = node.run(manifest(name, app=app, runtimeClassName="hooked"))
    eventually(lambda: has_device(pod))
    return pod


def has_device(pod):
    said = pod.exec("test -c /dev/gadget && echo there; true </dev/gadget", check=False)
    assert "there" in said.stdout, said
    return "not permitted" not in said.stderr


@pytest.mark.thorough
def test_a_hooked_device_outlasts_an_upgrade_an_uninstall_and_a_first_install(node):
    shared, pinned = with_hooked_device(node, "shared"), with_hooked_device(node, "pinned", 2)
    node.sh(INSTALL)
    assert (has_device(shared), has_device(pinned)) == (True, True)

    node.delete(pinned)
    node.undo.callback(node.sh, INSTALL)
    node.sh("nri-cpuset uninstall")
    assert has_device(shared)

    node.sh("systemctl daemon-reload")  # Now systemd has never heard of the unit.
    assert not has_device(shared)
    shared = with_hooked_device(node, "before-us")
    node.sh(INSTALL)
    assert has_device(shared)
    assert node.sh("systemctl is-enabled nri-cpuset") == "enabled"
    assert node.service("NeedDaemonReload", "kubelet") == "no"

    # A unit that has changed takes a reload, which costs what `install` says.
    node.sh("sed -i s/TasksMax=.*/TasksMax=200/ /etc/systemd/system/nri-cpuset.service")
    node.sh("systemctl daemon-reload")
    shared = with_hooked_device(node, "later")
    assert "OCI hook" in node.sh(INSTALL)
    assert node.service("TasksMax") != "200"
    assert not has_device(shared)


def test_the_daemon_reads_kubelets_flags_from_inside_its_sandbox(node):
    unit = node.service("FragmentPath", "kubelet")
    node.undo.callback(node.sh, "systemctl daemon-reload; systemctl restart kubelet nri-cpuset")
    node.edit(unit, "ExecStart=kubelet ", "ExecStart=kubelet --reserved-cpus=2-3 ")
    node.write(CONFIG, "")
    node.sh("systemctl daemon-reload; systemctl restart kubelet; systemctl restart nri-cpuset")
    assert json.loads(node.sh("nri-cpuset status --json"))["cpus"]["reserved"] == "2-3"


def test_uninstall_leaves_nothing_behind(node):
    node.edit(CONFIG, "hostIsolation: slices", "hostIsolation: partition")
    node.reload()
    (pod,) = node.run(manifest("db", 2, initContainers=[sidecar("proxy", "200m")]))
    assert node.sh(f"cat {pod.scope()}/cpuset.cpus.partition") == "root"
    refused = node.attempt("nri-cpuset uninstall")
    assert refused.returncode
    assert "default/db/app" in refused.stderr

    node.delete(pod)
    node.undo.pop_all()
    node.undo.callback(node.sh, INSTALL)
    node.sh("nri-cpuset uninstall")

    assert node.pool() == ALL
    # kubepods.slice itself has a cpuset of every CPU, from kubelet.
    assert node.sh("find /sys/fs/cgroup/kubepods.slice/*/ -name cpuset.cpus -exec cat {} +") == ""
    assert node.sh("find /sys/fs/cgroup -name cpuset.cpus.exclusive -exec cat {} +") == ""
    assert node.sh("systemctl show --value -p AllowedCPUs 'kubepods-*' 'cri-containerd*'") == ""
    assert node.sh("find /run/systemd -name '*Allowed*' ! -path '*/kubepods.slice.d/*'") == ""
    places = "/etc /run /var/lib /usr/local -xdev -path /var/lib/containerd -prune"  # Images stay.
    assert node.sh(f"find {places} -o -name '*nri-cpuset*' -print") == ""
    assert node.service("ActiveState") == "inactive"
    node.sh("systemctl daemon-reload")
    assert node.service("LoadState") == "not-found"


@pytest.mark.thorough
def test_a_node_moves_over_from_the_static_policy_without_moving_a_pod(node):
    node.undo.callback(node.drain)  # The neighbours' specs get cpusets from kubelet.
    node.undo.callback(node.sh, f"rm {CONFIG}; {FORGET_POLICY}; {INSTALL}")
    node.sh("nri-cpuset uninstall")
    static = 'cpuManagerPolicy: static\nreservedSystemCPUs: "0-1"'
    node.edit(KUBELET_CONFIG, "cpuManagerPolicy: none", static)
    node.sh(FORGET_POLICY)
    pods = node.run(manifest("db", 4), manifest("cache", 1))
    before = [(pod.id(), pod.first_cpus()) for pod in pods]
    taken = before[0][1] | before[1][1]
    assert len(taken) == 5

    installed = node.attempt(INSTALL)
    assert (installed.returncode, "stands by" in installed.stdout) == (3, True)
    node.edit(KUBELET_CONFIG, "cpuManagerPolicy: static", "cpuManagerPolicy: none")
    node.sh(FORGET_POLICY)
    eventually(lambda: node.pool() == ALL - taken)  # Only we move pause containers.
    assert [(pod.id(), pod.cpus()) for pod in pods] == before

    assert pods[1].resize(2) > before[1][1]
    assert (pods[0].id(), pods[0].cpus(), pods[0].quotas()) == (*before[0], ["max", "max"])
    assert [pod.status()["restartCount"] for pod in pods + node.neighbours()] == [0] * 5
    node.delete(*pods)
    eventually(lambda: node.pool() == ALL)


@pytest.mark.thorough
def test_the_cgroupfs_driver(node):
    node.use_cgroupfs()
    assert node.pool() == ALL

    (pod,) = node.run(manifest("db", 2, hostPID=True, initContainers=[sidecar("proxy", "200m")]))
    first, seen, proxy = pod.first_cpus(), pod.first_sight(), pod.id("proxy")
    assert len(first) == 2
    assert {each.cpus for each in seen if each.in_a_pod or proxy in each.cgroup} == {ALL - first}
    assert node.sh(f"ls -d {pod.cgroup}") == f"/sys/fs/cgroup/kubepods/pod{pod.uid}"

    grown = pod.resize(4)
    assert len(grown) == 4
    for disturb in ("true", "systemctl daemon-reload", "systemctl restart kubelet"):
        node.sh(disturb)
        assert pod.cpus() == grown > first, disturb
        assert pod.cpus("proxy") == node.pool() == ALL - grown, disturb
        eventually(lambda: pod.quotas() == ["max", "max"])

    node.delete(pod)
    eventually(lambda: node.pool() == ALL)
