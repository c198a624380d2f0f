import json
import signal

import pytest
from click.testing import CliRunner

from nri_plugin.cli import main
from nri_plugin.simulation.waiting import wait_until
from tests.monitoring.support import REPOSITORY

COMMANDS = {
    "status": [],
    "events": [],
    "explain": ["a/b/c"],
    "keep": ["a/b/c", "1"],
    "plan": [str(REPOSITORY / "nri_plugin/simulation/examples.yaml")],
}


def test_a_config_that_the_daemon_rejected_does_not_hide_it(node):
    node.configure({"placement": "sideways"})
    node.daemon.signal(signal.SIGHUP)
    wait_until(lambda: "rejected" in node.daemon.log)
    result = node.cli("status")
    assert "The last reload was rejected" in result.stdout
    assert "sideways" in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_says_that_the_daemon_is_down(command, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"hostRoot": str(tmp_path), "runDir": str(tmp_path / "run")}))
    result = CliRunner().invoke(main, [command, *COMMANDS[command], "--config", str(config)])
    assert result.exit_code == 1
    assert "the daemon is not running" in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_documented_options(command):
    page = (REPOSITORY / "docs/commands.md").read_text()
    section = page.partition(f"\n## {command}\n")[2].partition("\n## ")[0]
    assert section
    options = {name for each in main.get_command(None, command).params for name in each.opts}
    for option in options - {"--config", "--json"}:
        assert not option.startswith("--") or f"`{option}" in section
