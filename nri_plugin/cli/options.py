"""Options that several commands share."""

from __future__ import annotations

import json
import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nri_plugin.wording import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The config file.  [default: /etc/nri-cpuset/config.yaml, which may be absent]",
)
kubeconfig_option = click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Credentials for the API server.  [default: $KUBECONFIG, or ~/.kube/config]",
)
context_option = click.option(
    "--context", default="", metavar="NAME", help="The kubeconfig's context, if not the current."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def echo_json(value: object) -> None:
    """Print JSON on one line, so that a stream of values can be read line by line."""
    click.echo(json.dumps(value))


def complete_machine(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """Complete `typed` to the names of bundled machines, or else to files."""
    from click.shell_completion import CompletionItem

    from nri_plugin.simulation.machine_file import bundled_machines

    names = [CompletionItem(name) for name in bundled_machines() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def wrapped(text: str, indent: int) -> list[str]:
    """Break text into lines that fit the terminal after `indent` columns."""
    width = max(min(shutil.get_terminal_size().columns, 100) - indent, 30)
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]


def echo_warning(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", err=True)
