"""Names, sizes, ages and events, as logs and terminals show them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

from nri_plugin.placement.quantity import format_millicpus

LEVEL_NAMES = {"core": "core", "l3": "L3 cache", "numa_node": "NUMA node", "socket": "socket"}

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_PHRASES = {
    "allocated": "allocated {}",
    "released": "released {}",
    "grown": "grown to {}",
    "shrunk": "shrunk to {}",
    "resize_abandoned": "resize abandoned, stays on {}",
    "notice_withdrawn": "notice withdrawn, stays on {}",
    "keep_set": "must-keep set changed",
    "recovered": "recovered on {}",
    "pinned_late": "pinned late to {}",
}


def printable(text: str) -> str:
    """Control characters, line breaks and direction overrides appear as escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def sentence(kind: str, reason: str, cpus: str, message: str) -> str:
    """What happened in an event, such as `grown to CPUs 2-5 (Resized): was on 2-3`."""
    phrase = _PHRASES.get(kind) or kind.replace("_", " ")
    happened = phrase.replace("{}", f"CPUs {cpus}" if cpus else "the shared pool")
    return f"{happened} ({reason}): {message}" if message else f"{happened} ({reason})"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(things: Iterable[object], most: int = 10) -> str:
    """List the first few things, and count the rest."""
    texts = list(map(str, things))
    rest = len(texts) - most
    return ", ".join(texts[:most]) + (f" and {rest} more" if rest > 0 else "")


def free_blocks(largest: Mapping[str, int]) -> str:
    each = ", ".join(f"{LEVEL_NAMES[level]} {cpus}" for level, cpus in largest.items())
    return f"Most free CPUs in one: {each}"


def cpu_request(millicpus: int) -> str:
    return format_millicpus(millicpus) if millicpus else "-"


def duration(seconds: float) -> str:
    """Write seconds in the largest unit that fits, as kubectl shows an age."""
    return next((f"{int(seconds // n)}{unit}" for unit, n in _UNITS if seconds >= n), "0s")


def event_line(event: Mapping[str, Any], *, with_subject: bool) -> str:
    def clock(seconds: float) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))

    line = sentence(event["kind"], event["reason"], event["cpus"], event["message"])
    if with_subject:
        line = f"{event['subject']}: {line}"
    if event["count"] > 1:
        line += f" [{event['count']} times since {clock(event['time'])}]"
    return f"{clock(event['last'])}  {printable(line)}"
