from pathlib import Path

import pytest

from tests.setup.support import CONFIG, KUBELET
from tests.trees import parse_config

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
    assert tree.run("install").exit_code == 0
    seeded = (tree.root / CONFIG).read_bytes()
    assert parse_config(seeded, Path("c")) == parse_config(ours.encode(), Path("c"))
    uncommented = (
        seeded.replace(b"\n#  ", b"\n  ").replace(b"\n# ", b"\n## ").replace(b"\n#", b"\n")
    )
    assert parse_config(uncommented, Path("c")).policy.options == {"full-pcpus-only"}


def test_the_config_of_the_first_release_is_known_as_ours(tree):
    header = "# nri-cpuset's settings, first written by `nri-cpuset install` from kubelet's own."
    tree.write({CONFIG: f"{header}\nreservedSystemCPUs: 0,4\n"})
    assert tree.run("uninstall").exit_code == 0
    assert CONFIG not in tree.files()
