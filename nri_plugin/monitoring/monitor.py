"""Takes events and timings from the replies' path, and logs, keeps and serves them later."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from nri_plugin.allocation.events import Event, Kind
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.engine.engine import Engine
from nri_plugin.monitoring.counters import Counters
from nri_plugin.monitoring.history import History
from nri_plugin.monitoring.metrics import SnapshotCollector
from nri_plugin.monitoring.web import Web
from nri_plugin.pacing import paced
from nri_plugin.wording import sentence

SCRAPE_GAP_S = 0.1
"""The least time between scrapes. Each holds the loop, and anyone who reaches the port may ask."""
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
    """The subscriber that turns events into log lines, history and metrics."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.history = History(engine.config.state_dir)
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(SnapshotCollector(engine.snapshot, self.history))
        self._counters = Counters(self._registry)
        self.observe = self._counters.count_reply
        self._waiting: deque[Event] = deque()
        self._arrived = asyncio.Event()
        self._scraping = asyncio.Lock()
        self._last_scrape = 0.0
        self._tasks: list[asyncio.Task[None]] = []
        engine.subscribe(self._queue_events)

    def _queue_events(self, outcome: Outcome) -> None:
        if outcome.events:
            self._waiting.extend(outcome.events)
            while len(self._waiting) > MAX_WAITING_EVENTS:
                self._counters.count_event(self._waiting.popleft())
            self._arrived.set()

    async def start(self) -> None:
        self._spawn(self._keep_recording())
        self._spawn(self.history.keep_saving())
        if address := self._engine.config.metrics_address:
            web = Web(lambda: self._engine.mode, self._scrape)
            self._spawn(web.run(*address))
            # Whoever sees us registered may expect the port to be open.
            with suppress(TimeoutError):
                await asyncio.wait_for(web.tried.wait(), _LISTEN_WITHIN_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.record_waiting()
        await self.history.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("a part of monitoring has stopped", exc_info=error)

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(report)

    async def _scrape(self) -> bytes:
        async with self._scraping:
            await asyncio.sleep(self._last_scrape + SCRAPE_GAP_S - time.monotonic())
            await self.record_waiting()
            self._last_scrape = time.monotonic()
            return generate_latest(self._registry)

    async def _keep_recording(self) -> None:
        while await self._arrived.wait():
            await asyncio.sleep(_RECORD_DELAY_S)
            self._arrived.clear()
            await self.record_waiting()

    async def record_waiting(self) -> None:
        """Count, keep and log the events that have been queued."""
        # No rest: this has to keep up with the runtime, however fast that goes.
        async for event in paced(self._take_waiting()):
            self._counters.count_event(event)
            self._counters.count_alignment(event, self._engine.books.rules.machine)
            if entry := self.history.add(event):
                happened = sentence(entry.kind, entry.reason, entry.cpus, entry.message)
                level = logging.WARNING if event.kind in _WARNINGS else logging.INFO
                log.log(level, "%s: %s", entry.subject, happened)

    def _take_waiting(self) -> Iterator[Event]:
        """Yield the events that wait now, less any that another caller takes meanwhile."""
        for _ in range(len(self._waiting)):
            if self._waiting:
                yield self._waiting.popleft()
