"""`nri-cpuset keep`."""

from __future__ import annotations

from pathlib import Path

import click

from nri_plugin.cli.asking import find_run_dir, subject_argument
from nri_plugin.cli.options import config_option, echo_json, json_option
from nri_plugin.control.client import ask
from nri_plugin.wording import printable


@click.command()
@subject_argument
@click.argument("cpulist", required=False)
@click.option("--clear", is_flag=True, help="Remove the must-keep set, as an empty CPULIST does.")
@config_option
@json_option
def keep(
    subject: str, cpulist: str | None, clear: bool, config_path: Path | None, as_json: bool
) -> None:
    """Name CPUs that a shrink must leave to a container.

    It must hold all of them now. They replace its earlier must-keep set, and a shrink to fewer
    CPUs than these is refused.

    \b
    Example:
      sudo nri-cpuset keep default/db/app 2-3,66
      sudo nri-cpuset keep default/db/app --clear
    """
    if clear == (cpulist is not None):
        raise click.UsageError("give either a CPULIST such as 2-3,66, or --clear")
    answer = ask(find_run_dir(config_path), "keep", subject=subject, cpus=cpulist or "")
    if as_json:
        echo_json(answer)
    elif answer["keep"]:
        click.echo(f"{printable(subject)} has CPUs {answer['cpus']}; must keep: {answer['keep']}")
    else:
        click.echo(f"{printable(subject)} has no must-keep set")
