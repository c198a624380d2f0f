"""The result of `noise`, as `--json` shows it."""

from __future__ import annotations

from typing import Any

from nri_plugin.noise.facts import Boot, Subject
from nri_plugin.noise.remedies import Change, Remedy, remedy_for
from nri_plugin.noise.sources import Source, Sources


def report(subject: Subject, boot: Boot, sources: Sources) -> dict[str, Any]:
    """List the sources, each with the id of its remedy, and then those remedies."""
    remedies: dict[str, Remedy] = {}

    def row(source: Source, **more: int) -> dict[str, Any]:
        remedy = remedy_for(source.cause, subject, boot)
        remedies[remedy.id] = remedy
        return {"name": source.name, "count": source.count, **more, "remedy": remedy.id}

    return {
        "threads": sources.own_threads,
        "interrupts": [row(each) for each in sources.interrupts],
        "softirqs": [row(each) for each in sources.softirqs],
        "involuntary_switches": [row(each) for each in sources.involuntary_switches],
        "tasks": [row(each, allowed=each.allowed, seen=each.seen) for each in sources.tasks],
        "remedies": [
            each._asdict()
            for change in Change
            for each in remedies.values()
            if each.change is change
        ],
    }
