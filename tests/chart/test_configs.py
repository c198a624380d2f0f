import json

import pytest

from nri_plugin.chart.configs import Configs
from nri_plugin.config.schema import read_settings
from nri_plugin.errors import UserError
from nri_plugin.setup import first_config
from tests.trees import write_tree


def written(chart):
    Configs(chart.configs, chart.fixed).write_for_node("default", chart.config)
    return read_settings(chart.config)


def give_kubelet(chart, flags="", **settings):
    root, unit = chart.node.host.root, f"ExecStart=kubelet --config=/etc/kubelet.yaml {flags}"
    for name, text in {
        "etc/kubelet.yaml": json.dumps(settings),
        "etc/systemd/system/kubelet.service": unit,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_kubelets_topology_policy_counts_unless_the_values_have_one(chart):
    give_kubelet(
        chart,
        topologyManagerPolicy="restricted",
        topologyManagerScope="pod",
        cpuManagerPolicyOptions={"full-pcpus-only": "true"},
    )
    assert written(chart)["topologyManagerPolicy"] == "restricted"
    assert "cpuManagerPolicyOptions" not in written(chart)

    chart.set_config("default", topologyManagerPolicy="none")
    assert written(chart)["topologyManagerPolicy"] == "none"
    assert written(chart)["topologyManagerScope"] == "pod"


@pytest.mark.parametrize(
    ("kernel", "settings", "isolation"),
    [
        pytest.param("6.12.0", {}, "slices", id="by default"),
        pytest.param("6.1.0", {}, None, id="not where it would erase threads' masks"),
        pytest.param("6.12.0", {"hostIsolation": "auto"}, "auto", id="the values come first"),
    ],
)
def test_host_daemons_leave_exclusive_cpus(chart, kernel, settings, isolation):
    write_tree(chart.node.host.root, {"proc/sys/kernel/osrelease": kernel})
    chart.set_config("default", **settings)
    assert written(chart).get("hostIsolation") == isolation


def test_slices_outlast_an_update_as_they_would_in_a_first_config(chart, monkeypatch):
    write_tree(chart.node.host.root, {"proc/sys/kernel/osrelease": "6.12.0"})
    assert written(chart)["hostIsolation"] == "slices"
    monkeypatch.setattr(first_config, "pinned_services", lambda *_: ["new.service"])
    assert written(chart)["hostIsolation"] == "slices"

    write_tree(chart.node.host.root, {"sys/fs/cgroup/init.scope/cpuset.cpus.exclusive": ""})
    chart.set_config("default", cpuManagerPolicyOptions=["strict-cpu-reservation"])
    assert "hostIsolation" not in written(chart), "auto makes partitions"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        pytest.param("--root-dir=/data/kubelet", "set the chart's kubeletRoot", id="elsewhere"),
        pytest.param("--config=/home/kubelet.yaml", "extraHostPaths", id="not mounted"),
        pytest.param("--config-dir=/opt/kubelet.d", "/opt/kubelet.d.*extraHost", id="its drop-ins"),
    ],
)
def test_a_kubelet_that_the_pod_cannot_see_is_not_guessed_at(chart, flags, advice):
    give_kubelet(chart, flags)
    (chart.node.host.root / "var/lib/kubelet/config.yaml").unlink(missing_ok=True)
    with pytest.raises(UserError, match=advice):
        written(chart)


def test_nor_is_one_of_k3s(chart):
    unit = {"etc/systemd/system/k3s.service": "ExecStart=/usr/local/bin/k3s server"}
    write_tree(chart.node.host.root, unit)
    with pytest.raises(UserError, match=r"/var/lib/rancher/k3s.*extraHostPaths"):
        written(chart)
    write_tree(chart.node.host.root, {"var/lib/rancher/k3s/agent/etc/kubelet.conf.d/0.conf": "{}"})
    assert written(chart)
