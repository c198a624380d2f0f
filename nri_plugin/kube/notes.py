"""Words the books' events as Kubernetes Events, and folds their repeats. Pure."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nri_plugin.allocation.events import Cause, ContainerRef, Event, Kind
from nri_plugin.kube.verdict import State, Verdict, joined, placed
from nri_plugin.placement.request import Reason
from nri_plugin.topology.machine import Machine
from nri_plugin.wording import sentence

MAX_MESSAGE = 1024
MAX_SERIES = 16
"""How many different Events of one object are remembered."""
FIRST_GAP_S, LONGEST_GAP_S = 60.0, 600.0
"""Between the writes of one Event's count. The gap doubles."""
BURST, REFILL_S = 25, 60.0
"""One object gets so many writes at once, and then one in so many seconds."""

_NORMAL = {
    Kind.ALLOCATED: "CPUsPinned",
    Kind.GROWN: "CPUsResized",
    Kind.SHRUNK: "CPUsResized",
    Kind.NOTICE_GIVEN: "CPUShrinkAnnounced",
    Kind.NOTICE_WITHDRAWN: "CPUShrinkWithdrawn",
}
_WARNING = {
    Kind.REFUSED: "CPUsRefused",
    Kind.RESIZE_REFUSED: "CPUResizeRefused",
    Kind.RESIZE_ABANDONED: "CPUResizeAbandoned",
    Kind.PINNED_LATE: "CPUsPinnedLate",
    Kind.RELEASED: "CPUsLost",
    Kind.DEGRADED: "CPUsDegraded",
    Kind.HINT_MISSING: "DevicesUnknown",
    Kind.DRIFT_REPAIRED: "CPUSettingRepaired",
}


class Note(NamedTuple):
    """What one Kubernetes Event says."""

    reason: str
    warning: bool
    message: str
    likeness: Hashable = None
    """Notes with the same reason and likeness are repeats, whatever figures their messages have."""


def is_worth_telling(event: Event) -> bool:
    if event.kind is Kind.RELEASED:
        return event.reason != Cause.STOPPED
    if event.kind is Kind.RESIZE_REFUSED:
        return event.reason != Reason.NOTICE  # The notice has an Event of its own.
    return event.kind in _NORMAL or event.kind in _WARNING


def likeness(event: Event) -> Hashable:
    subject = event.subject
    # A pod waits as a whole, so kubelet has each of its app containers refused for the same cause.
    of_pod = event.kind is Kind.REFUSED
    container = subject.container if isinstance(subject, ContainerRef) and not of_pod else ""
    return event.kind, event.reason, container, event.cpus


def note_of(event: Event) -> Note:
    subject = event.subject
    name = subject.container if isinstance(subject, ContainerRef) else subject
    text = f"{name}: {sentence(event.kind, event.reason, str(event.cpus), event.message)}"
    reason = _WARNING.get(event.kind) or _NORMAL[event.kind]
    return Note(reason, event.kind in _WARNING, joined([text], MAX_MESSAGE), likeness(event))


def note_of_pinning(machine: Machine, events: Sequence[Event]) -> Note:
    """Return one note for all of a pod's containers, so that their number costs no writes."""
    cpus = {e.subject.container: e.cpus for e in events if isinstance(e.subject, ContainerRef)}
    parts = (f"{name}: {placed(machine, own)}" for name, own in cpus.items())
    message = joined(parts, MAX_MESSAGE)
    return Note(_NORMAL[Kind.ALLOCATED], False, message, message)


def note_of_closed_gate(verdict: Verdict) -> Note | None:
    """Return the warning for a readiness gate that stays closed, if no other Event says why."""
    if verdict.exclusive or verdict.reason not in (State.NOT_REQUESTED, State.STANDBY):
        return None
    message = f"its readiness gate nri-cpuset/Exclusive keeps the pod unready: {verdict.message}"
    return Note("CPUGateClosed", True, message, verdict.reason)


@dataclass(slots=True)
class Series:
    """One Kubernetes Event, with its repeats."""

    note: Note
    first: float
    last: float
    """Both in seconds since the epoch."""
    count: int = 0
    name: str = ""
    written: int = 0
    """The count that the server has."""
    due: float = 0.0
    """The earliest time for its next write, on the steady clock."""
    gap: float = FIRST_GAP_S


class Folder:
    """Keeps the latest Events of one object, and says when each may be written."""

    def __init__(self) -> None:
        self._series: dict[Hashable, Series] = {}
        self._spent_until = -math.inf
        """When the object will have its whole burst again."""

    def add(self, note: Note, time: float, count: int = 1) -> None:
        key = note.reason, note.likeness
        series = self._series[key] = self._series.pop(key, Series(note, time, time))
        series.note, series.last = note, time
        series.count += count
        if len(self._series) > MAX_SERIES:
            del self._series[next(iter(self._series))]

    def next_write(self) -> tuple[Series, float] | None:
        """Return the Event to write next and the earliest time for that, if there is one."""
        unwritten = (each for each in self._series.values() if each.count > each.written)
        series = min(unwritten, key=lambda each: each.due, default=None)
        allowed = self._spent_until - (BURST - 1) * REFILL_S
        return (series, max(series.due, allowed)) if series else None

    def wrote(self, series: Series, count: int, now: float) -> None:
        series.written, series.due = count, now + series.gap
        series.gap = min(2 * series.gap, LONGEST_GAP_S)
        self._spent_until = max(self._spent_until, now) + REFILL_S
