"""The self-check: audits what the kernel enforces, and notices what the runtime never reported."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.missed import (
    catch_missed_events,
    catch_node_changes,
    may_have_missed_events,
)
from nri_plugin.allocation.reconcile import catch_up
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.workload import Qos
from nri_plugin.daemon.unknown_cgroups import UnknownCgroups
from nri_plugin.enforcement.actuator import Drift
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.mode import Mode
from nri_plugin.errors import Trouble
from nri_plugin.pacing import paced
from nri_plugin.topology.cpuset import EMPTY, CpuSet

INTERVAL_S = 3.0

_OTHERS_IN_A_ROUND = 50
"""Of the pods that are not Guaranteed. Their parent keeps them off exclusive CPUs."""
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
        self._turns: list[str] = []
        self._repairs: dict[tuple[str, Cause], tuple[int, int]] = {}
        """How often each setting has been repaired, and in which round last."""
        self._overlap, self._overlapping = EMPTY, Trouble()

    async def run_round(self, rest: float) -> None:
        """Check one cgroup at a time, giving way to replies for `rest` seconds in between."""
        engine, books = self._engine, self._engine.books
        if engine.mode is not Mode.ACTIVE:
            return
        self._round += 1
        oldest = self._round - _FORGIVEN_AFTER
        self._repairs = {key: each for key, each in self._repairs.items() if each[1] > oldest}
        engine.step(catch_node_changes)
        overlap, unknown = self._audit(None), await self._unknown.in_unknown_pods(rest)
        async for pod in paced(self._due(books), rest):
            if self._has(books, pod) and may_have_missed_events(books, pod):
                engine.step(partial(catch_missed_events, pod=pod))
            async for container in paced(list(pod.containers.values()), rest):
                if self._is_current(books) and books.containers.get(container.spec.id) is container:
                    overlap |= self._audit(container)
            if self._has(books, pod):
                overlap |= self._audit(pod)
            if pod.spec.qos is Qos.GUARANTEED:
                unknown |= await self._unknown.in_pod(pod.spec.cgroup, pod.spec.sandbox, rest)
        if self._is_current(books):
            engine.step(catch_up)
            self._unknown.ask_about(unknown)
            self._report_overlap(overlap)
            engine.health.last_check = books.probe.wall_time()

    def _due(self, books: Books) -> list[Pod]:
        """List every Guaranteed pod, and those of the others whose turn it is."""
        due = [pod for pod in books.pods.values() if pod.spec.qos is Qos.GUARANTEED]
        self._turns = self._turns or [
            uid for uid, pod in books.pods.items() if pod.spec.qos is not Qos.GUARANTEED
        ]
        now, self._turns = self._turns[:_OTHERS_IN_A_ROUND], self._turns[_OTHERS_IN_A_ROUND:]
        return due + [books.pods[uid] for uid in now if uid in books.pods]

    def _has(self, books: Books, pod: Pod) -> bool:
        return self._is_current(books) and books.pods.get(pod.spec.uid) is pod

    def _is_current(self, books: Books) -> bool:
        """Whether the round can go on: a Synchronize may have replaced the books meanwhile."""
        return self._engine.books is books and self._engine.mode is Mode.ACTIVE

    def _audit(self, subject: Pod | Container | None) -> CpuSet:
        """Repair the subject and count that. Return the CPUs on which it broke exclusivity."""
        repaired, overlap = self._engine.audit(subject)
        for drift in repaired:
            self._engine.step(partial(self._count, drift=drift))
        return overlap

    def _report_overlap(self, overlap: CpuSet) -> None:
        """Publish the overlap, and log it once if it outlasts a round's repairs."""
        self._engine.health.overlapping_cpus = len(overlap)
        lasting, self._overlap = overlap & self._overlap, overlap
        if lasting and self._overlapping.begins("overlap"):
            log.warning(
                "exclusive containers can meet others on CPUs %s. Check that the shared pool has "
                "a CPU online, and the cpusets above and beside the pods' cgroups",
                lasting,
            )
        elif not overlap and self._overlapping.ends():
            log.info("exclusive containers have their CPUs to themselves again")

    def _count(self, books: Books, drift: Drift) -> None:
        where, cause, wrong = drift
        before, _round = self._repairs.get((where, cause), (0, 0))
        self._repairs[where, cause] = before + 1, self._round
        books.report(Kind.DRIFT_REPAIRED, cause, where, wrong, repeats=before)
        if before + 1 == _PERSISTENT:
            log.warning(
                "something keeps undoing our setting on %s (%s). Look for another CPU "
                "manager, tuned, or a systemd drop-in. Repairs go on, counted but not logged",
                where if where.startswith("/") else f"the cgroup {where}",
                wrong,
            )
