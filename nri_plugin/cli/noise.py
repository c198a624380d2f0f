"""`nri-cpuset noise`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from nri_plugin.cli.asking import Answer, find_paths, subject_argument
from nri_plugin.cli.options import config_option, echo_json, json_option, wrapped
from nri_plugin.control.client import ask
from nri_plugin.errors import UserError
from nri_plugin.host.interrupts import Interrupts
from nri_plugin.noise.facts import Subject
from nri_plugin.noise.reading import read_boot, watch
from nri_plugin.noise.remedies import Change
from nri_plugin.noise.report import report
from nri_plugin.noise.sources import find_sources
from nri_plugin.wording import counted, printable

_ROWS_FOR_A_REMEDY = 5
_TABLES = {
    "interrupts": "Interrupts",
    "softirqs": "Softirqs",
    "involuntary_switches": "Involuntary switches of its threads",
    "tasks": "Other tasks allowed there",
}


@click.command()
@subject_argument
@click.option(
    "--seconds",
    type=click.IntRange(1, 600),
    default=5,
    show_default=True,
    metavar="N",
    help="How long to measure.",
)
@config_option
@json_option
def noise(subject: str, seconds: int, config_path: Path | None, as_json: bool) -> None:
    """Show what else runs on a container's exclusive CPUs, and what would remove it.

    \b
    Example:
      sudo nri-cpuset noise default/db/app
    """
    config = find_paths(config_path)
    first = Subject.from_answer(ask(config.run_dir, "noise", subject=subject))
    before, after = watch(config.host, first.cpus, seconds)
    answer = ask(config.run_dir, "noise", subject=subject)
    container = Subject.from_answer(answer)
    if (container.cpus, container.cgroup) != (first.cpus, first.cgroup):
        raise UserError(f"{printable(subject)} was resized or restarted meanwhile; try again")
    sources = find_sources(container, before, after, Interrupts(config.host).all())
    result = {key: answer[key] for key in ("subject", "cpus", "conditions")} | {"seconds": seconds}
    result |= report(container, read_boot(config.host), sources)
    if as_json:
        echo_json(result)
    else:
        _print(result)


def _print(result: Answer) -> None:
    threads = counted(result["threads"], "thread")
    click.echo(
        f"{printable(result['subject'])} has {threads} on CPUs {result['cpus']}. "
        f"In {result['seconds']}s there:"
    )
    numbers = {each["id"]: number for number, each in enumerate(result["remedies"], 1)}
    for key, title in _TABLES.items():
        heading = f"{'Count':>9}  See  {title}"
        click.secho(f"\n{heading}", bold=True)
        click.echo("\n".join(_rows(result[key], numbers)) or f"{0:9}")
    for condition in result["conditions"]:
        click.echo("\n" + "\n".join(wrapped(printable(f"Problem: it {condition['message']}"), 0)))
    last_heading = ""
    for number, remedy in enumerate(result["remedies"], 1):
        heading = "What stays" if remedy["change"] == Change.NOTHING else "What would help"
        if heading != last_heading:
            click.secho(f"\n{(last_heading := heading)}", bold=True)
        click.echo(f"{number:3}  " + "\n     ".join(wrapped(printable(remedy["text"]), 5)))


def _rows(sources: list[Answer], numbers: Mapping[str, int]) -> Iterator[str]:
    """Yield the loudest few for each remedy, so that no remedy is hidden, and sum up the rest."""
    rows: Counter[str] = Counter()
    rest: Counter[str] = Counter()
    for source in sources:
        remedy = source["remedy"]
        rows[remedy] += 1
        if rows[remedy] > _ROWS_FOR_A_REMEDY:
            rest[remedy] += source["count"]
            continue
        name = printable(source["name"])
        if "allowed" in source:
            name += f": {counted(source['allowed'], 'thread')}, {source['seen']} seen running"
        yield f"{source['count']:9}  {numbers[remedy]:3}  {name}"
    for remedy, count in rest.items():
        yield f"{count:9}  {numbers[remedy]:3}  and {rows[remedy] - _ROWS_FOR_A_REMEDY} more"
