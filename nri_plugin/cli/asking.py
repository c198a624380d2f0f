"""What the commands that question the daemon have in common."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from nri_plugin.cli.options import echo_warning
from nri_plugin.config import schema
from nri_plugin.errors import UserError

Answer = dict[str, Any]


def find_run_dir(config_path: Path | None) -> Path:
    return find_paths(config_path).run_dir


def find_paths(config_path: Path | None) -> schema.Config:
    """Return a config in which at least the paths are the daemon's."""
    try:
        return schema.load_config(config_path)
    except UserError as error:
        # A daemon that has rejected this config runs on, and is then most worth asking.
        path = config_path or schema.DEFAULT_PATH
        paths = schema.paths_from(schema.read_settings(path), path)
        if not paths.run_dir.exists():
            raise
        echo_warning(str(error))
        return paths


def _three_names(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if value.count("/") < 2:
        raise click.BadParameter(f"give all three names, as in default/db/app, not {value[:80]!r}")
    return value.strip()


subject_argument = click.argument("subject", metavar="NS/POD/CONTAINER", callback=_three_names)


def polled(question: Callable[[], Answer], seconds: float) -> Iterator[Answer | UserError]:
    """Ask repeatedly until Ctrl-C. Only the first must succeed, so a restart is waited out."""
    yield question()
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(seconds)
            try:
                answer: Answer | UserError = question()
            except UserError as error:
                answer = error
            yield answer
