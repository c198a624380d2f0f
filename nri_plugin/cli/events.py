"""`nri-cpuset events`."""

from __future__ import annotations

import json
import sys
import time
from functools import partial
from pathlib import Path

import click

from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.cli.asking import Answer, find_run_dir, polled
from nri_plugin.cli.options import config_option, echo_json, echo_warning, json_option
from nri_plugin.control.client import ask
from nri_plugin.errors import UserError
from nri_plugin.monitoring.history import MAX_EVENTS
from nri_plugin.parsing import parse_duration
from nri_plugin.placement.request import Reason
from nri_plugin.wording import event_line

_POLL_S = 0.25


def _start_time(context: click.Context, parameter: click.Parameter, age: str | None) -> float:
    if age is None:
        return 0
    try:
        return time.time() - parse_duration(age, "90s, 10m or 1h30m")
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _latest(run_dir: Path, query: Answer, limit: int) -> Answer:
    """Fetch the latest `limit` events, a page at a time from the newest back."""
    answer = page = ask(run_dir, "events", query=query | {"limit": min(limit, MAX_EVENTS)})
    while len(page["events"]) == MAX_EVENTS and (missing := limit - len(answer["events"])):
        window = {"limit": min(missing, MAX_EVENTS), "older_than": page["events"][0]["id"]}
        page = ask(run_dir, "events", query=query | window | {"before": answer["cursor"]})
        # An event that is repeated meanwhile moves, and can bring others round again.
        known = {event["id"] for event in answer["events"]}
        older = [event for event in page["events"] if event["id"] not in known]
        answer = answer | {"events": older + answer["events"], "complete": page["complete"]}
    return answer


@click.command()
@click.argument("subject", metavar="[NS[/POD[/CONTAINER]]]", default="")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice([kind.value for kind in Kind], case_sensitive=False),
    metavar="KIND",
    help=f"Only this kind; may be repeated. One of: {', '.join(Kind)}.",
)
@click.option(
    "--reason",
    "reasons",
    multiple=True,
    type=click.Choice([each.value for each in (*Reason, *Cause)], case_sensitive=False),
    metavar="REASON",
    help="Only this reason, such as NotEnoughCPUs; may be repeated.",
)
@click.option("--since", metavar="AGE", callback=_start_time, help="No older than this, as 10m.")
@click.option(
    "--limit",
    "-n",
    default=100,
    show_default=True,
    type=click.IntRange(min=1),
    metavar="N",
    help="Only the latest N.",
)
@click.option("--follow", "-f", is_flag=True, help="Then print new ones; with --json, one a line.")
@config_option
@json_option
def events(
    subject: str,
    kinds: tuple[str, ...],
    reasons: tuple[str, ...],
    since: float,
    limit: int,
    follow: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Show what happened, oldest first. Repeats are folded into one event.

    \b
    Example:
      sudo nri-cpuset events default/db --since 1h
      sudo nri-cpuset events --kind refused --kind resize_refused --follow
    """
    run_dir = find_run_dir(config_path)
    filters = {"subject": subject.strip("/ "), "kinds": kinds, "reasons": reasons}
    after, complaint = 0, ""

    def question() -> Answer:
        if after:  # Without `since`, which would hide new events once the clock is set back.
            return _latest(run_dir, filters | {"after": after}, sys.maxsize)
        return _latest(run_dir, filters | {"since": since}, limit)

    for answer in polled(question, _POLL_S) if follow else [question()]:
        if isinstance(answer, UserError):
            if complaint != (complaint := str(answer)):
                click.echo(f"Waiting: {complaint}", err=True)
            continue
        if not answer["complete"]:
            echo_warning("older events are on a disk that cannot be read")
        after, complaint = answer["cursor"], ""
        if as_json and not follow:
            echo_json(answer["events"])
        elif answer["events"]:
            line = json.dumps if as_json else partial(event_line, with_subject=True)
            click.echo("\n".join(line(event) for event in answer["events"]))
        elif not follow:
            click.echo("No events.", err=True)
