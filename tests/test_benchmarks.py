import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks.results import Row
from benchmarks.rig import Options, rig
from nri_plugin.simulation.node import COMMAND
from nri_plugin.simulation.plugin_port import NriEvent, Refused
from tests.lab import bench as lab


def test_the_benchmarks_drive_a_plugin_by_its_command_line(tmp_path):
    plugin = shlex.join([*COMMAND, "run", "--config", "{config}"])
    arguments = ["life", "--rounds", "10", "--plugin", plugin, "--svg", tmp_path / "chart.svg"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "CreateContainer" in done.stdout
    assert "move of the pool" in "".join(
        ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    )


def test_another_plugins_refusals_are_counted_and_the_run_goes_on():
    # With 84 of the 384 CPUs to give, it refuses pods long before the node is half full.
    script = """sed -i '1a "reservedSystemCPUs": "0-299",' "$0"; exec "$@" "$0" """
    plugin = shlex.join(["sh", "-c", script, "{config}", *COMMAND, "run", "--config"])
    done = CliRunner().invoke(command.main, ["create", "--rounds", "10", "--plugin", plugin])
    assert done.exit_code == 0, done.output
    *figures, refused = done.output.strip().splitlines()
    assert "Shared creation / floor" in figures[-1]
    assert int(re.search(r"refused +(\d+) .*not enough cpus", refused)[1]) >= 40


def test_a_sandbox_that_another_plugin_refuses_is_counted_too(monkeypatch):
    options = Options(shlex.join([*COMMAND, "run", "--config", "{config}"]))
    with rig(options, "small-2s-12") as bench:
        send = bench.node.port.send

        def refuse_two(call):
            if call.event is NriEvent.RunPodSandbox and len(options.refusals) < 2:
                raise Refused("no room")
            return send(call)

        monkeypatch.setattr(bench.node.port, "send", refuse_two)
        bench.run(1).delete()
        bench.fill_half()
        assert options.refusals[:2] == ["no room"] * 2
        assert all(pod.is_running() for pod in bench.exclusive)


@pytest.mark.parametrize(("value", "status"), [(1, 0), (3, 1), (float("nan"), 1)])
def test_a_missed_promise_fails_the_run(monkeypatch, value, status):
    monkeypatch.setitem(command.THROUGH_THE_SOCKET, "worst", lambda _: [Row("it", value, "x", 2)])
    assert CliRunner().invoke(command.main, ["worst"]).exit_code == status


@pytest.mark.parametrize(
    ("masks", "left"),
    [
        pytest.param(["fff9"], 100.5, id="apart from the start"),
        pytest.param(["ffff", "fffd", "00000000,0000fff9"], 102.5, id="it leaves in two steps"),
        pytest.param(["ffff", "fffd"], None, id="a mask that changes and still overlaps"),
        pytest.param([], None, id="a neighbour that is gone"),
    ],
)
def test_the_labs_benchmark_waits_for_disjoint_masks(tmp_path, masks, left):
    def status(mask):
        return f"Name:\tsh\n\nCpus_allowed:\t{mask}\nCpus_allowed_list:\t0\n"

    for name in ("self", "7"):
        (tmp_path / name).mkdir()
    (tmp_path / "self/status").write_text(status("0006"))
    for second, mask in enumerate(masks, 100):
        (tmp_path / f"at-{second}").write_text(status(mask))
    # Each sleep moves the made-up clock on by a second, and the neighbour to its next mask.
    script = f"""second=99
        sleep() {{
            second=$((second + 1)); echo $second.50 0 >uptime
            [ -e at-$second ] && cp at-$second 7/status
        }}
        sleep; {lab.watch_script(7, proc=".", limit_s=5)}"""
    said = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    if left:
        assert lab.watched_times(said) == (100.5, left)
    else:
        with pytest.raises(AssertionError, match="never left"):
            lab.watched_times(said)


def test_the_labs_benchmark_needs_every_reply():
    before = dict.fromkeys(lab.REPLIES, (3, 1.0))
    after = dict.fromkeys(lab.REPLIES, (5, 1.5)) | {"StartContainer": [5, 3.0]}
    replies = lab.describe_replies([lab.reply_seconds(before, after, 2)])
    assert "CreateContainer 250.0 ms, StartContainer 1000.0 ms" in replies
    with pytest.raises(AssertionError, match="0 replies to StartContainer"):
        lab.reply_seconds(before, after | {"StartContainer": [3, 1.0]}, 2)
