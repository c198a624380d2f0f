"""Keeps the host's own settings in line with the annotations that ask for them.

Thousands of interrupts take a while to write, and some writes wait inside the kernel. So a thread
does the work, one *pass* at a time, and only the container that asked waits for it. Every pass
derives all settings from the present grants, so no order of events can leave one wrong.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.state import Pod, Unmet
from nri_plugin.allocation.tuning import (
    HostTargets,
    Tuned,
    host_targets,
    outranked,
    tuned_containers,
)
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.health import HostHealth
from nri_plugin.host.originals import kinds_saved
from nri_plugin.host.store import Stored
from nri_plugin.host.sysfs import read_machine
from nri_plugin.topology.cpuset import CpuSet

if TYPE_CHECKING:
    from nri_plugin.enforcement.tuners import Tuners
    from nri_plugin.enforcement.tuners.tuner import Report

KIND_PREFIX = "tuning-"
"""How the tuners' kinds start in the table of originals."""
INTERRUPTS, IRQBALANCE = "/proc/irq", "/run/irqbalance"

_WATCH_INTERVAL_S = 0.1
# No self-check follows an undo, and an irqbalance before 1.9.4 is deaf for 10 s after a ban.
_UNINSTALL_PATIENCE_S, _STANDBY_PATIENCE_S, _RETRY_S = 15.0, 5.0, 0.5


class Tuning(Actuator):
    """The actuator that runs the tuners. It loads them only once there is work for them."""

    def __init__(self, config: Config, health: HostHealth) -> None:
        self._config, self._health = config, health
        self._books: Books | None = None
        self._tuners: Tuners | None = None
        self._tuned: dict[str, tuple[Tuned, ...]] = {}
        self._awaited: dict[str, asyncio.Task[Report]] = {}
        """By pod, the pass that puts its latest change in force."""
        self._passes: set[asyncio.Task[Report]] = set()
        self._next: asyncio.Task[Report] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._watched = [config.host.ours(name) for name in (INTERRUPTS, IRQBALANCE)]
        self._watcher: asyncio.Task[None] | None = None
        self._has_originals = False
        self._drifts: list[Drift] = []
        self._unmet: list[tuple[str, Unmet]] = []

    def start_over(self, books: Books) -> None:
        self._books, self._tuned, self._awaited = books, {}, {}
        if self._finds_originals():
            self._request_pass()

    def follow(self, books: Books, outcome: Outcome) -> None:
        for uid in outcome.records:
            pod = books.pods.get(uid)
            if (pod and pod.spec.annotations) or uid in self._tuned:
                self._follow_pod(uid, tuned_containers(pod) if pod else ())

    async def settled(self, pod: Pod, limit: float) -> None:
        if (task := self._awaited.get(pod.spec.uid)) and not task.done():
            await asyncio.wait([task], timeout=limit)

    def audit(self, books: Books, pod: Pod | None) -> Iterable[Drift]:
        """Start a pass, and return what those before it have repaired."""
        if pod is not None:
            return ()
        if self._tuned or self._has_originals:
            self._request_pass()
        found, self._drifts = self._drifts, []
        return found

    def unmet(self, books: Books) -> Iterable[tuple[str, Unmet]]:
        return self._unmet

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        self._books, self._tuned, self._awaited = None, {}, {}
        if not (self._tuners or self._passes or self._finds_originals()):
            return []
        patience = _UNINSTALL_PATIENCE_S if for_good else _STANDBY_PATIENCE_S
        deadline, done = time.monotonic() + patience, []
        while True:
            report = await asyncio.shield(self._request_pass())
            done += report.done
            if not report.stuck or time.monotonic() >= deadline:
                return [*dict.fromkeys(done), *report.stuck]
            await asyncio.sleep(_RETRY_S)

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._passes:
            await asyncio.wait(self._passes, timeout=1)

    def _follow_pod(self, uid: str, tuned: tuple[Tuned, ...]) -> None:
        if tuned == self._tuned.get(uid, ()):
            return
        next_pass = self._request_pass()
        if not tuned:
            del self._tuned[uid], self._awaited[uid]
            return
        self._tuned[uid], self._awaited[uid] = tuned, next_pass
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch(self._fingerprint()))

    async def _watch(self, before: object) -> None:
        """Start a pass as soon as an interrupt or an irqbalance comes, which nothing announces."""
        again = False
        while self._tuned:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            present = self._fingerprint()
            # A driver chooses an interrupt's CPUs just after making it, so look twice.
            if again or present != before:
                self._request_pass()
            again, before = present != before, present

    def _fingerprint(self) -> object:
        """Return a value that changes with the watched directories' entries, at a fixed cost."""
        found = []
        for directory in self._watched:
            with suppress(OSError):
                status = directory.stat()
                # proc keeps no times, but counts a link for each directory inside.
                found.append((status.st_nlink, status.st_mtime_ns))
        return found

    def _finds_originals(self) -> bool:
        return any(kind.startswith(KIND_PREFIX) for kind in kinds_saved(self._config.run_dir))

    def _request_pass(self) -> asyncio.Task[Report]:
        """Return a pass that has not begun yet, and so will see every step so far."""
        if self._next is None:
            self._next = asyncio.create_task(self._pass())
            self._passes.add(self._next)
            self._next.add_done_callback(self._passes.discard)
        return self._next

    async def _pass(self) -> Report:
        async with self._one_at_a_time:
            self._next = None
            tuned = chain.from_iterable(self._tuned.values())
            lent = CpuSet.parse(self._health.lent_cpus)
            targets = host_targets(self._books, tuned, lent) if self._books else None
            report = await asyncio.to_thread(self._tune, targets)
            self._drifts += report.drifts
            self._unmet = report.unmet + (outranked(targets) if targets else [])
            self._has_originals = self._finds_originals()
            return report

    def _tune(self, targets: HostTargets | None) -> Report:
        from nri_plugin.enforcement.tuners import Tuners

        self._tuners = self._tuners or Tuners(self._config)
        return self._tuners.run(targets or HostTargets(read_machine(self._config.host_root)))
