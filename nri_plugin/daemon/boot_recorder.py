"""Keeps the record that outlives a reboot, behind the replies."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nri_plugin.allocation.last_boot import as_expected, worth_remembering
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.records import PodRecord
from nri_plugin.errors import Trouble
from nri_plugin.host.boot_record import read_boot_record, write_boot_record

GATHER_S = 0.2
FORGET_AFTER_S = 30.0
"""How long the mere end of pods waits to be written. At a shutdown they all end."""

_DISK_PATIENCE_S = 1.0

log = logging.getLogger(__name__)


async def expected_pods(state_dir: Path) -> dict[str, PodRecord]:
    """Return the records with which a store begins after a boot."""
    try:
        async with asyncio.timeout(_DISK_PATIENCE_S):
            pods = await asyncio.to_thread(read_boot_record, state_dir)
    except (OSError, ValueError) as error:
        log.warning("pods may get other CPUs than before the boot: %r in %s", error, state_dir)
        return {}
    return as_expected(pods, time.monotonic())


class BootRecorder:
    """The subscriber that writes which CPUs each container has."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._changes: dict[str, PodRecord | None] = {}
        self._pods: dict[str, PodRecord] = {}
        self._written: Mapping[str, PodRecord] | None = None
        self._changed = asyncio.Event()
        self._trouble = Trouble()

    def note(self, outcome: Outcome) -> None:
        if outcome.records:
            self._changes |= outcome.records
            self._changed.set()
            # While the disk hangs, nothing else takes these.
            if len(self._changes) > 2 * len(self._pods) + 1000:
                self._take_changes()

    async def run(self) -> None:
        await self._changed.wait()
        while True:
            await asyncio.sleep(GATHER_S)
            if self._has_news():
                await self._write()
            try:
                behind = self._pods != self._written
                await asyncio.wait_for(self._changed.wait(), FORGET_AFTER_S if behind else None)
            except TimeoutError:
                await self._write()

    async def close(self) -> None:
        if (self._changes or self._pods) and self._has_news():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._write(), _DISK_PATIENCE_S)

    def _has_news(self) -> bool:
        self._changed.clear()
        self._take_changes()
        written = self._written or {}
        return any(written.get(uid) != record for uid, record in self._pods.items())

    def _take_changes(self) -> None:
        for uid, record in self._changes.items():
            self._pods.pop(uid, None)
            if kept := record and worth_remembering(record):
                self._pods[uid] = kept
        self._changes = {}

    async def _write(self) -> None:
        pods = dict(self._pods)
        try:
            await asyncio.to_thread(write_boot_record, self._state_dir, pods)
        except OSError as error:
            if self._trouble.begins(str(error.strerror)):
                log.error("cannot record the CPUs for after a reboot: %s", error)
        else:
            self._written = pods
            self._trouble.ends()
