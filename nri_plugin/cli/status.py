"""`nri-cpuset status`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from nri_plugin.cli.asking import find_run_dir, polled
from nri_plugin.cli.options import config_option, echo_json, json_option
from nri_plugin.control.client import ask
from nri_plugin.errors import UserError

_WATCH_INTERVAL_S = 1.0


@click.command()
@click.option("--all", "-a", "everyone", is_flag=True, help="List the shared containers too.")
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@config_option
@json_option
def status(everyone: bool, watch: bool, config_path: Path | None, as_json: bool) -> None:
    """Show who holds which CPUs, what is free, and what is refused.

    \b
    Example:
      sudo nri-cpuset status --watch
    """
    run_dir = find_run_dir(config_path)
    question = partial(ask, run_dir, "status", machine=not as_json, shared=everyone or as_json)
    answers = polled(question, _WATCH_INTERVAL_S) if watch else [question()]
    with suppress(KeyboardInterrupt):
        if as_json:
            for answer in answers:
                echo_json({"error": str(answer)} if isinstance(answer, UserError) else answer)
        else:
            from nri_plugin.cli.drawing.status import draw

            draw(answers, watch)
