import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from nri_plugin.simulation.node import COMMAND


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
