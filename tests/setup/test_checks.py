import json
import re
import socket
from pathlib import Path

import pytest

from nri_plugin.setup import facts
from nri_plugin.setup.checks import CHECKS
from tests.setup.support import KUBELET
from tests.trees import CPU

CONTAINERD = "etc/containerd/config.toml"
V2 = "version = 2\n"
NRI = '[plugins."io.containerd.nri.v1.nri"]\n'
RUNTIMES = '[plugins."io.containerd.grpc.v1.cri".containerd.runtimes'
AFFINITY = {"etc/systemd/system/containerd.service.d/a.conf": "[Service]\nCPUAffinity=0 4"}
NVIDIA = {
    CONTAINERD: f"{RUNTIMES}.nvidia.options]\nSystemdCgroup = true\n"
    'BinaryName = "/bin/nvidia-container-runtime"'
}
RESERVED = "reservedSystemCPUs: 0,4\n"
VALIDATOR = '[plugins."io.containerd.nri.v1.nri".default_validator]\n'
SYSTEMD_CGROUP = f"{RUNTIMES}.runc.options]\nSystemdCgroup = true\n"
IMPORTING = {
    CONTAINERD: f'{V2}imports = ["d/*.toml"]\n{NRI}disable = false\n{SYSTEMD_CGROUP}',
    "etc/containerd/d/a.toml": '[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "pause"',
}


def says(program, version):
    return {f"usr/bin/{program}": f"#!/bin/sh\necho {program} version {version}"}


def doctor(tree, text=RESERVED):
    tree.configure(text)
    result = tree.run("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(result.output)["checks"]}
    assert result.exit_code == any(check["verdict"] == "fail" for check in checks.values())
    return checks


def complaints(checks):
    return {name: check["verdict"] for name, check in checks.items() if check["verdict"] != "ok"}


def test_a_healthy_node_passes_and_is_left_alone(tree):
    before = tree.files()
    assert complaints(doctor(tree)) == {"daemon": "warn"}
    assert tree.files() == before
    connection, _ = tree.runtime.accept()
    with connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("files", "name", "verdict", "words"),
    [
        ({"sys/fs/cgroup/cgroup.controllers": None}, "cgroup", "fail", "unified_cgroup_hierarchy"),
        ({"proc/7/cmdline": "/usr/bin/crio\0"}, "runtime", "warn", "stand-in for CRI-O"),
        ({"sys/fs/cgroup/cgroup.controllers": "cpu"}, "cgroup", "fail", "cgroup_enable=cpuset"),
        (
            {CONTAINERD: f"{RUNTIMES}.runc.options]\nSystemdCgroup = false"},
            "cgroup-driver",
            "fail",
            "SystemdCgroup = true",
        ),
        (
            says("containerd", "1.6.20")
            | {CONTAINERD: f"{V2}{NRI}disable = false\n{SYSTEMD_CGROUP}"},
            "runtime",
            "fail",
            "Upgrade",
        ),
        pytest.param(
            {CONTAINERD: f'{SYSTEMD_CGROUP}{RUNTIMES}.crun.options]\nBinaryName = "crun"'},
            "cgroup-driver",
            "fail",
            "handler crun does not(?s:.*)SystemdCgroup = true",
            id="a second handler inherits nothing",
        ),
        pytest.param(
            IMPORTING | says("containerd", "1.7.28"),
            "cgroup-driver",
            "fail",
            "d/a.toml replaces all CRI settings(?s:.*)In /etc/containerd/d/a.toml",
            id="an import replaces a plugin's table in containerd 1",
        ),
        pytest.param(IMPORTING, "cgroup-driver", "ok", "systemd", id="containerd 2 merges it"),
        pytest.param(
            {KUBELET: RESERVED + "cgroupsPerQOS: false"},
            "pod-cgroups",
            "fail",
            "cgroupsPerQOS: true",
        ),
        (
            {"proc/9/cmdline": "kubelet\0--cgroups-per-qos=false\0--reserved-cpus=0,4\0"},
            "pod-cgroups",
            "fail",
            "--cgroups-per-qos=true",
        ),
        (
            {"proc/9/cmdline": "kubelet\0--cgroups-per-qos\0--reserved-cpus=0,4\0"},
            "pod-cgroups",
            "ok",
            "kubepods.slice",
        ),
        (
            {"sys/fs/cgroup/kubepods.slice/kubepods-system.slice/cgroup.procs": ""},
            "pod-cgroups",
            "warn",
            "system partition",
        ),
        ({KUBELET: RESERVED + "cpuCFSQuota: false"}, "cpu-quota", "warn", "256 CPUs"),
        ({"run/systemd/system/x": ""}, "systemd", "fail", "system_bus_socket.*systemd/private"),
        ({CONTAINERD: f"{VALIDATOR}enable = true"}, "fail-closed", "fail", "2.1.4 ignores"),
        (
            {CONTAINERD: f"{VALIDATOR}enable = true"} | says("containerd", "2.2.0"),
            "fail-closed",
            "ok",
            "is on",
        ),
        (
            {CONTAINERD: f"{VALIDATOR}required_plugins = ['a']"} | says("containerd", "2.2.0"),
            "fail-closed",
            "fail",
            "enable = true",
        ),
        pytest.param(
            {f"{CPU}/isolated": "1-3,5-7"},
            "usable-cpus",
            "fail",
            "counts 6 CPUs(?s:.*)prefer-isolated-cpus: true",
            id="isolated CPUs that the scheduler counts",
        ),
        pytest.param({f"{CPU}/isolated": "4"}, "usable-cpus", "ok", "any", id="a reserved one"),
        pytest.param(
            {
                KUBELET: RESERVED + "cgroupRoot: /my-k8s",
                "sys/fs/cgroup/my_k8s.slice/cpuset.cpus": "0-1,4-5\n",
                "sys/fs/cgroup/my_k8s.slice/my_k8s-kubepods.slice/cgroup.procs": "",
            },
            "usable-cpus",
            "fail",
            'counts 4 CPUs.*my_k8s.slice confines all pods to 0-1,4-5(?s:.*)"0,2-4,6-7"',
            id="kubelet's cgroupRoot has a cpuset",
        ),
        (says("containerd", "v2.0.2"), "runtime", "warn", "2.0.3"),
        ({"usr/bin/containerd": None}, "runtime", "warn", "cannot tell"),
        ({CONTAINERD: NRI + "disable = true"}, "nri", "warn", "next restart"),
        (
            {KUBELET: RESERVED + "cpuManagerPolicy: static\ncpuManagerPolicyOptions: {a: b}"},
            "kubelet",
            "fail",
            "kubelet.yaml:\n    cpuManagerPolicy: none\n    remove cpuManagerPolicyOptions\n",
        ),
        (
            {"proc/9/cmdline": "kubelet\0--reserved-cpus=0,4\0--memory-manager-policy=Static\0"},
            "kubelet",
            "fail",
            "--memory-manager-policy=None(?s:.*)rm -f /var/lib/kubelet/memory_manager_state",
        ),
        (
            {"var/lib/kubelet/cpu_manager_state": '{"policyName": "static"}'},
            "kubelet",
            "fail",
            "rm -f /var/lib/kubelet/cpu_manager_state",
        ),
        (
            {"proc/9/cmdline": "kubelet\0--reserved-cpus=0,4\0--root-dir=/k\0"},
            "kubelet",
            "fail",
            "kubeletRoot: /k",
        ),
        ({KUBELET: "reservedSystemCPUs: 0-1"}, "reserved-cpus", "fail", 'CPUs: "0-1"'),
        ({KUBELET: "kubeReserved: {cpu: 1}"}, "reserved-cpus", "fail", 'CPUs: "0,4"'),
        ({KUBELET: "kubeReserved: {cpu: 1100m}"}, "reserved-cpus", "ok", "as many"),
        ({KUBELET: "kubeReserved: {cpu: 3}"}, "reserved-cpus", "warn", "3 CPUs"),
        ({KUBELET: ""}, "reserved-cpus", "warn", "reserves none"),
        (AFFINITY, "cpu-affinity", "fail", "Remove CPUAffinity from .*a.conf"),
        (AFFINITY | says("runc", "1.3.1"), "cpu-affinity", "warn", "resets it"),
        (AFFINITY | {"proc/sys/kernel/osrelease": "6.1.0"}, "cpu-affinity", "warn", "6.2"),
        ({"etc/systemd/system.conf": "CPUAffinity=0-1"}, "cpu-affinity", "fail", "system.conf"),
        ({"proc/7/status": "Cpus_allowed_list:\t0-1"}, "cpu-affinity", "fail", "set to 0-1"),
        pytest.param(
            {
                "proc/7/status": "Cpus_allowed_list:\t0-1",
                "sys/fs/cgroup/cpuset.cpus.effective": "0-1",
            },
            "cpu-affinity",
            "ok",
            "no CPU mask",
            id="a partition narrows containerd without harm",
        ),
        (NVIDIA | says("nvidia-ctk", "1.17.8"), "gpus", "fail", "1.18"),
        (NVIDIA | says("nvidia-ctk", "1.18.0"), "gpus", "ok", "CDI"),
        (NVIDIA, "gpus", "warn", "may inject"),
        (
            NVIDIA
            | {
                "etc/nvidia-container-runtime/config.toml": 'nvidia-container-runtime.mode="legacy"'
            },
            "gpus",
            "fail",
            "legacy mode",
        ),
        (
            {"usr/share/containers/oci/hooks.d/n.json": '"/usr/bin/nvidia-container-runtime-hook"'},
            "gpus",
            "fail",
            "n.json",
        ),
        ({"var/lib/kubelet/device-plugins/kubevirt-kvm.sock": ""}, "kubevirt", "fail", "dedicated"),
        ({"etc/systemd/system/nri-cpuset.service": ""}, "daemon", "fail", "journalctl"),
    ],
)
def test_each_fault_is_named_by_its_own_check_alone(tree, files, name, verdict, words):
    tree.write(files)
    checks = doctor(tree)
    assert complaints(checks) == {"daemon": "warn"} | ({} if verdict == "ok" else {name: verdict})
    assert re.search(words, f"{checks[name]['detail']} {checks[name]['fix']}")


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        pytest.param({}, "systemctl restart containerd", id="containerd is down"),
        pytest.param({"proc/7/cmdline": "/usr/bin/crio\0"}, "enable_nri = true", id="CRI-O"),
        pytest.param(says("containerd", "1.7.27"), "disable = false", id="1.7 has it off"),
        pytest.param(
            {CONTAINERD: 'imports = ["d/*.toml"]', "etc/containerd/d/a.toml": NRI + "disable=true"},
            "disable = false",
            id="an import turns it off",
        ),
        ({CONTAINERD: NRI + "disable_connections = true"}, "disable_connections = false"),
        ({CONTAINERD: 'disabled_plugins = ["io.containerd.nri.v1.nri"]'}, "disabled_plugins"),
        ({CONTAINERD: NRI + 'socket_path = "/run/x.sock"'}, "nriSocket: /run/x.sock"),
        # The chart's pod cannot run a containerd that needs a newer glibc than its image has.
        ({"usr/bin/containerd": "#!/bin/sh\nexit 1"}, "1.7 has NRI off"),
    ],
)
def test_why_nri_does_not_answer(tree, files, fix):
    tree.write(files)
    tree.runtime.close()
    check = doctor(tree)["nri"]
    assert check["verdict"] == "fail"
    assert fix in check["fix"]


@pytest.mark.parametrize(
    ("setting", "verdict"),
    [
        ("hostIsolation: partition", "fail"),
        ("cpuManagerPolicyOptions: [strict-cpu-reservation]", "warn"),
        ("", "ok"),
    ],
)
def test_partitions_on_an_old_kernel(tree, setting, verdict):
    tree.write({"proc/sys/kernel/osrelease": "5.15.0"})
    assert doctor(tree, RESERVED + setting)["partitions"]["verdict"] == verdict


@pytest.mark.parametrize("text", ["placement: x", "placment: aligned", "reservedSystemCPUs: 99"])
def test_a_bad_config_does_not_hide_other_faults(tree, text):
    tree.write({"run/kubevirt/x": ""})
    failed = [name for name, verdict in complaints(doctor(tree, text)).items() if verdict == "fail"]
    assert failed == ["config", "kubevirt"]


@pytest.mark.parametrize("text", ['imports = "/etc/containerd/d/*.toml"', "disabled_plugins = 1"])
def test_a_list_of_containerds_that_is_none_is_named(tree, text):
    tree.write({CONTAINERD: text})
    check = doctor(tree)["cgroup-driver"]
    assert check["verdict"] == "fail"
    assert f"config.toml: {text.split()[0]} must be a list" in check["detail"]


@pytest.mark.parametrize("broken", [CONTAINERD, KUBELET])
def test_a_broken_file_hides_neither_an_old_runtime_nor_a_dead_socket(tree, broken):
    tree.write(says("containerd", "1.6.20") | {broken: "[plugins"})
    tree.runtime.close()
    checks = doctor(tree)
    assert "has no NRI" in checks["runtime"]["detail"]
    assert re.search("cannot connect|turned off", checks["nri"]["detail"])
    assert tree.run("install").exit_code == 1


@pytest.mark.parametrize(
    ("before", "heading"),
    [
        pytest.param("", V2 + NRI, id="no config file"),
        pytest.param("root = '/data'\n", "[plugins.nri]\n", id="version 1 has short names"),
        pytest.param(f"{NRI}disable = false\n", "[plugins.nri]\n", id="and ignores long ones"),
        pytest.param(V2, NRI, id="version 2"),
    ],
)
def test_the_fix_for_nri_on_containerd_1_suits_the_configs_version(tree, before, heading):
    tree.write(says("containerd", "1.7.28") | {CONTAINERD: before or None})
    fix = doctor(tree)["nri"]["fix"].partition("Then:")[0]
    pasted = "".join(f"{line.strip()}\n" for line in fix.splitlines() if line.startswith(" "))
    assert pasted == f"{heading}disable = false\n"
    tree.write({CONTAINERD: before + pasted})
    assert doctor(tree)["nri"]["verdict"] == "ok"


@pytest.mark.parametrize("name", ["run/dbus/system_bus_socket", "run/systemd/private"])
def test_either_socket_of_systemds_will_do(tree, name):
    tree.write({"run/systemd/system/x": "", "run/dbus/x": ""})
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tree.root / name))
        listener.listen()
        assert doctor(tree)["systemd"]["detail"] == f"answers on /{name}"


@pytest.mark.parametrize(
    ("ours", "kubelets"),
    [
        (RESERVED + "cpuManagerPolicyOptions: [prefer-isolated-cpus]", RESERVED),
        (RESERVED, "kubeReserved: {cpu: 4}"),
    ],
)
def test_isolated_cpus_are_fine_if_pods_get_them_or_kubelet_leaves_them_out(tree, ours, kubelets):
    tree.write({f"{CPU}/isolated": "3,7", KUBELET: kubelets})
    assert doctor(tree, ours)["usable-cpus"]["verdict"] == "ok"


def test_an_essential_check_that_cannot_run_stops_install(tree):
    tree.write({CONTAINERD: "[plugins"})
    before = tree.files()
    assert doctor(tree)["nri"]["detail"] == "not checked: see cgroup-driver"
    assert tree.run("install").exit_code == 1
    assert tree.files() == before


@pytest.mark.parametrize(
    ("version", "files", "verdict"),
    [
        pytest.param("1.7.27", {}, "fail", id="it is false by default"),
        pytest.param("2.1.4", {}, "ok", id="kubelet asks containerd 2"),
        pytest.param(
            "1.7.27",
            {CONTAINERD: "plugins.cri.containerd.runtimes.runc.options.SystemdCgroup = true"},
            "ok",
            id="the config's first format sets it elsewhere",
        ),
        pytest.param(
            "1.7.27",
            {CONTAINERD: f'{V2}{RUNTIMES}.runc]\nruntime_type = "io.containerd.kata.v2"'},
            "ok",
            id="another shim has no such option",
        ),
        pytest.param(
            "1.7.27",
            {"etc/systemd/system/k3s.service": "ExecStart=/bin/k3s server"},
            "ok",
            id="k3s sets both sides",
        ),
    ],
)
def test_the_systemd_driver_without_systemd_cgroup(tree, version, files, verdict):
    tree.write(says("containerd", version) | files)
    assert doctor(tree)["cgroup-driver"]["verdict"] == verdict


def test_a_kubelet_config_that_cannot_be_seen_does_not_pass_for_empty(tree):
    # Unlike a directory without permissions, a loop of links stops root too.
    (tree.root / "loop").symlink_to("loop")
    tree.write({"proc/9/cmdline": "kubelet\0--config=/loop/config.yaml\0"})
    checks = doctor(tree)
    assert checks["kubelet"]["verdict"] != "ok"
    assert any("cannot read" in check["detail"] for check in checks.values())


def test_a_config_that_cannot_be_looked_for_is_an_error(tree):
    tree.config = tree.root / ("x" * 300)
    assert "cannot read" in tree.run("doctor").output


def test_kubevirt_is_found_whatever_kubelets_directory(tree):
    tree.write({"var/lib/kubelet/device-plugins/kubevirt-kvm.sock": ""})
    assert doctor(tree, RESERVED + "kubeletRoot: /k")["kubevirt"]["verdict"] == "fail"


def test_a_config_that_is_not_yaml_is_all_that_is_reported(tree):
    assert list(doctor(tree, "a: [")) == ["config"]


@pytest.mark.parametrize(
    ("status", "verdict"),
    [({"connected": True}, "ok"), ({"connected": False}, "fail"), ({"standby": True}, "warn")],
)
def test_a_running_daemon(tree, monkeypatch, status, verdict):
    monkeypatch.setattr(facts, "ask", lambda *_: status | {"runtime": "containerd v2.2.1"})
    checks = doctor(tree)
    assert checks["daemon"]["verdict"] == verdict
    assert checks["runtime"]["detail"] == "containerd 2.2.1"
    tree.runtime.setblocking(False)
    if verdict == "ok":
        with pytest.raises(BlockingIOError):
            tree.runtime.accept()


def test_the_manual_lists_every_check():
    manual = (Path(__file__).parents[2] / "docs/install.md").read_text()
    assert re.findall(r"(?m)^\| `(\S+)` \|", manual) == list(CHECKS)
