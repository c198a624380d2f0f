"""`nri-cpuset run`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from nri_plugin.cli.options import config_option
from nri_plugin.daemon.main import serve
from nri_plugin.monitoring.journal import log_to_journal


@click.command()
@config_option
def run(config_path: Path | None) -> None:
    """Run the daemon in the foreground. `install` has systemd do this.

    SIGHUP reloads the config. When it stops, containers keep their CPUs.

    \b
    Example:
      sudo nri-cpuset run --config /etc/nri-cpuset/config.yaml
    """
    with log_to_journal():
        serve(config_path)
    os._exit(0)  # All is saved and flushed. Python's own exit would wait for stuck threads.
