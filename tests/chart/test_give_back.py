import subprocess
from contextlib import contextmanager

from nri_plugin.simulation.manifest import make_pod
from tests.daemon.support import wait_until


@contextmanager
def giving_back(chart, *options):
    """Yield the process, and the file that says when it is done."""
    done = chart.node.directory / "given-back"
    command = chart.command("give-back", f"--readiness={done}", *options)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, done
        finally:
            process.kill()


def test_a_node_is_given_back_only_once_it_is_drained_and_the_daemons_pod_has_gone(chart):
    node = chart.node
    node.daemon.start()
    db = node.run(make_pod("db", 2))
    refusal = chart.run(*chart.command("check"))
    assert (refusal.returncode, refusal.stderr) == (
        1,
        "Error: these containers have exclusive CPUs: default/db/app\n",
    )
    assert chart.run(*chart.command("check", "--force")).returncode == 0

    db.delete()
    with giving_back(chart) as (process, done):
        assert "waiting for the daemon's pod" in process.stderr.readline()
        assert chart.run(*chart.command("check")).returncode == 0
        assert not done.exists()
        chart.stop()
        wait_until(done.exists)
        assert "cleared the cpuset" in process.stderr.readline()
    assert not node.run_dir.exists()
    assert not node.state_dir.exists()


def test_a_container_that_was_pinned_after_the_check_stops_it_unless_forced(chart):
    node = chart.node
    node.daemon.start()
    pool = node.machine.online - node.run(make_pod("db", 2)).cpus()
    chart.stop()
    with giving_back(chart) as (process, done):
        assert process.wait(60) == 1
        assert "default/db/app" in process.stderr.read()
    assert node.shared_cpus() == pool

    with giving_back(chart, "--force") as (_, done):
        wait_until(done.exists)
    assert node.shared_cpus() == node.machine.online


def test_a_node_that_the_service_has_taken_over_is_left_alone(chart):
    node = chart.node
    node.daemon.start()
    pool = node.machine.online - node.run(make_pod("db", 2)).cpus()
    chart.stop()
    chart.enable_service()
    assert chart.run(*chart.command("check")).returncode == 0
    with giving_back(chart) as (_, done):
        wait_until(done.exists)
    assert node.shared_cpus() == pool
    assert node.run_dir.exists()
