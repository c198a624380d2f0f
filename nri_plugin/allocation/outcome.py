"""What one step in the books has changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nri_plugin.allocation.books import Books, Overwrite
from nri_plugin.allocation.conditions import report_conditions
from nri_plugin.allocation.events import Event
from nri_plugin.allocation.records import PodRecord
from nri_plugin.allocation.settings import Update, take_updates
from nri_plugin.allocation.workload import PodSpec


class Outcome(NamedTuple):
    """All that the store, the actuators, the subscribers and the reply need to know of a step."""

    records: Mapping[str, PodRecord | None]
    """By uid, each Guaranteed pod that has changed or ended. None if it has nothing to store."""
    roots: frozenset[str]
    """The cgroups above all pods."""
    ended: tuple[PodSpec, ...]
    deleted: tuple[str, ...]
    """The uids of pods that will not come back, as an ended one may after a reboot."""
    overwrites: tuple[Overwrite, ...]
    updates: tuple[Update, ...]
    """Changes to containers' specs, which the reply has to carry."""
    events: tuple[Event, ...]


def conclude(books: Books, *, with_updates: bool) -> Outcome:
    """End the open step, and return its outcome."""
    try:
        for container in books.changes.containers:
            report_conditions(books, container)
        updates = take_updates(books) if with_updates else ()
    finally:
        changes = books.end_step()
    records = {uid: _record(books, uid) for uid in changes.pods}
    return Outcome(
        records,
        books.roots,
        tuple(changes.ended),
        tuple(changes.deleted),
        tuple(changes.overwrites),
        updates,
        tuple(changes.events),
    )


def _record(books: Books, uid: str) -> PodRecord | None:
    if expected := books.expected.get(uid):
        return PodRecord.of(expected, expected=True)
    pod = books.pods.get(uid)
    return PodRecord.of(pod) if pod and (pod.claims or pod.inits) else None
