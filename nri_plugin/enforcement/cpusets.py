"""Makes the cgroups say what the books say, writing only what has changed.

Files are written on the spot. Properties go to systemd in the background, and a reply that must
not overtake them waits at a *barrier*. When systemd is slow or away, the files are written directly
and the properties follow once it gets to them.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.targets import Targets
from nri_plugin.config.schema import HostIsolation
from nri_plugin.enforcement.partitions import Partitions
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.systemd import Systemd, Unreachable, properties
from nri_plugin.topology.cpuset import EMPTY

PATIENCE_S = 0.4
"""How long systemd has before the files are written without it."""

_BATCH = 8
"""Calls in flight. They cannot be called back, whereas a later value replaces one that is due."""
_NOTHING = Setting()

log = logging.getLogger(__name__)


class Enforcer:
    def __init__(self, cgroups: Cgroups, systemd: Systemd, books: Books) -> None:
        self._cgroups, self._systemd = cgroups, systemd
        self.partitions = Partitions(cgroups)
        self._sender: asyncio.Task[None] | None = None
        self._in_flight: dict[str, Setting] = {}
        self._answered = asyncio.Event()
        self._sender_began = self._batch_began = 0.0
        self._unreachable = False
        self._last_write_error = ""
        self.start_over(books)

    def start_over(self, books: Books) -> None:
        """Assume nothing of the cgroups."""
        self.targets = Targets(books)
        self._applied: dict[str, Setting] = {}
        self._due: dict[str, Setting] = {}
        self._written: dict[str, Setting] = {}
        """In the files, while the property is still due or in flight."""
        self._shrink_due = self._grow_due = True
        self.partitions.discover(books.roots)

    def invalidate_quota(self, path: str) -> None:
        """Set it again at the next revision of its target."""
        if applied := self._applied.get(path):
            self._applied[path] = Setting(applied.cpus, applied.mems)
        self._written.pop(path, None)

    def invalidate(self, path: str) -> None:
        """Set all of it again at the next revision of its target."""
        for table in (self._applied, self._due, self._written):
            table.pop(path, None)

    def is_settled(self, path: str) -> bool:
        """Whether its files should by now say what is wanted."""
        return path in self._written or (path not in self._due and path not in self._in_flight)

    def has_applied(self, path: str) -> bool:
        return path in self._applied or path in self._written

    def repair(self, path: str, setting: Setting) -> None:
        """Put a setting in force now, whatever we thought was there."""
        self._write(path, setting)
        if self._systemd.manages(path):
            self._applied.pop(path, None)
            whole = self.targets.settings.get(path, setting)
            self._due[path] = whole._replace(cpus=whole.cpus or setting.cpus)
            self.push()

    def push(self) -> None:
        """Start on whatever is due."""
        self._find_due()
        if self._sender:
            if time.monotonic() > self._sender_began + PATIENCE_S:
                self._write_outstanding()
        elif any(map(self._systemd.manages, self._due)):
            self._sender_began = time.monotonic()
            self._sender = asyncio.create_task(self._send())
        elif self._due or self._grow_due:
            self._shrink_partitions()
            for path, change in self._take_due().items():
                self._write(path, change)
            self._grow_partitions()

    @property
    def busy(self) -> bool:
        return self._sender is not None

    async def barrier(self, limit: float) -> None:
        """Return once the kernel enforces all that was pushed, within about `limit` seconds."""
        # Counted from when systemd was asked, so that only one reply has to find it slow.
        patience = min(limit / 2, PATIENCE_S)
        if self._sender:
            left = self._sender_began + patience - time.monotonic()
            await asyncio.wait([self._sender], timeout=max(left, 0))
        if self._sender:
            self._write_outstanding()
            if not self._in_flight.keys().isdisjoint(self._due):
                # systemd is about to write older values over these.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._batch_began + patience - time.monotonic()):
                        await self._answered.wait()
                self._write_outstanding()

    async def close(self) -> None:
        await self.barrier(2 * PATIENCE_S)
        if self._sender:
            self._sender.cancel()
        await self._systemd.close()

    def _find_due(self) -> None:
        revision = self.targets.revise(partitioned=self.partitions.level is not HostIsolation.NONE)
        if revision.repartitioned:
            self._shrink_due = self._grow_due = True
        for path in revision.dropped:
            self.invalidate(path)
        for path, setting in revision.settings.items():
            if self._written.get(path, setting) != setting:
                del self._written[path]
            if self._applied.get(path) != setting:
                self._due[path] = setting
            else:
                self._due.pop(path, None)

    def _take_due(self, most: int | None = None) -> dict[str, Setting]:
        """What has to change on each of the first `most` cgroups."""
        changes = {}
        for path in sorted(self._due, key=self._turn)[:most]:
            setting, before = self._due.pop(path), self._applied.pop(path, _NOTHING)
            # systemd would invent a slice that does not exist, and leave its drop-in behind.
            in_doubt = before is _NOTHING or self._systemd.manages(path)
            if in_doubt and not self._cgroups.exists(path):
                continue
            if path in self.targets.settings:
                self._applied[path] = setting
            change = Setting(
                EMPTY if setting.cpus.mask == before.cpus.mask else setting.cpus,
                EMPTY if setting.mems.mask == before.mems.mask else setting.mems,
                0 if setting.quota == before.quota else setting.quota,
                setting.period,
            )
            if change.cpus.mask or change.mems.mask or change.quota:
                changes[path] = change
        return changes

    def _turn(self, path: str) -> int:
        """Cgroups that only give CPUs up go first, and those that only take them last."""
        old, new = self._applied.get(path, _NOTHING).cpus.mask, self._due[path].cpus.mask
        return 0 if not (old and new & ~old) else 1 if old & ~new else 2

    async def _send(self) -> None:
        overdue = asyncio.get_running_loop().call_later(PATIENCE_S, self._write_outstanding)
        try:
            while self._due:
                self._shrink_partitions()
                await self._send_batch()
            self._written.clear()
            self._grow_partitions()
        except Unreachable as error:
            if not self._unreachable:
                self._unreachable = True
                log.warning("cannot reach systemd, so writing cgroup files directly: %s", error)
            self._write_outstanding()
            for path in self._in_flight:  # They are owed again, at the next push.
                self._applied.pop(path, None)
                if path in self.targets.settings:
                    self._due[path] = self.targets.settings[path]
        finally:
            overdue.cancel()
            self._sender, self._in_flight = None, {}
            self._answered.set()

    async def _send_batch(self) -> None:
        changes = self._in_flight = self._take_due(_BATCH)
        self._batch_began = time.monotonic()
        self._answered.clear()
        units = {p: properties(change) for p, change in changes.items() if self._systemd.manages(p)}
        errors = await self._systemd.set(list(units.items()))
        self._in_flight = {}
        for path, change in changes.items():
            if path in errors or path not in units:
                self._write(path, change)
        if self._written:
            # systemd has written over these; and if it was slow, it may have reloaded them all.
            slow = time.monotonic() > self._batch_began + PATIENCE_S
            for path in list(self._written) if slow else changes:
                self._written.pop(path, None)
            self._write_outstanding()
        self._answered.set()
        if self._unreachable and units:
            self._unreachable = False
            log.info("systemd answers again")

    def _write_outstanding(self) -> None:
        self._shrink_partitions()
        for path in self._in_flight | self._due:
            setting = self._due.get(path) or self.targets.settings.get(path)
            may_be_undone = path in self._in_flight and path in self._due
            needed = may_be_undone or self._written.get(path) != setting
            if setting and needed and self._cgroups.exists(path):
                self._write(path, setting)
                self._written[path] = setting
                if path in self._due:
                    self._applied.pop(path, None)  # The files no longer say that.
        self._grow_partitions()

    def _write(self, path: str, setting: Setting) -> None:
        try:
            self._cgroups.write(path, setting)
        except OSError as error:
            # The self-check will find it wrong, try again and count it.
            if self._cgroups.exists(path) and self._last_write_error != str(error):
                self._last_write_error = str(error)
                log.error("cannot write to the cgroup %s: %s", path, error)

    def _shrink_partitions(self) -> None:
        if self._shrink_due and self.partitions.in_use:
            self.partitions.shrink(self.targets.partitions)
        self._shrink_due = False

    def _grow_partitions(self) -> None:
        self._shrink_partitions()  # What is wanted may have changed while systemd worked.
        if self._grow_due and self.partitions.in_use:
            self.partitions.grow(self.targets.partitions)
        self._grow_due = False
