"""Makes the cgroups say what the books say, writing only what has changed.

Files are written on the spot. Properties go to systemd in the background, and a reply that must
not overtake them waits at a *barrier*. When systemd is slow or away, the files are written directly
and the properties follow once it gets to them.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.targets import Targets
from nri_plugin.config import HostIsolation
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.partitions import Partitions
from nri_plugin.host.systemd import Systemd, Unreachable, properties
from nri_plugin.topology.cpuset import EMPTY

PATIENCE_S = 0.8
"""How long systemd has before the files are written without it."""

_NOTHING = Setting()
_Changes = list[tuple[str, Setting]]

log = logging.getLogger(__name__)


class Enforcer:
    def __init__(self, cgroups: Cgroups, systemd: Systemd, books: Books) -> None:
        self._cgroups, self._systemd = cgroups, systemd
        self.partitions = Partitions(cgroups)
        self._sender: asyncio.Task[None] | None = None
        self._in_flight: dict[str, Setting] = {}
        self._sent_at = 0.0
        self._complaint = ""
        self.start_over(books)

    def start_over(self, books: Books) -> None:
        """Assume nothing of the cgroups."""
        self.targets = Targets(books)
        self._applied: dict[str, Setting] = {}
        self._due: dict[str, Setting] = {}
        self._written: dict[str, Setting] = {}
        """In the files, while the property is still due or in flight."""
        self._partitions_due = True
        self.partitions.discover(books.roots)

    def distrust_quota(self, path: str) -> None:
        """Set it again at the next revision of its target."""
        if applied := self._applied.get(path):
            self._applied[path] = Setting(applied.cpus, applied.mems)
        self._written.pop(path, None)

    def distrust(self, path: str) -> None:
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
            if time.monotonic() > self._sent_at + PATIENCE_S:
                self._write_outstanding()
        elif self._due or self._partitions_due:
            if any(map(self._systemd.manages, self._due)):
                self._sent_at = time.monotonic()
                self._sender = asyncio.create_task(self._send())
            else:
                self._shrink_partitions()
                for path, change in self._take_due():
                    self._write(path, change)
                self._grow_partitions()

    @property
    def busy(self) -> bool:
        return self._sender is not None

    async def barrier(self, limit: float) -> None:
        """Return once the kernel enforces all that was pushed, within about `limit` seconds."""
        if self._sender:
            # Once systemd has been found hanging, later replies need not find it out again.
            left = self._sent_at + min(limit, PATIENCE_S) - time.monotonic()
            await asyncio.wait([self._sender], timeout=max(left, 0))
        if self._sender:
            self._write_outstanding()

    async def close(self) -> None:
        await self.barrier(PATIENCE_S)
        if self._sender:
            self._sender.cancel()
        await self._systemd.close()

    def _find_due(self) -> None:
        revision = self.targets.revise(partitioned=self.partitions.level is not HostIsolation.NONE)
        self._partitions_due |= revision.repartitioned
        for path in revision.dropped:
            self.distrust(path)
        for path, setting in revision.settings.items():
            if self._written.get(path, setting) != setting:
                del self._written[path]
            if self._applied.get(path) != setting:
                self._due[path] = setting
            else:
                self._due.pop(path, None)

    def _take_due(self) -> _Changes:
        """The changes: those that only give CPUs up first, and those that only take them last."""
        giving: _Changes = []
        swapping: _Changes = []
        taking: _Changes = []
        due, self._due = self._due, {}
        for path, setting in due.items():
            before = self._applied.pop(path, _NOTHING)
            # systemd would invent a slice that does not exist, and leave its drop-in behind.
            in_doubt = before is _NOTHING or self._systemd.manages(path)
            if in_doubt and not self._cgroups.exists(path):
                continue
            if path in self.targets.settings:
                self._applied[path] = setting
            old, new = before.cpus.mask, setting.cpus.mask
            change = Setting(
                EMPTY if new == old else setting.cpus,
                EMPTY if setting.mems.mask == before.mems.mask else setting.mems,
                0 if setting.quota == before.quota else setting.quota,
                setting.period,
            )
            if change.cpus.mask or change.mems.mask or change.quota:
                rank = giving if not (old and new & ~old) else swapping if old & ~new else taking
                rank.append((path, change))
        return giving + swapping + taking

    async def _send(self) -> None:
        try:
            while self._due or self._partitions_due:
                self._shrink_partitions()
                changes = self._take_due()
                self._in_flight, self._sent_at = dict(changes), time.monotonic()
                units = [
                    (p, properties(change)) for p, change in changes if self._systemd.manages(p)
                ]
                overdue = asyncio.get_running_loop().call_later(PATIENCE_S, self._write_outstanding)
                try:
                    errors = await self._systemd.set(units)
                finally:
                    overdue.cancel()
                self._written.clear()
                for path, change in changes:
                    if path in errors or not self._systemd.manages(path):
                        self._write(path, change)
                if not self._due:
                    self._grow_partitions()
                if self._complaint and units:
                    log.info("systemd answers again")
                    self._complaint = ""
        except Unreachable as error:
            if not self._complaint:
                self._complaint = str(error)
                log.warning("cannot reach systemd, so writing cgroup files directly: %s", error)
            self._write_outstanding()
            self._owe(self._in_flight)
        finally:
            self._sender, self._in_flight = None, {}

    def _owe(self, paths: Iterable[str]) -> None:
        """Their properties are still to be set, at the next push."""
        for path in paths:
            self._applied.pop(path, None)
            if path in self.targets.settings:
                self._due[path] = self.targets.settings[path]

    def _write_outstanding(self) -> None:
        self._shrink_partitions()
        for path in self._in_flight | self._due:
            setting = self._due.get(path) or self.targets.settings.get(path)
            if setting and self._written.get(path) != setting and self._cgroups.exists(path):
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
            if self._cgroups.exists(path) and self._complaint != str(error):
                self._complaint = str(error)
                log.error("cannot write to the cgroup %s: %s", path, error)

    def _shrink_partitions(self) -> None:
        if self._partitions_due and self.partitions.in_use:
            self.partitions.shrink(self.targets.partitions)

    def _grow_partitions(self) -> None:
        if self._partitions_due and self.partitions.in_use:
            self._shrink_partitions()  # What is wanted may have changed while systemd worked.
            self.partitions.grow(self.targets.partitions)
        self._partitions_due = False
