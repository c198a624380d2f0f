import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from nri_plugin.cli import SUMMARIES, main


def test_a_misspelt_command_gets_a_suggestion():
    result = CliRunner().invoke(main, ["stauts"])
    assert result.exit_code == 2
    assert "did you mean 'status'?" in result.stderr


@pytest.mark.parametrize("command", SUMMARIES)
def test_every_command_has_an_example(command):
    example = CliRunner().invoke(main, [command, "-h"]).stdout.partition("Example")[2]
    assert f"nri-cpuset {command}" in example


@pytest.mark.parametrize(
    ("before", "typed", "offered"),
    [
        pytest.param([], "s", ["simulate", "status", "scheduler"], id="commands"),
        pytest.param(["simulate", "--machine"], "sn", ["snc2-96", "snc4-224"], id="machines"),
        pytest.param(["topology", "--machine"], "./", ["file"], id="or else files"),
    ],
)
def test_completion(before, typed, offered):
    items = ShellComplete(main, {}, "nri-cpuset", "").get_completions(before, typed)
    assert [each.value if each.type == "plain" else each.type for each in items] == offered


def test_status_imports_none_of_the_daemons_libraries():
    script = "import sys, nri_plugin.cli.status, nri_plugin.cli.drawing.status; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "yaml" in loaded
    assert not {"asyncio", "google.protobuf", "msgspec", "sqlite3"}.intersection(loaded)
