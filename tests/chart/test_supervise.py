import signal
import subprocess
import sys

import pytest

from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import COMMAND
from tests.daemon.support import metric, wait_until


@pytest.fixture
def in_cluster(make_pod_of_chart, cluster):
    return make_pod_of_chart(config=cluster.settings())


def label(cluster):
    metadata = cluster.call("GET", f"/api/v1/nodes/{cluster.node_name}")["metadata"]
    return metadata.get("labels", {}).get("nri-cpuset/active")


def choose(cluster, name):
    patch = {"metadata": {"labels": {"nri-cpuset/config": name}}}
    cluster.call("PATCH", f"/api/v1/nodes/{cluster.node_name}", patch)


def test_a_crashed_daemon_is_restarted_and_a_stop_gives_nothing_back(chart):
    node = chart.node
    node.daemon.start()
    chart.ready()
    cpus, sessions = node.run(make_pod("db", 2)).cpus(), node.port.sessions

    chart.signal_daemon(signal.SIGKILL)
    wait_until(lambda: node.port.sessions > sessions)
    chart.ready()
    assert "the daemon has ended with signal 9" in node.daemon.log
    chart.stop()
    assert chart.readiness.read_text() == "stopping\n"
    assert node.shared_cpus() == node.machine.online - cpus


def test_a_silent_daemon_is_killed_and_replaced(chart):
    prelude = "from nri_plugin.chart import supervise; supervise.SILENT_S = 5"
    main = "from nri_plugin.cli import main; main()"
    chart.node.daemon.command[:4] = [sys.executable, "-c", f"{prelude}\n{main}"]
    chart.node.daemon.start()
    chart.ready()
    sessions = chart.node.port.sessions
    chart.signal_daemon(signal.SIGSTOP)
    wait_until(lambda: chart.node.port.sessions > sessions)
    assert "silent for 5 s" in chart.node.daemon.log


def test_without_the_runtime_the_pod_says_what_doctor_would(chart):
    config = chart.node.host.root / "etc/containerd/config.toml"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text('version = 2\n[plugins."io.containerd.nri.v1.nri"]\ndisable = true\n')
    chart.node.daemon.start()
    chart.ready()

    chart.node.port.close()
    chart.says("not connected to the runtime: NRI is turned off in containerd")
    said = chart.run(*COMMAND, "doctor", f"--config={chart.config}").stdout
    assert "this pod is not ready" in said
    chart.node.port.open()
    chart.ready()


def test_a_pod_stays_out_while_the_service_is_enabled_or_another_daemon_runs(chart):
    link = chart.enable_service()
    chart.node.daemon.start(wait=False)
    chart.says("has nri-cpuset.service enabled")
    assert chart.node.port.sessions == 0
    said = chart.run(*COMMAND, "doctor", f"--config={chart.config}").stdout
    assert "15 of 16 CPUs" in " ".join(said.split())

    with subprocess.Popen([*COMMAND, "run", f"--config={chart.node.config_path}"]) as other:
        try:
            wait_until(lambda: chart.node.port.connected)
            link.unlink()
            chart.says("another nri-cpuset is already running")
            assert chart.node.port.sessions == 1
        finally:
            other.terminate()
    chart.ready()


def test_a_pod_makes_way_for_a_service_that_is_enabled_later(chart):
    node = chart.node
    node.daemon.start()
    chart.ready()
    pool = node.machine.online - node.run(make_pod("db", 2)).cpus()
    link = chart.enable_service()
    chart.says("has nri-cpuset.service enabled")
    assert not node.port.connected
    assert node.shared_cpus() == pool
    link.unlink()
    chart.ready()


def test_a_changed_config_is_followed_and_a_bad_one_leaves_the_old_in_force(chart):
    node = chart.node
    node.daemon.start()
    chart.ready()
    daemon = chart.daemon_pid()

    chart.set_config("default", reservedSystemCPUs="0-3")
    wait_until(lambda: "reserved 0-3" in node.daemon.log)
    for rejected, settings in enumerate([{"reservedSystemCPUs": "99"}, {"placement": "any"}]):
        chart.set_config("default", **settings)
        wait_until(lambda n=rejected: node.daemon.log.count("is rejected") > n)
        assert metric(node, "config_rejected") == 1
        assert node.run(make_pod(f"db-{rejected}", 2)).cpus().lowest > 3
        chart.set_config("default", reservedSystemCPUs="0-3")
        wait_until(lambda: metric(node, "config_rejected") == 0)
    assert chart.daemon_pid() == daemon


def test_the_nodes_label_chooses_the_config_at_the_start_and_later(in_cluster, cluster):
    chart, node = in_cluster, in_cluster.node
    chart.set_config("telco", reservedSystemCPUs="0-3")
    choose(cluster, "telko")
    node.daemon.start(wait=False)
    chart.says("no such config; did you mean 'telco'?")

    choose(cluster, "telco")
    chart.ready()
    assert "reserved 0;" not in node.daemon.log
    assert node.run(make_pod("db", 2)).cpus().lowest > 3

    cluster.stop_server()
    sessions = node.port.sessions
    chart.signal_daemon(signal.SIGKILL)
    wait_until(lambda: node.port.sessions > sessions)
    assert "reserved 0;" not in node.daemon.log

    cluster.start()
    choose(cluster, None)
    wait_until(lambda: "reserved 0;" in node.daemon.log)


def test_the_node_is_inactive_while_the_daemon_cannot_return_and_after_a_stop(in_cluster, cluster):
    chart = in_cluster
    chart.node.daemon.start()
    wait_until(lambda: label(cluster) == "true")

    chart.set_config("default", reservedSystemCPUs="99")
    chart.signal_daemon(signal.SIGKILL)
    chart.says("names 99, but this machine's CPUs are 0-15")
    wait_until(lambda: label(cluster) == "false")

    chart.set_config("default")
    wait_until(lambda: label(cluster) == "true")
    assert chart.run(*chart.command("mark-inactive")).returncode == 0
    assert label(cluster) == "true", "a daemon has the lock"
    chart.stop()
    assert label(cluster) == "false"


def test_the_supervisor_loads_none_of_the_daemons_libraries():
    script = "import sys, nri_plugin.cli.chart, nri_plugin.chart.supervise; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"asyncio", "google.protobuf", "msgspec", "sqlite3", "yaml"}.intersection(loaded)
