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
FORGET_AFTER_S = 900.0
"""How long a pod stays in the file after its end, unless it is deleted. A shutdown ends all."""

_DISK_PATIENCE_S = 1.0
_RETRY_S = 60.0
_MOST_ENDED = 500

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
        self._live: dict[str, PodRecord] = {}
        self._ended: dict[str, tuple[PodRecord, float]] = {}
        """With the time of each one's end, the latest last."""
        self._written: Mapping[str, PodRecord] | None = None
        self._changed = asyncio.Event()
        self._trouble = Trouble()

    def note(self, outcome: Outcome) -> None:
        for uid, record in outcome.records.items():
            if record:
                self._live[uid] = record
                self._ended.pop(uid, None)
            elif last := self._live.pop(uid, None):
                self._ended[uid] = last, time.monotonic()
        for uid in outcome.deleted:
            self._ended.pop(uid, None)
        while len(self._ended) > _MOST_ENDED:
            del self._ended[next(iter(self._ended))]
        if outcome.records or outcome.deleted:
            self._changed.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                waits = self._ended or self._trouble
                await asyncio.wait_for(self._changed.wait(), _RETRY_S if waits else None)
            await asyncio.sleep(GATHER_S)
            await self._write_if_changed()

    async def close(self) -> None:
        if self._changed.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._write_if_changed(), _DISK_PATIENCE_S)

    async def _write_if_changed(self) -> None:
        self._changed.clear()
        oldest = time.monotonic() - FORGET_AFTER_S
        self._ended = {uid: each for uid, each in self._ended.items() if each[1] > oldest}
        # Of two that name one CPU, the earlier in the file gets it.
        records = self._live | {uid: record for uid, (record, _) in reversed(self._ended.items())}
        pods = {uid: kept for uid, each in records.items() if (kept := worth_remembering(each))}
        if pods == self._written:
            return
        try:
            await asyncio.to_thread(write_boot_record, self._state_dir, pods)
        except OSError as error:
            if self._trouble.begins(str(error.strerror)):
                log.error("cannot record the CPUs for after a reboot: %s", error)
        except asyncio.CancelledError:
            self._changed.set()  # So that `close` sees it through.
            raise
        else:
            self._written = pods
            self._trouble.ends()
