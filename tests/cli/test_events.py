import json
import os

import pytest

from nri_plugin.monitoring.history import MAX_EVENTS
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.wording import printable
from tests.monitoring.support import HOSTILE, failure, output, report, running


def test_events_are_folded_and_filtered(node):
    db = node.run(make_pod("db", 2))
    for cpus in (4, 99, 99, 99):
        db.resize(cpus=cpus)
    node.run(make_pod(HOSTILE, 1))
    lines = output(node, "events").splitlines()
    assert len(lines) == 4
    assert f"default/db/app: grown to CPUs {db.cpus()} (Resized)" in lines[1]
    assert "[3 times since " in lines[2]
    assert printable(HOSTILE) in lines[3]

    def kinds(*arguments):
        return [each["kind"] for each in report(node, "events", *arguments)]

    assert kinds("default/db/", "-n", "2", "--since", "1h 30M") == ["grown", "resize_refused"]
    assert kinds("--kind", "GROWN", "--kind", "shrunk") == ["grown"]
    assert kinds("--reason", "notenoughcpus") == ["resize_refused"]
    assert kinds("--since", "0s") == []
    assert "not a duration such as" in failure(node, "events", "--since", "5")


def test_follow_prints_each_event_once_across_a_restart(node):
    node.run(make_pod("first", 1))
    with running(node, "events", "--follow", "--json") as (_, said):
        wait_until(lambda: "first" in said())
        node.run(make_pod("second", 1))
        node.daemon.stop()
        wait_until(lambda: "Waiting" in said())
        node.daemon.start()
        node.run(make_pod("third", 1))
        wait_until(lambda: "third" in said())
        events = [json.loads(line) for line in said().splitlines() if line.startswith("{")]
    allocated = [each["subject"] for each in events if each["kind"] == "allocated"]
    assert allocated == ["default/first/app", "default/second/app", "default/third/app"]


_WITH_STEPPED_CLOCK = """
import pathlib, runpy, sys, time
step, real = pathlib.Path(sys.argv.pop(1)), time.time_ns
time.time_ns = lambda: real() + step.stat().st_mtime_ns - 10**18
time.time = lambda: time.time_ns() / 1e9
runpy.run_module("nri_plugin", run_name="__main__")
"""


@pytest.mark.parametrize("step_s", [120, -3600])
@pytest.mark.parametrize("between_runs", [False, True])
def test_follow_prints_each_event_once_when_the_date_is_set(make_node, step_s, between_runs):
    node = make_node(start=False)
    (step := node.directory / "step").touch()
    node.daemon.command[1:4] = ["-c", _WITH_STEPPED_CLOCK, str(step)]

    def set_date_and_run(seconds, name):
        if between_runs and node.daemon.running:
            node.daemon.stop()
        os.utime(step, (0, 10**9 + seconds))
        if not node.daemon.running:
            node.daemon.start()
        node.run(make_pod(name, 1))

    set_date_and_run(0, "first")
    with running(node, "events", "-f", "--json", "--since=10m", "--kind=allocated") as (_, said):
        wait_until(lambda: "first" in said())
        set_date_and_run(step_s, "second")
        wait_until(lambda: "second" in said())
        set_date_and_run(0, "third")
        wait_until(lambda: "third" in said())
        events = [json.loads(line) for line in said().splitlines() if line.startswith("{")]
    assert [each["subject"].split("/")[1] for each in events] == ["first", "second", "third"]
    assert (events[1]["time"] - events[0]["time"]) == pytest.approx(step_s, abs=60)


def test_a_long_history_comes_whole_and_in_order(node):
    names = [f"pod-{number}" for number in range(MAX_EVENTS + 100)]
    for name in names:
        node.run(make_pod(name, 1)).delete()
    expected = [f"default/{name}/app" for name in names for _ in ("allocated", "released")]
    for limit in (MAX_EVENTS + 1, 10**30):
        events = report(node, "events", "--limit", str(limit))
        assert [each["subject"] for each in events] == expected[-limit:]
