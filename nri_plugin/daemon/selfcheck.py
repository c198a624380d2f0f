"""The self-check: audits what the kernel enforces, and notices what the runtime never reported."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.missed import catch_missed_events, may_have_missed_events
from nri_plugin.allocation.reconcile import catch_up
from nri_plugin.allocation.workload import Qos
from nri_plugin.daemon.unknown_cgroups import UnknownCgroups
from nri_plugin.enforcement.actuator import Drift
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.mode import Mode
from nri_plugin.pacing import paced
from nri_plugin.topology.cpuset import CpuSet

INTERVAL_S = 3.0

_PERSISTENT = 3
"""Repairs of one setting after which something must be undoing it."""
_FORGIVEN_AFTER = 100
"""Rounds without a repair after which a setting's count starts again."""

log = logging.getLogger(__name__)


class SelfCheck:
    """Runs rounds, and remembers between them which settings keep being undone."""

    def __init__(self, engine: Engine, resynchronize: Callable[[str], bool]) -> None:
        self._engine = engine
        self._unknown = UnknownCgroups(engine, resynchronize)
        self._round = 0
        self._repairs: dict[tuple[str, Cause], tuple[int, int]] = {}
        """How often each setting has been repaired, and in which round last."""

    async def run_round(self, rest: float) -> None:
        """Check one pod at a time, giving way to replies for `rest` seconds in between."""
        engine, books = self._engine, self._engine.books
        if engine.mode is not Mode.ACTIVE:
            return
        self._round += 1
        oldest = self._round - _FORGIVEN_AFTER
        self._repairs = {key: each for key, each in self._repairs.items() if each[1] > oldest}
        engine.step(Books.find_roots)
        overlaps = [self._report(engine.audit(None))]
        unknown = self._unknown.in_unknown_pods()
        async for pod in paced(list(books.pods.values()), rest):
            if not self._is_current(books):
                return
            if books.pods.get(pod.spec.uid) is pod and may_have_missed_events(books, pod):
                engine.step(partial(catch_missed_events, pod=pod))
            if books.pods.get(pod.spec.uid) is pod:
                overlaps.append(self._report(engine.audit(pod)))
                if pod.spec.qos is Qos.GUARANTEED:
                    unknown |= self._unknown.in_pod(pod)
        if self._is_current(books):
            engine.step(catch_up)
            self._unknown.ask_about(unknown)
            engine.health.overlapping_cpus = len(CpuSet.union(overlaps))
            engine.health.last_check = books.probe.now()

    def _is_current(self, books: Books) -> bool:
        """Whether the round can go on: a Synchronize may have replaced the books meanwhile."""
        return self._engine.books is books and self._engine.mode is Mode.ACTIVE

    def _report(self, found: Sequence[Drift]) -> CpuSet:
        """Count these repairs, and return the exclusive CPUs that were open to others."""
        for drift in found:
            self._engine.step(partial(self._count, drift=drift))
        return CpuSet.union(drift.overlap for drift in found)

    def _count(self, books: Books, drift: Drift) -> None:
        where, cause, wrong, _ = drift
        before, _round = self._repairs.get((where, cause), (0, 0))
        self._repairs[where, cause] = before + 1, self._round
        books.report(Kind.DRIFT_REPAIRED, cause, where, wrong, repeats=before)
        if before + 1 == _PERSISTENT:
            log.warning(
                "something keeps undoing our setting on the cgroup %s (%s). Look for another CPU "
                "manager, tuned, or a systemd drop-in. Repairs go on, counted but not logged",
                where,
                wrong,
            )
