"""Takes events and timings from the replies' path, and logs, keeps and serves them later."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress
from typing import Any

from nri_plugin.allocation.events import Event, Kind
from nri_plugin.control.server import Control
from nri_plugin.engine.engine import Node
from nri_plugin.monitoring.counters import Counters
from nri_plugin.monitoring.history import History
from nri_plugin.monitoring.metrics import render_metrics
from nri_plugin.monitoring.web import Web
from nri_plugin.pacing import paced
from nri_plugin.wording import sentence

MAX_WAITING_EVENTS = 20_000
"""Far above the largest Synchronize. Beyond it the oldest are only counted."""

_RECORD_DELAY_S = 0.02
_LISTEN_WITHIN_S = 0.5
_WARNINGS = frozenset(
    {
        Kind.REFUSED,
        Kind.RESIZE_REFUSED,
        Kind.RESIZE_ABANDONED,
        Kind.PINNED_LATE,
        Kind.DEGRADED,
        Kind.HINT_MISSING,
        Kind.DRIFT_REPAIRED,
    }
)

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._counters = Counters()
        self.observe = self._counters.count_reply
        self._history = History(node.config.state_dir)
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING_EVENTS)
        self._arrived = asyncio.Event()
        self._scraping = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    def record(self, events: Sequence[Event]) -> None:
        counts = self._counters.events
        for event in events:
            counts[event.kind, event.reason] += 1
        self._waiting.extend(events)
        self._arrived.set()

    async def start(self) -> None:
        node = self._node
        self._spawn(self._keep_recording())
        self._spawn(self._history.keep_saving())
        self._spawn(Control(node, self._history, self._record_waiting).run())
        if address := node.config.metrics_address:
            web = Web(node.health, self._scrape)
            self._spawn(web.run(*address))
            # Whoever sees us registered may expect the port to be open.
            with suppress(TimeoutError):
                await asyncio.wait_for(web.tried.wait(), _LISTEN_WITHIN_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._record_waiting()
        await self._history.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("a part of monitoring has stopped", exc_info=error)

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(report)

    async def _scrape(self) -> bytes:
        async with self._scraping:
            await self._record_waiting()
            return await render_metrics(self._node, self._counters, self._history)

    async def _keep_recording(self) -> None:
        while await self._arrived.wait():
            await asyncio.sleep(_RECORD_DELAY_S)
            self._arrived.clear()
            await self._record_waiting()

    async def _record_waiting(self) -> None:
        # No rest: this has to keep up with the runtime, however fast that goes.
        async for event in paced(self._take_waiting()):
            self._counters.count_alignment(event, self._node.books.rules.machine)
            if entry := self._history.add(event):
                happened = sentence(entry.kind, entry.reason, entry.cpus, entry.message)
                level = logging.WARNING if event.kind in _WARNINGS else logging.INFO
                log.log(level, "%s: %s", entry.subject, happened)

    def _take_waiting(self) -> Iterator[Event]:
        """Those that wait now, less any that another caller takes meanwhile."""
        for _ in range(len(self._waiting)):
            if self._waiting:
                yield self._waiting.popleft()
