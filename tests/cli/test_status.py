import os
import pty
import select
import signal
import subprocess
from itertools import takewhile

from nri_plugin.allocation.workload import Qos
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import COMMAND
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.wording import printable
from tests.monitoring.support import HOSTILE, output, report, running


def test_json_says_what_the_kernel_enforces(node):
    db, web = node.run(make_pod("db", 4)), node.run(make_pod("web", 0.5, Qos.BURSTABLE))
    crashed = node.run(make_pod("crashed", 2))
    held = str(crashed.cpus())
    crashed.stop_container()
    node.run(make_pod("big", 99))
    status = report(node, "status")
    wait_until(lambda: str(web.cpus()) == status["cpus"]["shared"])
    assert {each["pod"]: (each["cpus"], each["exclusive"]) for each in status["containers"]} == {
        "db": (str(db.cpus()), True),
        "web": (str(web.cpus()), False),
    }
    assert [(each["pod"], each["cpus"]) for each in status["held"]] == [("crashed", held)]
    assert [(e["pod"], e["reason"]) for e in status["refused"]] == [("big", "NotEnoughCPUs")]
    assert (status["connected"], status["standby"]) == (True, False)


def test_384_cpus_fit_80_columns_in_a_pipe(make_node, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    node = make_node("epyc-genoa-nps4-384")
    db = node.run(make_pod("db", 16))
    node.run(make_pod("web", 0.5, Qos.BURSTABLE))
    node.run(make_pod(HOSTILE, 2))
    node.run(make_pod(HOSTILE, 370))
    picture = output(node, "status")
    lines = picture.splitlines()
    assert max(map(len, lines)) <= 80
    assert all(line.isprintable() for line in lines)
    assert picture.count(f"default/{printable(HOSTILE)}/app") == 2
    (row,) = [line.split() for line in lines if "default/db/app" in line]
    assert row[2:4] == ["16", str(db.cpus())]
    assert picture.count(row[0] * 2) == 8
    assert "0.5 requested by 1 container" in picture
    assert "default/web/app" not in picture
    assert "default/web/app" in output(node, "status", "--all")


def test_a_long_cpulist_goes_on_in_its_column(make_node, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    node = make_node("epyc-genoa-nps1-384")
    for pod in [node.run(make_pod(f"p{n}", 2)) for n in range(40)][::2]:
        pod.delete()
    scattered = node.run(make_pod("scattered", 340))
    lines = output(node, "status").splitlines()
    start = next(n for n, line in enumerate(lines) if "default/scattered/app" in line)
    first = lines[start].split()[3]
    indent = " " * lines[start].index(first)
    rest = takewhile(lambda line: line.startswith(indent), lines[start + 1 :])
    parts = [first, *map(str.strip, rest)]
    assert len(str(scattered.cpus())) > 80
    assert "".join(parts) == str(scattered.cpus())
    assert all(part.endswith(",") for part in parts[:-1])
    assert max(map(len, lines)) <= 80


def test_watch_follows_changes_and_a_restart(node):
    with running(node, "status", "--watch") as (process, said):
        wait_until(lambda: "0 exclusive" in said())
        node.run(make_pod("db", 2))
        node.daemon.kill()
        wait_until(lambda: "not running" in said())
        node.daemon.start()
        wait_until(lambda: "default/db/app" in said().partition("not running")[2])
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0


def test_watch_gives_a_terminal_back(node):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    words = [*COMMAND, "status", "--watch", "--config", node.config_path]
    process = subprocess.Popen(words, stdout=theirs, env={**os.environ, "TERM": "xterm"})
    try:
        wait_until(lambda: shows(b"Shared pool"))
        process.send_signal(signal.SIGINT)
        wait_until(lambda: shows(b"\x1b[?1049l"))  # Leaves the alternate screen.
        assert process.wait(10) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
