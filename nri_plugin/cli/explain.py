"""`nri-cpuset explain`."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from nri_plugin.cli.asking import Answer, find_run_dir, subject_argument
from nri_plugin.cli.options import config_option, echo_json, json_option
from nri_plugin.control.client import ask
from nri_plugin.wording import (
    LEVEL_NAMES,
    counted,
    cpu_request,
    duration,
    event_line,
    free_blocks,
    printable,
)

_HEADLINES = {
    "exclusive": "has CPUs {} to itself.",
    "shared": "runs in the shared pool, on CPUs {}.",
    "refused": "is refused, and does not run.",
    "held": "is not running. CPUs {} are held for its start.",
    "stopped": "no longer runs on this node.",
}
_HEADING_WIDTH = 12


@click.command()
@subject_argument
@config_option
@json_option
def explain(subject: str, config_path: Path | None, as_json: bool) -> None:
    """Say why a container has its CPUs, or why it is refused and what would make it fit.

    \b
    Example:
      sudo nri-cpuset explain default/db/app
    """
    report = ask(find_run_dir(config_path), "explain", subject=subject)
    if as_json:
        echo_json(report)
        return
    click.echo(f"{printable(subject)} {_HEADLINES[report['state']].format(report['cpus'])}\n")
    width = max(shutil.get_terminal_size().columns - _HEADING_WIDTH, 40)
    for heading, paragraphs in _sections(report):
        for paragraph in paragraphs:
            for line in textwrap.wrap(printable(paragraph), width, break_on_hyphens=False):
                click.echo(click.style(f"{heading:{_HEADING_WIDTH}}", bold=True) + line)
                heading = ""
    if report["history"]:
        click.secho("\nHistory", bold=True)
    for event in report["history"]:
        click.echo(event_line(event, with_subject=False))


def _sections(report: Answer) -> Iterator[tuple[str, list[str]]]:
    if "qos" in report:
        yield "Request", [f"cpu: {cpu_request(report['millicpus'])}, in a {report['qos']} pod"]
    if report["state"] == "exclusive":
        yield from _holding(report)
    yield "Why", report["why"]
    yield "At first", report.get("first_why", [])
    if refusal := report.get("refusal"):
        yield from _refusal(refusal, report["time"])
    if cpus := report.get("tighter_fit"):
        how = 'In a pod made with nri-cpuset/retain: "false", a resize to this size could move it'
        yield "Tighter", [f"{how} to CPUs {cpus}."]


def _holding(report: Answer) -> Iterator[tuple[str, list[str]]]:
    yield "Policy", [", ".join(report["policy"])]
    yield "Near", [f"{name}, on NUMA node {nodes}" for name, nodes in report["near"].items()]
    yield (
        "Spans",
        [
            ", ".join(
                counted(span["spans"], LEVEL_NAMES[level])
                + (f" ({span['needs']} would do)" if span["spans"] > span["needs"] else "")
                for level, span in report["alignment"].items()
            )
        ],
    )
    if len(order := report["grant_order"]) > 1:
        yield "Granted", [f"{', then '.join(order)}; a shrink gives up the newest first"]
    for heading, key in (("Must keep", "keep"), ("Kept idle", "idle"), ("Problem", "problem")):
        yield heading, [report[key]]
    if report["mems"]:
        yield "Memory", [f"on NUMA node {report['mems']}"]
    if "resizing_to" in report:
        yield "Resizing", [f"to {report['resizing_to'] or 'the shared pool'}, not yet confirmed"]


def _refusal(refusal: Answer, now: float) -> Iterator[tuple[str, list[str]]]:
    what = "a resize to" if refusal["operation"] == "resize" else "its start with"
    asked = f"{what} cpu: {cpu_request(refusal['millicpus'])}"
    yield "Refused", [f"{asked}, for {duration(now - refusal['since'])} ({refusal['reason']})"]
    yield "Because", [refusal["problem"]]
    yield "To fix", [refusal["advice"]]
    if (fit := refusal.get("cpus_that_fit")) is None:
        return
    if fit * 1000 >= refusal["millicpus"]:
        verdict = "It fits now, and should pass when kubelet tries again."
    elif fit:
        verdict = f"The most that fits now is {counted(fit, 'CPU')}."
    else:
        verdict = "No smaller number of exclusive CPUs fits now."
    yield "Room", [verdict, free_blocks(refusal["largest_free_block"])]
