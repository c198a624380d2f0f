"""The manifests and configs of the manual's tasks do what their pages say, on the real daemon."""

import re
from dataclasses import replace

import pytest
import yaml

from nri_plugin.manifests.reader import read_pods
from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.simulation.manifest import make_pod
from tests.daemon.conftest import make_node
from tests.daemon.support import wait_until
from tests.examples import ROOT

__all__ = ["make_node"]


@pytest.fixture
def read_page(tmp_path):
    """Return a page's pod, and the settings of its second block."""

    def read(name):
        pod, settings = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / name).read_text(), re.S)
        (tmp_path / "pod.yaml").write_text(pod)
        (manifest,) = read_pods([tmp_path / "pod.yaml"], warn=pytest.fail)
        return manifest, yaml.safe_load(settings)

    return read


def test_the_database(make_node, read_page):
    manifest, config = read_page("database.md")
    node = make_node("epyc-genoa-nps1-384", config)
    machine = node.host.machine
    pod = node.run(manifest)
    first = pod.cpus("postgres")
    assert (len(first), pod.quota("postgres")) == (8, None)
    assert pod.mems("postgres") == machine.nodes_of(first)
    assert pod.cpus("exporter") == node.shared_cpus() == machine.online - first

    for size, reason in (7.5, "ExclusiveRequired"), (7, "SMTAlignmentError"):
        assert not pod.resize("postgres", cpus=size)
        assert reason in pod.refusals["postgres"]

    # Its L3 also has the reserved CPU, and so no room for 16.
    assert pod.resize("postgres", cpus=16)
    assert not first <= pod.cpus("postgres")
    assert machine.nodes_of(pod.cpus("postgres")) == machine.nodes_of(first)


@pytest.mark.parametrize(
    ("gpus", "neighbour", "strict", "lands_on"),
    [
        pytest.param([1, 1], False, False, [1], id="beside its GPUs"),
        pytest.param([1, 1], False, True, [1], id="beside them under the strict policy too"),
        pytest.param([1, 1], True, False, [0], id="elsewhere if their node is full"),
        pytest.param([1, 1], True, True, None, id="or it waits"),
        pytest.param([0, 1], False, True, None, id="GPUs on more nodes than its CPUs need"),
    ],
)
def test_the_gpu_server(make_node, read_page, gpus, neighbour, strict, lands_on):
    manifest, annotations = read_page("gpu-server.md")
    node = make_node("xeon-2s-128", start=False)
    with StandInKubelet(node.host.root / "var/lib/kubelet") as kubelet:
        kubelet.offer({"nvidia.com/gpu": [0, 0, 1, 1]})
        kubelet.admit("default", manifest.name, {"app": {"nvidia.com/gpu": gpus}})
        kubelet.admit("default", "neighbour", {"app": {}})
        node.daemon.start()
        wait_until(lambda: kubelet.calls)
        if neighbour:
            # Only node 1 has so many, since node 0 has the reserved CPU.
            node.run(make_pod("neighbour", 64))
        pod = node.run(replace(manifest, annotations=annotations) if strict else manifest)

    if lands_on:
        assert list(node.host.machine.nodes_of(pod.cpus())) == lands_on
    else:
        assert "TopologyAffinityError" in pod.refusals["app"]
