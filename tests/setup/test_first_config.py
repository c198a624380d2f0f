from pathlib import Path

import pytest

from tests.setup.support import CONFIG, KUBELET
from tests.trees import CPU, parse_config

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
    assert parse_config(seeded, Path("c")) == parse_config(ours.encode(), Path("c"))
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
