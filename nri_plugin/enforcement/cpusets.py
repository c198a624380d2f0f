"""Makes the cgroups' cpusets and quotas say what the books say, writing only what has changed.

Files are written on the spot. Properties go to systemd in the background, and a reply that must
not overtake them waits at a *barrier*. When systemd is slow or away, the files are written directly
and the properties follow once it gets to them. For the pods that only follow the pool, of which
there can be hundreds, that is always the order: see `followers.py`.

A container's own cgroup never gets a property. It is watched instead, and written again whenever
systemd or runc has written over it.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.settings import Setting, pool_settings
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.targets import Targets
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.audit import Audit, ReturnedQuotas
from nri_plugin.enforcement.followers import Followers
from nri_plugin.enforcement.overlap import Overlap
from nri_plugin.enforcement.undo import clear_cpusets
from nri_plugin.enforcement.writes import Writes, WriteState
from nri_plugin.errors import Trouble
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.inotify import WriteWatch
from nri_plugin.host.store import Stored
from nri_plugin.host.systemd import Systemd, Unreachable, properties
from nri_plugin.topology.cpuset import CpuSet

PATIENCE_S = 0.4
"""How long systemd has before the files are written without it."""

_BATCH = 8
"""Calls in flight. They cannot be called back, whereas a later value replaces one that is due."""
_WATCHED = (b"cpuset.cpus", b"cpuset.mems", b"cpu.max")

log = logging.getLogger(__name__)


class Cpusets(Actuator):
    """The actuator that moves CPUs from one cgroup to another."""

    def __init__(self, cgroups: Cgroups, systemd: Systemd) -> None:
        self._cgroups, self._systemd = cgroups, systemd
        self._others: Sequence[Actuator] = ()
        self._writes = Writes()
        self._followers = Followers(cgroups, systemd, self._writes)
        self._targets = Targets()
        self._books: Books | None = None
        self._changed: dict[str, None] = {}
        """The pods whose targets lag the books, until the next push."""
        self._pushed_for: object = None
        """What the last push took from the books, other than the pods."""
        self._sender: asyncio.Task[None] | None = None
        self._answered = asyncio.Event()
        self._sender_began = self._batch_began = 0.0
        self._unreachable, self._unwritable, self._unwatchable = Trouble(), Trouble(), Trouble()
        self._watch: WriteWatch | None = None
        self._watched_for_now: set[str] = set()
        """The bypassed slices, over which a reload writes the properties that systemd still has."""
        self._quotas = ReturnedQuotas()
        self._way_logged = False

    def watch_files(self) -> None:
        """From now on, put back at once a setting that systemd lacks and has written over."""
        self._followers.watch_files()
        self._watch = WriteWatch(self._cgroups.mount, _WATCHED, self._put_back)

    def surround_with(
        self, others: Sequence[Actuator], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        """Have these release before each move and claim after it. `defer` runs work later."""
        self._others, self._followers.defer = others, defer

    def configure(self, config: Config, rules: Rules) -> None:
        self._pushed_for = None

    def start_over(self, books: Books) -> None:
        self.stop()
        self._books = books

    def stop(self) -> None:
        self._books, self._targets, self._changed = None, Targets(), {}
        self._pushed_for = None
        self._writes.invalidate_all()
        self._quotas = ReturnedQuotas()
        self._followers.forget_all()
        if self._watch:
            self._watch.clear()

    def follow(self, books: Books, outcome: Outcome) -> None:
        self._changed |= dict.fromkeys(outcome.records)
        for path, only_quota in outcome.overwrites:
            if only_quota:
                self._writes.invalidate_quota(path)
                self._quotas.excuse(path)
            else:
                self._writes.invalidate(path)

    def audit(self, books: Books, pod: Pod | None) -> Iterable[Drift]:
        audit = self._look(books)
        if pod is None:
            return audit.of_roots()
        return self._quotas.without_resizes(pod, audit.of_maintained(pod.spec.cgroup))

    def audit_container(self, books: Books, container: Container) -> Iterable[Drift]:
        return self._look(books).of_container(container)

    def audit_cgroup(self, books: Books, path: str) -> Iterable[Drift]:
        return self._look(books).of_maintained(path)

    def maintains(self, path: str) -> bool:
        return path in self._targets.settings

    def has_applied(self, path: str) -> bool:
        """Whether the cgroup has been given its setting, and no write of ours is still to come."""
        return self._writes.state(path) is WriteState.APPLIED

    def overlap(self, books: Books, subject: Pod | Container | None) -> CpuSet:
        """Return the CPUs on which the subject breaks exclusivity. None stands for the roots."""
        if self._changed:
            self.push()
        overlap = Overlap(books, self._cgroups, self._writes)
        if isinstance(subject, Container):
            return overlap.of_container(subject)
        return overlap.of_pod(subject) if subject else overlap.of_roots()

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        return await clear_cpusets(self._cgroups, self._systemd, stored, for_good=for_good)

    def is_in_line_with(self, books: Books) -> bool:
        """Whether a push would find nothing to do, as after most steps."""
        if self._changed or self._writes.due or self._pushed_for != _whole_node(books):
            return False
        # kubelet may have made these since.
        return all(path in self._writes.applied for path in pool_settings(books))

    def push(self) -> None:
        """Start on whatever is due."""
        self._find_due()
        if self._sender:
            if time.monotonic() > self._sender_began + PATIENCE_S:
                self._bypass_systemd()
        elif any(map(self._systemd.manages, self._writes.due)):
            self._sender_began = time.monotonic()
            self._sender = asyncio.create_task(self._send())
        else:
            self._release_others()
            for path, change in self._take_due().items():
                self._write(path, change)
                self._log_way(path)
            self._let_others_claim()

    async def barrier(self, limit: float) -> None:
        """Return once the kernel enforces every step so far, within about `limit` seconds."""
        if self._changed:
            self.push()
        # The time counts from when systemd was asked, so a slow one delays only one reply.
        patience, writes = min(limit / 2, PATIENCE_S), self._writes
        if self._sender:
            left = self._sender_began + patience - time.monotonic()
            await asyncio.wait([self._sender], timeout=max(left, 0))
        await self._followers.wait_if_overtaken(patience)
        if self._sender or self._followers.overtaken:
            self._bypass_systemd()
            if not writes.in_flight.keys().isdisjoint(writes.due):
                # systemd is about to write older values over these.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._batch_began + patience - time.monotonic()):
                        await self._answered.wait()
                self._bypass_systemd()

    async def close(self) -> None:
        await self.barrier(2 * PATIENCE_S)
        if self._sender:
            self._sender.cancel()
        await self._followers.close(PATIENCE_S)
        await self._systemd.close()

    def _look(self, books: Books) -> Audit:
        if self._changed:
            self.push()
        return Audit(books, self._cgroups, self._targets, self._writes, self._repair)

    def _put_back(self, path: str) -> None:
        for drift in self._look(self._books).of_maintained(path) if self._books else ():
            log.debug("wrote %s again: %s", path, drift.wrong)

    def _repair(self, path: str, setting: Setting) -> None:
        """Put a setting in force now, whatever we thought was there."""
        self._write(path, setting)
        if self._systemd.manages(path):
            whole = self._targets.settings.get(path, setting)
            self._writes.owe(path, whole._replace(cpus=whole.cpus or setting.cpus))
            self.push()

    def _find_due(self) -> None:
        if self._books:
            changed, self._changed = self._changed, {}
            self._pushed_for = _whole_node(self._books)
            revision = self._targets.revise(self._books, changed)
            for actuator in self._others:
                actuator.revise(self._books, revision)
            self._targets.accept(revision)
            for path in revision.dropped:
                self._writes.invalidate(path)
                self._quotas.excuse(path)
                self._followers.forget(path)
                if self._watch:
                    self._watch.remove(path)
            for path, setting in revision.settings.items():
                self._writes.want(path, setting)
            if revision.followers:
                self._release_others()
                self._followers.move(revision.followers)

    def _take_due(self) -> dict[str, Setting]:
        paths = self._writes.next_due(_BATCH, self._systemd.manages)
        changes = self._writes.take(paths, self._cgroups.exists)
        for path in changes:
            if path not in self._targets.settings:  # It was a repair, and is not maintained.
                self._writes.invalidate(path)
        return changes

    async def _send(self) -> None:
        writes = self._writes
        overdue = asyncio.get_running_loop().call_later(PATIENCE_S, self._bypass_systemd)
        try:
            while writes.due:
                self._release_others()
                await self._send_batch()
            writes.bypassed.clear()
            self._let_others_claim()
        except Unreachable as error:
            if self._unreachable.begins("unreachable"):
                log.warning("cannot reach systemd, so writing cgroup files directly: %s", error)
            self._bypass_systemd()
            for path in writes.in_flight:
                writes.owe(path, self._targets.settings.get(path))
        finally:
            overdue.cancel()
            self._sender, writes.in_flight = None, {}
            while self._watch and self._watched_for_now:
                self._watch.remove(self._watched_for_now.pop())
            self._answered.set()

    async def _send_batch(self) -> None:
        writes = self._writes
        changes = writes.in_flight = self._take_due()
        self._batch_began = time.monotonic()
        self._answered.clear()
        units = {p: properties(change) for p, change in changes.items() if self._systemd.manages(p)}
        errors = await self._systemd.set(list(units.items()))
        writes.in_flight = {}
        for path, change in changes.items():
            if path in errors or path not in units:
                self._write(path, change)
        if writes.bypassed:
            # systemd has written over these; and if it was slow, it may have reloaded them all.
            slow = time.monotonic() > self._batch_began + PATIENCE_S
            for path in list(writes.bypassed) if slow else changes:
                writes.bypassed.pop(path, None)
            self._bypass_systemd()
        self._answered.set()
        if units and self._unreachable.ends():
            log.info("systemd answers again")

    def _bypass_systemd(self) -> None:
        """Write the files of everything that is due or in flight."""
        writes = self._writes
        self._release_others()
        for path in writes.in_flight | writes.due:
            setting = writes.due.get(path) or self._targets.settings.get(path)
            may_be_undone = path in writes.in_flight and path in writes.due
            may_be_undone |= self._followers.may_overwrite(path)
            needed = may_be_undone or writes.bypassed.get(path) != setting
            if setting and needed and self._cgroups.exists(path):
                if self._sender and self._systemd.manages(path):
                    self._watched_for_now.add(path)
                    self._keep_watch(path)
                self._write(path, setting)
                writes.bypassed[path] = setting
                if path in writes.due:
                    writes.owe(path, setting)  # The files no longer say what was applied.
        self._let_others_claim()

    def _keep_watch(self, path: str) -> None:
        if self._watch and path in self._targets.settings:
            try:
                self._watch.add(path)
            except OSError as error:
                if self._cgroups.exists(path) and self._unwatchable.begins(str(error)):
                    log.error("only the self-check can repair %s: inotify says %s", path, error)

    def _write(self, path: str, setting: Setting) -> None:
        if path.endswith(".scope") and not self._systemd.manages(path):
            self._keep_watch(path)
        try:
            self._cgroups.write(path, setting)
        except OSError as error:
            # The self-check will find it wrong, try again and count it.
            if self._cgroups.exists(path) and self._unwritable.begins(str(error)):
                log.error("cannot write to the cgroup %s: %s", path, error)

    def _log_way(self, written: str) -> None:
        if not (self._way_logged or written.endswith(".scope")):
            self._way_logged = True
            log.info("setting cgroups by writing their files")

    def _release_others(self) -> None:
        for actuator in self._others:
            actuator.release()

    def _let_others_claim(self) -> None:
        self._release_others()  # What is wanted may have changed while systemd worked.
        for actuator in self._others:
            actuator.claim()
        self._followers.widen()


def _whole_node(books: Books) -> object:
    return books.pool, books.taken, books.roots
