"""A queue of things to bring up to date on the API server, with delays and retries."""

from __future__ import annotations

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nri_plugin.errors import Trouble
from nri_plugin.kube.api import ApiFailure
from nri_plugin.pacing import REST_S

PAUSE_S = 1.0
"""After any failure, so that a server in trouble gets one request a second from a queue."""
LONGEST_RETRY_S = 30.0

log = logging.getLogger(__name__)


class Agenda:
    """Works on one key at a time, the one that is due first. A key is on it once at most.

    Each key has its own back-off, so one that the server keeps rejecting does not block the others.
    """

    def __init__(self, subject: str, work: Callable[[str], Awaitable[None]]) -> None:
        self._subject, self._work = subject, work
        self._due: dict[str, float] = {}
        self._retries: dict[str, tuple[float, float]] = {}
        """For each key that has failed, its latest delay and when that ends."""
        self._changed = asyncio.Event()
        self._bug = Trouble()

    def add(self, key: str, delay: float = 0) -> None:
        """Have the key worked on within `delay` seconds, or once its back-off is over."""
        _, not_before = self._retries.get(key, (0, 0))
        due = max(time.monotonic() + delay, not_before)
        if due < self._due.get(key, math.inf):
            self._due[key] = due
            self._changed.set()

    async def run(self) -> None:
        while True:
            key = await self._take()
            try:
                await self._work(key)
            except Exception as error:
                self._failed(key, error)
                await asyncio.sleep(PAUSE_S)
            else:
                self._retries.pop(key, None)
                await asyncio.sleep(REST_S)

    async def _take(self) -> str:
        while True:
            self._changed.clear()
            wait = None
            if self._due:
                key = min(self._due, key=self._due.__getitem__)
                if (wait := self._due[key] - time.monotonic()) <= 0:
                    del self._due[key]
                    return key
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._changed.wait()

    def _failed(self, key: str, error: Exception) -> None:
        before, _ = self._retries.get(key, (PAUSE_S / 2, 0))
        delay = min(2 * before, LONGEST_RETRY_S)
        self._due[key] = time.monotonic() + delay * random.uniform(0.5, 1)
        self._retries[key] = delay, self._due[key]
        # Api reports the server's failures.
        if not isinstance(error, ApiFailure) and self._bug.begins(repr(error)):
            log.error("could not write %s", self._subject, exc_info=error)
