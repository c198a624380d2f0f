import pytest

from nri_plugin.config.schema import Config
from nri_plugin.host.discovery.node_name import node_name
from tests.trees import write_tree

RUNNING = {"proc/9/cmdline": "/usr/bin/kubelet\0--hostname-override=Other\0"}
K3S = {
    "etc/systemd/system/k3s.service": "ExecStart=/bin/k3s server",
    "etc/rancher/k3s/config.yaml": "node-name: edge",
}


@pytest.mark.parametrize(
    ("variable", "files", "name"),
    [("given", RUNNING, "given"), ("", RUNNING, "other"), ("", K3S, "edge"), ("", {}, "host.lan")],
)
def test_the_name_is_kubelets(tmp_path, monkeypatch, variable, files, name):
    monkeypatch.setenv("NODE_NAME", variable)
    monkeypatch.setattr("socket.gethostname", lambda: "Host.lan")
    assert node_name(Config(host_root=write_tree(tmp_path, files))) == name
