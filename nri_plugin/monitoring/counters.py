"""What only counting can know: events, alignment achieved, and how long replies took."""

from __future__ import annotations

from functools import partial
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from nri_plugin.allocation.events import Cause, Event, Kind
from nri_plugin.nri.messages import EVENTS
from nri_plugin.placement.alignment import BOUNDARIES, alignment
from nri_plugin.placement.request import Reason
from nri_plugin.topology.machine import Machine

NAMESPACE = "nri_cpuset"
BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 2.0)
"""Seconds. The last is where NRI gives up on a reply."""

_METHODS = ("Configure", "Synchronize", *EVENTS.values())
_PLACED = frozenset({Kind.ALLOCATED, Kind.GROWN, Kind.SHRUNK, Kind.PINNED_LATE})
_FOUND = (Cause.SYNCHRONIZED, Cause.MISSED)
_CHANGED = (Cause.ROOM, Cause.OFFLINE, Cause.OVERLAP)
_ADMISSION = [reason for reason in Reason if reason not in (Reason.MUST_KEEP, Reason.NOTICE)]

REASONS = {
    Kind.ALLOCATED: (Cause.CREATED, Cause.RESTARTED),
    Kind.RELEASED: (Cause.STOPPED, Cause.POD_LEVEL, *_FOUND),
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
    Kind.DEGRADED: (
        *_ADMISSION,
        Reason.NOTICE,
        Cause.RESERVED,
        Cause.POD_LEVEL,
        Cause.OFFLINE,
        Cause.UNMET,
        Cause.MANAGED,
    ),
    Kind.HINT_MISSING: (Reason.DEVICES_UNKNOWN,),
    Kind.DRIFT_REPAIRED: (
        Cause.CPUSET,
        Cause.QUOTA,
        Cause.PARTITION,
        Cause.WEIGHT,
        Cause.DROP_IN,
        Cause.INTERRUPTS,
        Cause.UNBOUND_WORK,
        Cause.POWER,
    ),
}
"""These start at 0, since `increase` cannot see the first step of a series that is new."""


class Counters:
    """The metrics that are counted as things happen, rather than read from a snapshot."""

    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        counter = partial(Counter, namespace=NAMESPACE, registry=registry)
        self._events = counter(
            "allocation_events", "Allocation events, repeats included.", ("event", "reason")
        )
        self._alignments = counter(
            "alignments",
            "Placements, by whether they span as few groups as their size needs.",
            ("boundary", "aligned"),
        )
        self._repairs = counter(
            "drift_repairs", "Settings that the self-check found wrong and put back."
        )
        self._durations = Histogram(
            "request_duration_seconds",
            "Time from reading an NRI request to writing its reply.",
            ("method",),
            namespace=NAMESPACE,
            registry=registry,
            buckets=BUCKETS,
        )
        for kind, reasons in REASONS.items():
            for reason in reasons:
                self._events.labels(kind, reason)
        for boundary, aligned in product(BOUNDARIES, ("true", "false")):
            self._alignments.labels(boundary, aligned)
        for method in _METHODS:
            self._durations.labels(method)

    def count_reply(self, method: str, seconds: float) -> None:
        self._durations.labels(method).observe(seconds)

    def count_event(self, event: Event) -> None:
        self._events.labels(event.kind, event.reason).inc()
        if event.kind is Kind.DRIFT_REPAIRED:
            self._repairs.inc()

    def count_alignment(self, event: Event, machine: Machine) -> None:
        if event.kind in _PLACED and event.cpus:
            for boundary, span in alignment(machine, event.cpus).items():
                self._alignments.labels(boundary, str(span.spans <= span.needs).lower()).inc()
