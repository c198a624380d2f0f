import json
import re
from pathlib import Path

import pytest
import yaml

from nri_plugin import __version__
from nri_plugin.allocation.annotations import NAMES
from nri_plugin.config.schema import KEYS, PATH_KEYS, config_from
from nri_plugin.placement.policy import CpuOption
from tests.chart.helm import CHART, NAME, helm, needs_helm, render
from tests.examples import ROOT

pytestmark = needs_helm

ALWAYS = {"/sys/fs/cgroup", "/run/systemd", "/run/nri-cpuset", "/var/lib/nri-cpuset"}
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def template(objects):
    return objects["DaemonSet", NAME]["spec"]["template"]


def configs(objects):
    """Each config as the daemon's pod has it."""
    (container,) = template(objects)["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    fixed = json.loads(variables.get("NRI_CPUSET_FIXED_KEYS", "{}"))
    files = objects["ConfigMap", NAME]["data"].items()
    return {name: config_from(yaml.safe_load(text) | fixed, Path(name)) for name, text in files}


def test_it_lints_and_has_the_programs_version():
    helm("lint", "--strict", CHART)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_schema_has_every_key_that_the_chart_does_not_set():
    fixed = {*PATH_KEYS, "metricsAddress", "kubeconfig", "nodeName"} - {"kubeletConfig"}
    wanted = {name for name, key in KEYS.items() if key.field} - fixed
    keys = SCHEMA["definitions"]["config"]["properties"]
    assert wanted <= keys.keys()
    assert set(keys["cpuManagerPolicyOptions"]["propertyNames"]["enum"]) == set(CpuOption)
    assert set(keys["allowAnnotations"]["propertyNames"]["enum"]) == set(NAMES)


@pytest.mark.parametrize("off", ["off", False], ids=["quoted", "as Helm reads a bare off"])
def test_eviction_that_is_off_gets_no_right(off):
    objects = render(config={"evictRefusedAfter": off})
    assert objects["ClusterRole", NAME] == render()["ClusterRole", NAME]
    assert configs(objects)["default.yaml"].evict_refused_after == 0


def test_the_manual_names_every_value():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/chart.md").read_text()))
    assert yaml.safe_load((CHART / "values.yaml").read_text()).keys() <= named


@pytest.mark.parametrize(
    ("config", "capabilities", "writable"),
    [
        pytest.param({}, [], set(), id="by default, nothing more"),
        pytest.param({"hostIsolation": "partition"}, ["SYS_ADMIN"], set(), id="partitions"),
        pytest.param(
            {"cpuManagerPolicyOptions": {"strict-cpu-reservation": "true"}},
            ["SYS_ADMIN"],
            set(),
            id="auto makes partitions under strict reservation",
        ),
        pytest.param(
            {"cpuManagerPolicyOptions": {"strict-cpu-reservation": True}, "hostIsolation": "none"},
            [],
            set(),
            id="none makes none",
        ),
        pytest.param(
            {"allowAnnotations": {"load-balancing": "*", "quiet": []}},
            ["SYS_ADMIN"],
            set(),
            id="an annotation that no namespace may use needs nothing",
        ),
        pytest.param(
            {"allowAnnotations": {"quiet": ["ran"]}},
            ["NET_ADMIN"],
            {"/proc/irq", "/sys/devices"},
            id="quiet",
        ),
        pytest.param(
            {"allowAnnotations": {"governor": ["ran"]}}, [], {"/sys/devices/system/cpu"}, id="power"
        ),
    ],
)
def test_privileges_follow_what_any_config_needs(config, capabilities, writable):
    (container,) = template(render(configs={"pool": config}))["spec"]["containers"]
    assert container["securityContext"]["capabilities"]["add"] == ["SYS_NICE", *capabilities]
    assert "privileged" not in container["securityContext"]
    mounts = [each for each in container["volumeMounts"] if each["name"].startswith("host")]
    found = {each["mountPath"].removeprefix("/host") for each in mounts if not each["readOnly"]}
    assert found == ALWAYS | writable


def test_new_kernels_need_no_capability():
    (container,) = template(render(restoreThreadMasks=False))["spec"]["containers"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_a_key_that_needs_a_restart_reaches_only_new_pods():
    """Through the ConfigMap, a wrong one would reach every node at once."""
    before = render()
    for values in ({"nriSocket": "/run/x/y"}, {"kubeletRoot": "/x"}, {"metrics": {"port": 9000}}):
        after = render(**values)
        assert after["ConfigMap", NAME] == before["ConfigMap", NAME]
        assert configs(after) != configs(before)


def test_a_runtime_that_requires_the_plugin_lets_each_of_our_pods_on_nodes_start():
    for (kind, _), each in render().items():
        if kind in ("DaemonSet", "Job"):
            annotations = each["spec"]["template"]["metadata"]["annotations"]
            assert annotations["tolerate-missing-nri-plugins.noderesource.dev"] == "true"


def test_a_named_config_replaces_whole_keys_and_no_pod():
    objects = render(
        config={"reservedSystemCPUs": 1, "cpuManagerPolicyOptions": {"full-pcpus-only": True}},
        configs={"pool": {"cpuManagerPolicyOptions": {"align-by-socket": True}}},
    )
    found = configs(objects)
    assert {str(each.reserved_cpus) for each in found.values()} == {"1"}
    assert set(found["default.yaml"].policy.options) == {"full-pcpus-only"}
    assert set(found["pool.yaml"].policy.options) == {"align-by-socket"}
    assert template(objects) == template(render())


def test_the_pod_monitor_can_reach_the_metrics_and_the_rest_comes_from_its_one_source():
    on = {"enabled": True}
    objects = render(podMonitor=on, alerts=on, dashboard=on)
    assert configs(render())["default.yaml"].metrics_address == ("127.0.0.1", 9437)
    assert configs(objects)["default.yaml"].metrics_address == ("0.0.0.0", 9437)
    assert configs(render(metrics={"host": "::"}))["default.yaml"].metrics_address == ("::", 9437)
    monitor, pod = objects["PodMonitor", NAME]["spec"], template(objects)
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (port,) = pod["spec"]["containers"][0]["ports"]
    assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]

    alerts, dashboard = (
        (ROOT / "deploy" / x).read_text() for x in ("alerts.yaml", "dashboard.json")
    )
    assert objects["PrometheusRule", NAME]["spec"] == yaml.safe_load(alerts)
    (shipped,) = objects["ConfigMap", f"{NAME}-dashboard"]["data"].values()
    assert json.loads(shipped) == json.loads(dashboard)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        pytest.param({"podMonitr": {}}, "podMonitr", id="a misspelt value"),
        pytest.param({"config": {"hostisolation": "partition"}}, "hostisolation", id="letter case"),
        pytest.param({"config": {"runDir": "/run/x"}}, "runDir", id="a key that the chart sets"),
        pytest.param({"config": {"allowAnnotations": {"quite": "*"}}}, "quite", id="an annotation"),
        pytest.param(
            {"config": {"cpuManagerPolicyOptions": {"full-cpus-only": True}}},
            "full-cpus-only",
            id="an option",
        ),
        pytest.param({"config": {"evictRefusedAfter": "Off"}}, "evictRefusedAfter", id="off"),
        pytest.param({"configs": {"default": {}}}, "default", id="the default's name"),
        pytest.param({"configs": {"../x": {}}}, "../x", id="a name that no label can have"),
        pytest.param({"resources": {"limits": {"cpu": 1}}}, "cpu", id="a CPU limit"),
        pytest.param({"kubeletRoot": "data"}, "kubeletRoot", id="a relative path"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    done = helm("template", NAME, CHART, values=values, check=False)
    assert "schema" in done.stderr
    assert named in done.stderr.partition("schema")[2]
