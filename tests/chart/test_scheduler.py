"""The chart's second scheduler."""

import json

import pytest
import yaml
from click.testing import CliRunner

from nri_plugin.cli import main
from nri_plugin.cli.scheduler import scheduler
from nri_plugin.simulation.manifest import make_pod
from tests.chart.helm import CHART, NAME, NAMESPACE, helm, needs_helm, render
from tests.chart.test_templates import configs
from tests.examples import ROOT
from tests.kube.cluster import running_cluster
from tests.kube.scheduling import documented_rules, stand_in_cluster, until, why_unscheduled
from tests.placement.support import grid

pytestmark = needs_helm

SCHEDULER = f"{NAME}-scheduler"
ON = {"enabled": True}


def pod_of(objects):
    return objects["Deployment", SCHEDULER]["spec"]["template"]


def test_one_value_brings_the_scheduler_and_has_every_node_publish():
    assert not [name for _, name in render() if SCHEDULER in name]
    objects = render(scheduler=ON, configs={"pool": {}})
    assert [each.publish_topology for each in configs(objects).values()] == [True, True]
    assert "CustomResourceDefinition" in {kind for kind, _ in objects}
    assert objects["ClusterRole", SCHEDULER]["rules"] == documented_rules()
    printed = CliRunner().invoke(main, ["scheduler", "--print-config"]).output
    assert objects["ConfigMap", SCHEDULER]["data"]["config.yaml"] == printed
    assert pod_of(objects)["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}


@pytest.mark.parametrize(
    ("version", "tag", "wanted"),
    [
        ("v1.33.4-eks-1234", "", "v1.33.4"),
        ("v1.33.4+k3s1", "", "v1.33.4"),
        ("1.33.4", "own", "own"),
    ],
)
def test_kube_scheduler_has_the_clusters_version(version, tag, wanted):
    values = {"scheduler": ON | {"image": {"tag": tag}}}
    text = helm("template", NAME, CHART, f"--kube-version={version}", values=values).stdout
    assert f'"registry.k8s.io/kube-scheduler:{wanted}"' in text


def test_the_pod_monitor_scrapes_the_extender_under_the_job_that_the_alerts_expect():
    objects = render(scheduler=ON, podMonitor=ON)
    monitor, pod = objects["PodMonitor", SCHEDULER]["spec"], pod_of(objects)
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (endpoint,), extender = monitor["podMetricsEndpoints"], pod["spec"]["containers"][0]
    ports = {each["name"]: each["containerPort"] for each in extender["ports"]}
    # Without its parent's settings, click would remember for good that the command has no -h.
    parent = main.make_context("nri-cpuset", ["scheduler"])
    options = scheduler.make_context("scheduler", extender["args"][1:], parent).params
    assert options["metrics"] == ("::", ports[endpoint["port"]])
    assert options["listen"][0] == "127.0.0.1"
    job = endpoint["relabelings"][0]["replacement"]
    assert f'job="{job}"' in (ROOT / "deploy/alerts.yaml").read_text()


@pytest.mark.parametrize("values", [{"enable": True}, {"enabled": "false"}, {"image": "one:1"}])
def test_bad_values_are_refused_by_name(values):
    done = helm("template", NAME, CHART, values={"scheduler": values}, check=False)
    assert next(iter(values)) in done.stderr.partition("schema")[2]


def test_the_manual_names_every_value():
    values = yaml.safe_load((CHART / "values.yaml").read_text())["scheduler"]
    page = (ROOT / "docs/scheduler.md").read_text()
    assert [key for key in values if f"`{key}`" not in page and f".{key}" not in page] == []


def test_its_account_may_do_all_that_the_two_programs_do():
    # A server of its own, since the chart's admission policy would outlast the test for a moment.
    with running_cluster() as servers, stand_in_cluster(servers) as cluster:
        values, admin = {"scheduler": ON}, servers.admin_kubeconfig
        helm("install", NAME, CHART, values=values, kubeconfig=admin)
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{SCHEDULER}/token"
        token = servers.call("POST", path, {"spec": {}})["status"]["token"]
        login = servers.kubeconfig({"token": token})
        cluster.add_nodes(1, grid(sockets=2, cores=4), {"topologyManagerPolicy": "restricted"})
        cluster.extender.command += ["--kubeconfig", login]
        cluster.start_extender()
        program = cluster.start_scheduler(login=login)
        for name in "ab":
            cluster.run(make_pod(name, 5))
        cluster.submit(make_pod("c", 4))
        until(lambda: why_unscheduled(cluster.objects()["c"]))
        cluster.pods["a"].resize(cpus=1)
        cluster.started("c")
        events = "/api/v1/namespaces/default/events"
        until(lambda: "FailedScheduling" in json.dumps(servers.call("GET", events)))
        assert "forbidden" not in program.log + cluster.extender.log
