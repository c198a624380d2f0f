"""Shows the books in kubectl: pods' conditions and annotations, Events, and the node's label.

A step is only queued. Each pod that it touched is then compared with what the server has, so
nothing is written twice, and what an outage held up is written in its latest form.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from nri_plugin.allocation.events import Cause, ContainerRef, Event, Kind
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.engine.engine import Engine
from nri_plugin.kube import notes
from nri_plugin.kube.agenda import Agenda
from nri_plugin.kube.known_pod import KnownPod
from nri_plugin.kube.pods import Pods
from nri_plugin.kube.verdict import State, Verdict, judge, patience, standing_by
from nri_plugin.kube.writer import Writer, shown_on

SETTLE_S = 0.5
"""From a change to its write, so that changes that come together cost one."""
RECHECK_S = 2.0
"""How often a pod that is not plainly pinned is looked at: refusals lapse without a step's word."""
LABEL_RECHECK_S = 600.0
MAX_HELD = 64
"""How many different events of one pod wait for it to be known, or looked at."""

_QUEUE_S = 0.02
_NODE = ""
"""The key of the node among the pods' uids."""
_STEADY = (State.PINNED, State.INIT_ONLY, State.NOT_REQUESTED)


class _Held(NamedTuple):
    event: Event
    times: int
    old_news: bool
    """It may only repeat what the pod already shows."""


@dataclass(slots=True)
class _Progress:
    """How far the server has been told of one pod."""

    held: dict[Hashable, _Held] = field(default_factory=dict)
    folder: notes.Folder = field(default_factory=notes.Folder)
    wanted: tuple[Hashable, float] | None = None
    """The headline of a verdict that is not written yet, and since when it has held."""
    written: tuple[Verdict, Verdict | None] | None = None
    """Our latest write and what it replaced, until the watch shows a change."""


class Publisher:
    """Keeps the API server in line with the books, behind the replies."""

    def __init__(self, engine: Engine, pods: Pods, writer: Writer) -> None:
        self._engine, self._pods, self._writer = engine, pods, writer
        self._progress: dict[str, _Progress] = {}
        self._node_events = notes.Folder()
        self._reviews = Agenda("pods' conditions", self._review)
        self._events = Agenda("Events", self._write_event)
        self._label = Agenda("the node's label", self._write_label)
        self._era = 0, False
        """The number of Synchronizes and whether we stand by. A change concerns every pod."""
        self._steps: list[tuple[tuple[int, bool], Outcome]] = []
        """Those that have not been looked into yet, each with its era."""
        engine.subscribe(self._queue_step)
        pods.subscribe(self._note_pod)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for agenda in (self._reviews, self._events, self._label):
                group.create_task(agenda.run())

    def _queue_step(self, outcome: Outcome) -> None:
        era = self._engine.health.connections, self._engine.mode.standby
        if outcome.events or outcome.records or outcome.ended or era != self._era:
            if not self._steps:
                asyncio.get_running_loop().call_later(_QUEUE_S, self._take_steps)
            self._steps.append((era, outcome))

    def _take_steps(self) -> None:
        steps, self._steps = self._steps, []
        for era, outcome in steps:
            self._note_step(era, outcome)

    def _note_step(self, era: tuple[int, bool], outcome: Outcome) -> None:
        before, self._era = self._era, era
        if new_era := before != self._era:
            self._label.add(_NODE)
            for uid in self._pods.known:
                self._reviews.add(uid, SETTLE_S)
        for uid in (*outcome.records, *(each.uid for each in outcome.ended)):
            self._reviews.add(uid, SETTLE_S)
        for event in filter(notes.is_worth_telling, outcome.events):
            if isinstance(event.subject, ContainerRef):
                old = event.reason == Cause.RESTARTED or (new_era and event.kind is Kind.DEGRADED)
                self._hold(event.subject.uid, event, old_news=old)
            else:
                self._node_events.add(notes.note_of(event), event.time)
                self._events.add(_NODE, SETTLE_S)

    def _hold(self, uid: str, event: Event, *, old_news: bool) -> None:
        held, key = self._progress_of(uid).held, notes.likeness(event)
        before = held.pop(key, None)
        held[key] = _Held(event, before.times + 1 if before else 1, old_news)
        if len(held) > MAX_HELD:
            del held[next(iter(held))]
        self._reviews.add(uid, SETTLE_S)

    def _note_pod(self, uid: str) -> None:
        progress, known = self._progress.get(uid), self._pods.known.get(uid)
        if progress and progress.written and not (known and shown_on(known) == progress.written[1]):
            progress.written = None
        self._reviews.add(uid, SETTLE_S)

    def _progress_of(self, uid: str) -> _Progress:
        return self._progress.get(uid) or self._progress.setdefault(uid, _Progress())

    async def _review(self, uid: str) -> None:
        """Pass on the pod's events, and write its verdict if the server has another."""
        self._take_steps()  # The books must not be ahead of the events.
        known = self._pods.known.get(uid)
        if known is None:
            if uid not in self._engine.books.pods:
                self._progress.pop(uid, None)
            return
        progress = self._progress.get(uid)
        shown = progress.written[0] if progress and progress.written else shown_on(known)
        wanted = self._verdict(uid, known, shown)
        if progress and progress.held:
            self._release(uid, progress, shown, wanted)
        if wanted is None or wanted == shown:
            if progress:
                progress.wanted = None
            return
        progress, now = self._progress_of(uid), time.monotonic()
        if not progress.wanted or progress.wanted[0] != wanted.headline:
            progress.wanted = wanted.headline, now
        if (wait := progress.wanted[1] + patience(shown, wanted) - now) > 0:
            self._reviews.add(uid, wait)
            return
        replaced = shown_on(known)
        if not await self._writer.show(known, wanted, shown):
            return
        progress.wanted = None
        if (latest := self._pods.known.get(uid)) and shown_on(latest) == replaced:
            progress.written = wanted, replaced
        if known.gated and (note := notes.note_of_closed_gate(wanted)):
            progress.folder.add(note, time.time())
            self._events.add(uid)

    def _verdict(self, uid: str, known: KnownPod, shown: Verdict | None) -> Verdict | None:
        """Return what the pod should show, or None to leave it as it is."""
        books, mode = self._engine.books, self._engine.mode
        expected = known.gated or shown is not None
        if known.finished or known.deleting:
            return None
        if mode.standby:
            return standing_by(shown) if expected else None
        pod, wanted = books.pods.get(uid), None
        if pod and mode.enforcing:
            wanted = judge(books, pod, known.shape, expected=expected)
        # No step tells of a sandbox outside the Guaranteed class, or of a lapsed refusal.
        if (wanted and wanted.reason not in _STEADY) or (known.gated and not pod):
            self._reviews.add(uid, RECHECK_S)
        return wanted

    def _release(
        self, uid: str, progress: _Progress, shown: Verdict | None, wanted: Verdict | None
    ) -> None:
        """Turn held events into notes. Those of pinning wait until the pod has started whole."""
        changed = wanted is not None and not (shown and shown.headline == wanted.headline)
        starting = (
            wanted is not None and not wanted.exclusive and wanted.reason != State.RUNS_SHARED
        )
        pinned = []
        for key, (event, times, old_news) in list(progress.held.items()):
            if event.kind is Kind.ALLOCATED and starting:
                continue
            del progress.held[key]
            if old_news and not changed:
                continue
            if event.kind is Kind.ALLOCATED:
                pinned.append(event)
            else:
                progress.folder.add(notes.note_of(event), event.time, times)
        if pinned:
            note = notes.note_of_pinning(self._engine.books.rules.machine, pinned)
            progress.folder.add(note, pinned[-1].time)
        self._events.add(uid)

    async def _write_event(self, uid: str) -> None:
        known, progress = self._pods.known.get(uid), self._progress.get(uid)
        if uid == _NODE:
            folder = self._node_events
        elif known and progress:
            folder = progress.folder
        else:
            return
        if not (upcoming := folder.next_write()):
            return
        series, due = upcoming
        if due <= time.monotonic():
            count = series.count
            await self._writer.record(uid, known, series)
            folder.wrote(series, count, time.monotonic())
        self._events.add(uid, max(0, due - time.monotonic()))

    async def _write_label(self, _: str) -> None:
        mode = self._engine.mode
        if mode.standby or mode.enforcing:
            await self._writer.label(active=mode.enforcing)
        self._label.add(_NODE, LABEL_RECHECK_S)
