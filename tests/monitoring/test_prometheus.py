"""The metrics, rules and dashboard, as a real Prometheus sees them."""

import http.client
import json
import re
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlencode

import pytest
import yaml

from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until
from tests.monitoring.support import HOSTILE, REPOSITORY

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)

DEPLOY = REPOSITORY / "deploy"
GROUPS = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
RULES = GROUPS[0]["rules"]
"""Those about the daemon."""


def promtool(*arguments, stdin=""):
    result = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_metrics_follow_the_conventions(node):
    node.run(make_pod(HOSTILE, 2))
    node.run(make_pod("big", 99))
    promtool("check", "metrics", stdin=node.http_get()[1])


def test_every_rule_is_valid_and_fires_when_it_should():
    promtool("check", "rules", DEPLOY / "alerts.yaml")
    promtool("test", "rules", DEPLOY / "alerts_test.yaml")
    tested = re.findall(r"alertname: (\w+)", (DEPLOY / "alerts_test.yaml").read_text())
    assert set(tested) == {rule["alert"] for group in GROUPS for rule in group["rules"]}


@contextmanager
def prometheus(directory, target):
    """Yields a function that answers a query, with nothing while Prometheus is starting."""
    job = {"job_name": "nri-cpuset", "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}
    (directory / "prometheus.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        with suppress(ConnectionRefusedError), closing(http.client.HTTPConnection(address)) as web:
            web.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            response = web.getresponse()
            if response.status != 503:
                assert response.status == 200, response.read()
                return json.load(response)["data"]["result"]
        return []

    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    process = subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address={address}"], cwd=directory
    )
    try:
        yield query
    finally:
        process.kill()
        process.wait()


def test_every_query_of_the_dashboard_and_the_rules_finds_data(node, tmp_path):
    dashboard = json.loads((DEPLOY / "dashboard.json").read_text())
    node.run(make_pod("big", 99))
    with prometheus(tmp_path, f"127.0.0.1:{node.metrics_port}") as query:

        def scrapes():
            return sum(float(each["value"][1]) for each in query("sum_over_time(up[5m])"))

        # Rates need a scrape before the events, and one after.
        wait_until(scrapes, 60)
        node.run(make_pod("db", 2))
        so_far = scrapes()
        wait_until(lambda: scrapes() >= so_far + 2, 60)

        metric, label = re.search(r"label_values\((\w+), (\w+)\)", json.dumps(dashboard)).groups()
        instance = query(metric)[0]["metric"][label]
        expressions = [each["expr"] for panel in dashboard["panels"] for each in panel["targets"]]
        assert expressions
        for expression in expressions:
            found = query(
                expression.replace("$instance", instance).replace("$__rate_interval", "1m")
            )
            assert [each for each in found if each["value"][1] != "NaN"], expression
        for rule in RULES:
            for selector in re.findall(r"\b(?:nri_cpuset_\w+|up)\b(?:\{.*?\})?", rule["expr"]):
                assert query(selector), selector
