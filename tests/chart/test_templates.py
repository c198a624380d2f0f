import json
import re
from pathlib import Path

import pytest
import yaml

from nri_plugin import __version__
from nri_plugin.config.schema import KEYS, PATH_KEYS, config_from
from tests.chart.helm import CHART, NAME, helm, needs_helm, render
from tests.examples import ROOT

pytestmark = needs_helm

ALWAYS = {"/sys/fs/cgroup", "/run/systemd", "/run/nri-cpuset", "/var/lib/nri-cpuset"}
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def template(objects):
    return objects["DaemonSet", NAME]["spec"]["template"]


def configs(objects):
    files = objects["ConfigMap", NAME]["data"].items()
    return {name: config_from(yaml.safe_load(text), Path(name)) for name, text in files}


def test_it_lints_and_has_the_programs_version():
    helm("lint", "--strict", CHART)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_schema_has_every_key_that_the_chart_does_not_set():
    fixed = {*PATH_KEYS, "metricsAddress", "kubeconfig", "nodeName"} - {"kubeletConfig"}
    wanted = {name for name, key in KEYS.items() if key.field} - fixed
    assert wanted <= SCHEMA["definitions"]["config"]["properties"].keys()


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
    assert container["securityContext"]["capabilities"].get("add", []) == capabilities
    assert "privileged" not in container["securityContext"]
    mounts = [each for each in container["volumeMounts"] if each["name"].startswith("host")]
    found = {each["mountPath"].removeprefix("/host") for each in mounts if not each["readOnly"]}
    assert found == ALWAYS | writable


def test_a_named_config_replaces_whole_keys_and_only_a_fixed_key_replaces_the_pods():
    objects = render(
        config={"reservedSystemCPUs": 1, "cpuManagerPolicyOptions": {"full-pcpus-only": True}},
        configs={"pool": {"cpuManagerPolicyOptions": {"align-by-socket": True}}},
    )
    found = configs(objects)
    assert {str(each.reserved_cpus) for each in found.values()} == {"1"}
    assert set(found["default.yaml"].policy.options) == {"full-pcpus-only"}
    assert set(found["pool.yaml"].policy.options) == {"align-by-socket"}
    assert template(objects) == template(render()) != template(render(metrics={"port": 9000}))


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
