from dataclasses import replace
from pathlib import Path

import pytest

from nri_plugin.config.schema import HostIsolation
from nri_plugin.setup.service_unit import template
from tests.setup.support import CONFIG, KUBELET, UNIT
from tests.trees import CPU, parse_config

KERNEL = "proc/sys/kernel/osrelease"
STATIC = """
reservedSystemCPUs: "0,4"
cpuManagerPolicyOptions: {full-pcpus-only: "true"}
topologyManagerPolicy: restricted
memoryManagerPolicy: Static
reservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]
"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        pytest.param(STATIC + "cpuManagerPolicy: static\nmaxPods: 5", STATIC, id="static policy"),
        pytest.param(
            "cpuManagerPolicyOptions: {scale-delay-time: 10s, full-pcpus-only: 'true'}",
            "{reservedSystemCPUs: 0, cpuManagerPolicyOptions: [full-pcpus-only]}",
            id="an option of a newer kubelet",
        ),
        pytest.param("topologyManagerPolicy: none", "reservedSystemCPUs: 0", id="nothing set"),
        pytest.param("kubeReserved: {cpu: 0.0}", "reservedSystemCPUs: 0", id="any zero is none"),
        pytest.param(
            "{kubeReserved: {cpu: 70m, memory: 1Gi}, systemReserved: {memory: 1Gi}}",
            "kubeReserved: {cpu: 70m}",
            id="amounts",
        ),
    ],
)
def test_the_config_is_seeded_from_kubelet(tree, theirs, ours):
    tree.write({KUBELET: theirs})
    tree.run("install")
    seeded = (tree.root / CONFIG).read_bytes()
    expected = replace(parse_config(ours.encode(), Path("c")), host_isolation=HostIsolation.SLICES)
    assert parse_config(seeded, Path("c")) == expected
    uncommented = (
        seeded.replace(b"\n#  ", b"\n  ").replace(b"\n# ", b"\n## ").replace(b"\n#", b"\n")
    )
    assert parse_config(uncommented, Path("c")).policy.options == {"full-pcpus-only"}


def test_an_option_that_is_left_out_is_named(tree):
    tree.write({KUBELET: "cpuManagerPolicyOptions: {scale-delay-time: 10s}"})
    result = tree.run("install")
    assert result.exit_code == 0
    assert "scale-delay-time" in result.output


@pytest.mark.parametrize(
    ("policy", "options"), [("static", {"prefer-isolated-cpus"}), ("none", set())]
)
def test_isolated_cpus_that_kubelet_handed_out_are_still_handed_out(tree, policy, options):
    kubelets = f"{{cpuManagerPolicy: {policy}, reservedSystemCPUs: '0,4'}}"
    tree.write({KUBELET: kubelets, f"{CPU}/isolated": "1-3,5-7"})
    output = tree.run("install").output
    assert parse_config((tree.root / CONFIG).read_bytes(), Path("c")).policy.options == options
    assert ("FAIL  usable-cpus" in output) == (not options)


def test_the_config_of_the_first_release_is_known_as_ours(tree):
    header = "# nri-cpuset's settings, first written by `nri-cpuset install` from kubelet's own."
    tree.write({CONFIG: f"{header}\nreservedSystemCPUs: 0,4\n"})
    assert tree.run("uninstall").exit_code == 0
    assert CONFIG not in tree.files()


def with_kubeconfig(tree, name, user):
    """Have kubelet name a kubeconfig, which is there only if it has a `user`."""
    tree.write({"proc/9/cmdline": f"/usr/bin/kubelet\0--config=/{KUBELET}\0--kubeconfig\0{name}\0"})
    content = f"""
        current-context: c
        contexts: [{{name: c, context: {{cluster: c, user: u}}}}]
        clusters: [{{name: c, cluster: {{server: "https://127.0.0.1:1"}}}}]
        users: [{{name: u, user: {user}}}]"""
    tree.write({name[1:]: content} if user else {})


@pytest.mark.parametrize(
    ("user", "used"),
    [
        pytest.param("{client-certificate: /a.pem, client-key: /a.pem}", True, id="a certificate"),
        pytest.param(None, True, id="before TLS bootstrap"),
        pytest.param("{exec: {command: aws}}", False, id="a program"),
    ],
)
def test_kubelets_kubeconfig_is_used_unless_it_runs_a_program(tree, user, used):
    with_kubeconfig(tree, "/etc/kubelet.conf", user)
    output = tree.run("install").output
    config = parse_config((tree.root / CONFIG).read_bytes(), Path("c"))
    assert config.kubeconfig == (Path("/etc/kubelet.conf") if used else None)
    assert ("not there yet" in output) == (not user)
    assert tree.files()[UNIT] == template()


@pytest.mark.parametrize(("user", "usable"), [("{token: t}", True), ("{exec: {a: b}}", False)])
def test_doctor_says_what_a_config_without_the_key_costs_and_what_to_add(tree, user, usable):
    with_kubeconfig(tree, "/etc/kubelet.conf", user)
    output = tree.run("doctor").output
    assert "gate nri-cpuset/Exclusive never becomes ready" in " ".join(output.split())
    assert ("kubeconfig: /etc/kubelet.conf\n" in output) == usable


def test_the_sandbox_is_opened_to_credentials_that_it_would_hide(tree):
    with_kubeconfig(tree, "/etc/kubelet.conf", "{tokenFile: /root/token}")
    assert "Warning: /root/token" in tree.run("install").output
    assert "ProtectHome=read-only" in tree.files()[UNIT].splitlines()


def a_service(mask):
    return {
        "sys/fs/cgroup/cpuset.cpus.effective": "0-7",
        "sys/fs/cgroup/system.slice/ovs.service/cgroup.threads": "70\n71",
        "proc/70/status": "Cpus_allowed_list:\t0-7",
        "proc/71/status": f"Cpus_allowed_list:\t{mask}",
    }


STRICT = {KUBELET: "{reservedSystemCPUs: '0', cpuManagerPolicyOptions: [strict-cpu-reservation]}"}


@pytest.mark.parametrize(
    ("files", "own", "level", "said"),
    [
        pytest.param(a_service("0-7"), "", "slices", "their slices keep", id="a plain node"),
        pytest.param(STRICT, "", "auto", "partitions keep", id="auto makes partitions"),
        pytest.param(STRICT | {KERNEL: "6.6.1"}, "", "slices", "", id="but not on this kernel"),
        pytest.param({KERNEL: "6.1.0-9"}, "", "auto", "Linux 6.2", id="it would erase pinning"),
        pytest.param(a_service("3"), "", "auto", "ovs.service", id="a service pins a thread"),
        pytest.param(
            a_service("0-5") | {f"{CPU}/isolated": "6-7"}, "", "slices", "", id="isolcpus"
        ),
        pytest.param({}, "hostIsolation: none", "none", "may run", id="the operator has chosen"),
        pytest.param({CONFIG: "reservedSystemCPUs: 0,4"}, "", "auto", "may run", id="an upgrade"),
        pytest.param({UNIT: "[Service]"}, "", "auto", "may run", id="one that had no config"),
    ],
)
def test_host_daemons_leave_exclusive_cpus_on_a_new_install(tree, files, own, level, said):
    tree.write(files)
    tree.configure(own)
    assert said in " ".join(tree.run("install").output.split())
    assert parse_config((tree.root / CONFIG).read_bytes(), Path("c")).host_isolation == level
