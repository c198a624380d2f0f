"""`nodes`, `plan --cluster` and `scheduler --print-config`, as someone at a laptop runs them."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from benchmarks.scheduling import STRICT
from nri_plugin.cli import main
from nri_plugin.kube.topology_object import API_VERSION, TOPOLOGIES
from nri_plugin.scheduler.fleet import Fleet
from nri_plugin.scheduler.metrics import PREFIX, Metrics
from nri_plugin.simulation.manifest import make_pod
from tests.examples import ROOT
from tests.kube.cluster import free_ports
from tests.kube.scheduling import until
from tests.scheduler.support import TWO_BY_EIGHT


def run(*arguments, stdin="", env=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, env=env)


def deployment(name, replicas, cpu, **spec):
    containers = [{"name": "app", "resources": {"limits": {"cpu": cpu, "memory": "1Mi"}}}]
    template = {"spec": {"containers": containers, **spec}}
    return {
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "template": template},
    }


def test_nodes_and_plan_show_what_the_scheduler_then_does(cluster):
    servers, login = cluster.cluster, ("--kubeconfig", cluster.cluster.admin_kubeconfig)
    busy, empty = cluster.add_nodes(2, TWO_BY_EIGHT, STRICT)
    for name in ("foreign", "silent"):
        servers.call("POST", "/api/v1/nodes", {"metadata": {"name": name}})
    theirs = {"apiVersion": API_VERSION, "kind": "NodeResourceTopology", "zones": []}
    servers.call("POST", TOPOLOGIES, theirs | {"metadata": {"name": "foreign"}})
    for name in "ab":
        cluster.run(make_pod(name, 5), nodeName=busy)
    cluster.submit(make_pod("stranded", 4), nodeName=busy)
    cluster.sync()
    until(lambda: "refuses default/stranded (TopologyAffinityError)" in run("nodes", *login).stdout)
    rows = {row["name"]: row for row in json.loads(run("nodes", "--json", *login).stdout)["nodes"]}
    assert [rows[name]["mode"] for name in (busy, "foreign", "silent")] == [
        "active",
        "unreadable",
        "unpublished",
    ]
    assert [(rows[n]["free_cpus"], rows[n]["largest_fit"]) for n in (busy, empty)] == [
        (5, 3),
        (15, 8),
    ]

    def plan(*objects, options=("--json",)):
        done = run("plan", "--cluster", "-", *options, *login, stdin=yaml.safe_dump_all(objects))
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if options else " ".join(done.stdout.split())

    # The stranded pod holds its request, so the busy node has 1 CPU left by totals.
    planned = plan(deployment("db", 2, 3))
    assert [(row["node"], row["state"]) for row in planned["containers"]] == [
        (empty, "exclusive")
    ] * 2
    assert planned["workloads"][0]["more"] == 2
    said = plan(deployment("big", 1, 9, affinity={"podAffinity": {}}), options=())
    assert "default/big-0 fits no node." in said
    assert "1 of 4: TopologyAffinityError" in said
    assert "has pod affinity, which kube-scheduler will weigh" in said

    cluster.start_extender()
    cluster.start_scheduler()
    for number, row in enumerate(planned["containers"]):
        assert cluster.run(make_pod(f"db-{number}", 3)) == row["node"]
        assert str(cluster.pods[f"db-{number}"].cpus()) == row["cpus"]
    servers.call("PATCH", f"/api/v1/nodes/{empty}", {"spec": {"unschedulable": True}})
    assert "the node is cordoned" in plan(deployment("db", 1, 2), options=())


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_credentials_are_found_as_kubectl_finds_them(cluster, tmp_path, version):
    admin = json.loads(cluster.cluster.admin_kubeconfig.read_text())
    token = json.dumps({"status": admin["users"][0]["user"]})
    plugin = {
        "apiVersion": f"client.authentication.k8s.io/{version}",
        "command": "sh",
        "args": [
            "-c",
            f'echo "$KUBERNETES_EXEC_INFO" | grep -q \'/{version}"\' && echo "$0"',
            token,
        ],
    }
    own = {
        "contexts": [{"name": "mine", "context": {"cluster": "test", "user": "me"}}],
        "users": [{"name": "me", "user": {"exec": plugin | {"env": None}}}],
    }
    (tmp_path / "own").write_text(json.dumps(own))
    powerless = cluster.cluster.service_account_kubeconfig([])
    env = {
        "KUBECONFIG": os.pathsep.join(map(str, (tmp_path / "absent", tmp_path / "own", powerless)))
    }
    assert "No node publishes" in run("nodes", "--context", "mine", env=env).stdout
    assert re.search("cannot list nodes at https.*403.*forbidden", run("nodes", env=env).stderr)
    assert "has no context 'yours'" in run("nodes", "--context", "yours", env=env).stderr
    admin["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_ports(1)[0]}"
    (tmp_path / "down").write_text(json.dumps(admin))
    assert "cannot list nodes" in run("nodes", "--kubeconfig", tmp_path / "down").stderr


@pytest.mark.parametrize(
    ("listen", "url"),
    [(":9000", "http://127.0.0.1:9000"), ("[::]:1", "http://[::1]:1"), ("host:2", "http://host:2")],
)
def test_the_printed_config_names_an_address_that_can_be_dialled(listen, url):
    config = yaml.safe_load(run("scheduler", "--print-config", "--listen", listen).stdout)
    assert config["extenders"][0]["urlPrefix"] == url
    assert "clientConnection" not in config


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["scheduler"], "name the credentials with --kubeconfig"),
        (["scheduler", "--kubeconfig", "/absent"], "/absent"),
        (["scheduler", "--listen", "9438"], "is not an address"),
        (["scheduler", "--listen", ":0", "--print-config"], "needs a fixed port"),
        (["plan", "-", "--context", "x"], "need --cluster"),
    ],
)
def test_mistakes_are_named(arguments, why):
    assert why in run(*arguments, env={"KUBERNETES_SERVICE_HOST": None}).stderr


def test_a_port_that_is_taken_is_named(cluster):
    cluster.start_extender()
    done = subprocess.run(cluster.extender.command, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"cannot listen on port {cluster.metrics_port} of 127.0.0.1" in done.stderr


def test_the_daemon_never_imports_the_http_server():
    script = "import sys, nri_plugin.cli.run, nri_plugin.daemon.cluster; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"uvicorn", "starlette", "nri_plugin.scheduler"}.intersection(loaded)


def test_the_docs_list_every_metric_and_the_alerts_use_no_others():
    families = Metrics(Fleet(float), bool).registry.collect()
    names = {each.name.removeprefix(f"{PREFIX}_") for each in families if PREFIX in each.name}
    page = (ROOT / "docs/scheduler.md").read_text()
    assert (
        set(re.findall(r"^\| `(\w+?)(?:_total)?(?:\{.*\})?` \| (?:gau|cou|his)", page, re.M))
        == names
    )
    assert set(re.findall(rf"{PREFIX}_(\w+)", (ROOT / "deploy/alerts.yaml").read_text())) < names
