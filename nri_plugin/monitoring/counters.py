"""What only counting can know: events, alignment achieved, and how long replies took."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict

from nri_plugin.allocation.events import Cause, Event, Kind
from nri_plugin.nri.messages import EVENTS
from nri_plugin.placement.alignment import BOUNDARIES, alignment
from nri_plugin.placement.request import Reason
from nri_plugin.topology.machine import Machine

BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 2.0)
"""Seconds. The last is where NRI gives up on a reply."""

_METHODS = ("Configure", "Synchronize", "StateChange", *EVENTS.values())
_PLACED = frozenset({Kind.ALLOCATED, Kind.GROWN, Kind.SHRUNK, Kind.PINNED_LATE})
_FOUND = (Cause.SYNCHRONIZED, Cause.MISSED)
_CHANGED = (Cause.ROOM, Cause.OFFLINE, Cause.OVERLAP)
_ADMISSION = [reason for reason in Reason if reason not in (Reason.MUST_KEEP, Reason.NOTICE)]

REASONS = {
    Kind.ALLOCATED: (Cause.CREATED, Cause.RESTARTED),
    Kind.RELEASED: (Cause.STOPPED, *_FOUND),
    Kind.GROWN: (Cause.RESIZED,),
    Kind.SHRUNK: (Cause.RESIZED,),
    Kind.REFUSED: _ADMISSION,
    Kind.RESIZE_REFUSED: tuple(Reason),
    Kind.RESIZE_ABANDONED: (Cause.UNCONFIRMED,),
    Kind.NOTICE_GIVEN: (Cause.RESIZED,),
    Kind.NOTICE_WITHDRAWN: (Cause.REVERTED,),
    Kind.KEEP_SET: (Cause.REQUESTED,),
    Kind.RECOVERED: _FOUND,
    Kind.PINNED_LATE: (*_FOUND, *_CHANGED),
    Kind.DEGRADED: (*_ADMISSION, Reason.NOTICE, Cause.RESERVED, Cause.POD_LEVEL),
    Kind.HINT_MISSING: (Reason.DEVICES_UNKNOWN,),
    Kind.DRIFT_REPAIRED: (Cause.CPUSET, Cause.QUOTA, Cause.PARTITION),
}
"""These start at 0, since `increase` cannot see the first step of a series that is new."""


class Histogram:
    __slots__ = ("counts", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        """For each bucket alone, not cumulative."""
        self.seconds = 0.0


class Counters:
    def __init__(self) -> None:
        self.events: Counter[tuple[str, str]] = Counter(
            {(kind, reason): 0 for kind, reasons in REASONS.items() for reason in reasons}
        )
        self.alignments = {(each, aligned): 0 for each in BOUNDARIES for aligned in (True, False)}
        self.durations = defaultdict(Histogram, {method: Histogram() for method in _METHODS})

    def count_reply(self, method: str, seconds: float) -> None:
        histogram = self.durations[method]
        histogram.counts[bisect_left(BUCKETS, seconds)] += 1
        histogram.seconds += seconds

    def count_alignment(self, event: Event, machine: Machine) -> None:
        if event.kind in _PLACED and event.cpus:
            for boundary, span in alignment(machine, event.cpus).items():
                self.alignments[boundary, span.spans <= span.needs] += 1
