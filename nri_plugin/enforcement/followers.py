"""Moves the Guaranteed pods that only follow the shared pool, at one write of a file each.

A pool that narrows is written on the spot, and one that widens a few pods at a time. No reply
waits for systemd, which is told afterwards, once for however many moves there have been. Until
then it could write the older pool over a file, so the files are watched. At a reload it reads the
present pool from `follower_drop_ins.py`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice

from nri_plugin.allocation.settings import Setting
from nri_plugin.enforcement.writes import Writes
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.inotify import WriteWatch
from nri_plugin.host.systemd import Systemd, Unreachable, allowed_cpus

_WIDENED_AT_ONCE = 32
_CALLS_AT_ONCE = 4
"""A call that a reply does wait for can be behind this many."""
_AFTER_NARROWING_S = 0.1
"""How long systemd may keep a pool that has exclusive CPUs in it. A burst's moves share a call."""
_AFTER_WIDENING_S = 2.0
"""A pool that is too narrow harms nobody, and a container that restarts soon narrows it again."""


class Followers:
    """Works through the `widening` and `lagging` tables of `Writes`."""

    def __init__(self, cgroups: Cgroups, systemd: Systemd, writes: Writes) -> None:
        self._cgroups, self._systemd, self._writes = cgroups, systemd, writes
        self.defer: Callable[[Callable[[], None]], None] = lambda work: work()
        self._widening_deferred = False
        self._watch: WriteWatch | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._teller: asyncio.Task[None] | None = None
        self._asked: dict[str, Setting] = {}
        """The calls that systemd has not answered."""
        self._answered, self._asked_at = asyncio.Event(), 0.0

    def watch_files(self) -> None:
        self._watch = WriteWatch(self._cgroups.mount, (b"cpuset.cpus",), self._put_back)

    def forget(self, path: str) -> None:
        if self._watch:
            self._watch.remove(path)

    def forget_all(self) -> None:
        if self._watch:
            self._watch.clear()

    def move(self, settings: Mapping[str, Setting]) -> None:
        """Take CPUs from these cgroups now, and leave those that only gain some to `widen`."""
        writes, narrowing = self._writes, {}
        for path, setting in settings.items():
            # A call that is under way would undo a write, so such a cgroup waits for a newer one.
            if path in self._asked or not (writes.is_at_rest(path) and self._can_watch(path)):
                writes.want(path, setting)
            # A reload may have given it the pool that it was due for.
            elif (writes.widening.get(path) or writes.applied[path]).cpus <= setting.cpus:
                writes.widening[path] = setting
            else:
                narrowing[path] = setting
        self._write(narrowing, _AFTER_NARROWING_S)

    def widen(self) -> None:
        """Give the first few cgroups their wider pool, and the others theirs between replies."""
        widening = self._writes.widening
        if widening and not self._widening_deferred:
            self._write(dict(islice(widening.items(), _WIDENED_AT_ONCE)), _AFTER_WIDENING_S)
            if widening:
                self._widening_deferred = True
                self.defer(self._widen_more)

    def may_overwrite(self, path: str) -> bool:
        """Whether systemd may be about to write an older pool to the cgroup."""
        return path in self._asked

    @property
    def overtaken(self) -> bool:
        """Whether a call is under way for a cgroup that has a newer setting."""
        return not all(map(self._writes.is_at_rest, self._asked))

    async def wait_if_overtaken(self, patience: float) -> None:
        """Wait for such calls, until they are `patience` seconds old."""
        if self.overtaken:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._asked_at + patience):
                    await self._answered.wait()

    async def close(self, limit: float) -> None:
        """Write what is left, and give systemd `limit` seconds to catch up."""
        self._write(dict(self._writes.widening), _AFTER_WIDENING_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                if self._timer:
                    self._timer.cancel()
                if self._teller:
                    await self._teller
                await self._tell()

    def _widen_more(self) -> None:
        self._widening_deferred = False
        self.widen()

    def _can_watch(self, path: str) -> bool:
        try:
            if self._watch and self._systemd.manages(path):
                self._watch.add(path)
        except OSError:
            return False
        return True

    def _write(self, settings: Mapping[str, Setting], tell_within: float) -> None:
        writes = self._writes
        for path, setting in settings.items():
            writes.widening.pop(path, None)
            try:
                self._cgroups.write_cpus(path, setting.cpus)
            except OSError:
                writes.owe(path, setting)  # The usual way reports it, unless the cgroup has gone.
                continue
            writes.applied[path] = setting
            if self._systemd.manages(path):
                writes.lagging.add(path)
        if settings and writes.lagging:
            self._tell_within(tell_within)

    def _put_back(self, path: str) -> None:
        writes = self._writes
        setting = writes.applied[path] if writes.is_at_rest(path) else writes.bypassed.get(path)
        if setting and (path in writes.lagging or path in self._asked):
            with suppress(OSError):
                if not self._cgroups.has_cpus(path, setting.cpus):
                    self._cgroups.write_cpus(path, setting.cpus)

    def _tell_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() <= loop.time() + seconds:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(seconds, self._start_telling)

    def _start_telling(self) -> None:
        self._timer = None
        if self._teller and not self._teller.done():
            self._tell_within(_AFTER_NARROWING_S)
        else:
            self._teller = asyncio.create_task(self._tell())

    async def _tell(self) -> None:
        """Make one call for each cgroup that lags now. A later move has set the timer again."""
        writes, paths = self._writes, sorted(self._writes.lagging)
        try:
            for at in range(0, len(paths), _CALLS_AT_ONCE):
                for path in paths[at : at + _CALLS_AT_ONCE]:
                    # systemd would invent a slice that does not exist.
                    if not self._cgroups.exists(path):
                        writes.lagging.discard(path)
                    elif path in writes.lagging and writes.is_at_rest(path):
                        self._asked[path] = writes.applied[path]
                if self._asked:
                    await self._call()
        except Unreachable:
            self._tell_within(_AFTER_WIDENING_S)

    async def _call(self) -> None:
        writes, asked = self._writes, self._asked
        self._asked_at = asyncio.get_running_loop().time()
        self._answered.clear()
        try:
            await self._systemd.set([(p, [allowed_cpus(each.cpus)]) for p, each in asked.items()])
            writes.lagging -= {p for p, each in asked.items() if writes.applied.get(p) == each}
        finally:
            self._asked = {}
            self._answered.set()
            for path, told in asked.items():
                # systemd may have written over something newer.
                newest = writes.due.get(path) or writes.applied.get(path)
                if newest and (newest != told or not writes.is_at_rest(path)):
                    with suppress(OSError):
                        self._cgroups.write(path, newest)
