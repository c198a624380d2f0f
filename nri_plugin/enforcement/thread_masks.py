"""Puts back threads' own CPU masks, which Linux before 6.2 erases when their cpuset changes.

The result is that of a newer kernel: a thread runs on the part of its mask that is in the cpuset,
or on the whole cpuset if no part is.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import unit_of
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.state import Claim
from nri_plugin.allocation.workload import Phase
from nri_plugin.enforcement.actuator import Actuator
from nri_plugin.errors import Trouble
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import read_text
from nri_plugin.topology.cpuset import EMPTY, CpuSet

MOST_THREADS = 1024
"""How many pinned threads of one container are put back."""
_SEARCH_S = 0.15
"""How long one step may look for them."""

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Pinned:
    """One container's pinned threads."""

    masks: dict[int, CpuSet] = field(default_factory=dict)
    """What each asked for. It is kept, since a smaller cpuset can hide that a thread is pinned."""
    moving_from: CpuSet = EMPTY
    """The container's CPUs when the masks were read, until they are put back."""
    resizing: bool = False
    """Whether it is the runtime that moves it, and has yet to confirm that."""


class ThreadMasks(Actuator):
    """The actuator that reads masks before an exclusive container moves, and sets them after."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups, self._proc = cgroups, cgroups.host.ours("/proc")
        self._pods: dict[str, dict[str, _Pinned]] = {}
        """By pod, and then by cgroup."""
        self._refused = Trouble()

    def start_over(self, books: Books) -> None:
        self._pods = {uid: own for uid, own in self._pods.items() if uid in books.pods}

    def follow(self, books: Books, outcome: Outcome) -> None:
        deadline = time.monotonic() + _SEARCH_S
        for uid in outcome.records:
            before, pod = self._pods.pop(uid, {}), books.pods.get(uid)
            for claim in pod.claims.values() if pod else ():
                spec = claim.container and claim.container.spec
                if spec and spec.phase is Phase.RUNNING and (claim.cpus or spec.cgroup in before):
                    pinned = before.get(spec.cgroup) or _Pinned()
                    self._pods.setdefault(uid, {})[spec.cgroup] = pinned
                    self._follow(spec.cgroup, claim, pinned, deadline)

    def claim(self) -> None:
        for own in self._pods.values():
            for cgroup, pinned in own.items():
                if pinned.moving_from and not pinned.resizing:
                    self._put_back(cgroup, pinned)

    def _follow(self, cgroup: str, claim: Claim, pinned: _Pinned, deadline: float) -> None:
        if pinned.resizing and not claim.pending:
            self._put_back(cgroup, pinned)
        pinned.resizing = bool(claim.pending)
        if pinned.moving_from or not claim.cpus:
            return
        cpus = self._cgroups.effective_cpus(cgroup)
        if claim.pending or cpus != claim.grant.active:
            pinned.masks = dict(self._find(cgroup, cpus, pinned.masks, deadline))
            pinned.moving_from = cpus

    def _find(
        self, cgroup: str, cpus: CpuSet, known: dict[int, CpuSet], deadline: float
    ) -> Iterator[tuple[int, CpuSet]]:
        left = MOST_THREADS
        for thread in self._cgroups.threads(cgroup, (time.monotonic() + deadline) / 2):
            if not left or time.monotonic() > deadline:
                return
            mask, earlier = _mask_of(thread), known.get(thread)
            if earlier and mask == (earlier & cpus or cpus):
                mask = earlier
            elif not mask or mask == cpus:
                continue
            left -= 1
            yield thread, mask

    def _put_back(self, cgroup: str, pinned: _Pinned) -> None:
        cpus, before = self._cgroups.effective_cpus(cgroup), pinned.moving_from
        pinned.moving_from = EMPTY
        for thread, mask in pinned.masks.items() if cpus != before else ():
            # One that has less than the whole cpuset has pinned itself again meanwhile.
            if mask & cpus and _mask_of(thread) == cpus and self._runs_in(thread, cgroup):
                self._set(thread, mask & cpus)

    def _runs_in(self, thread: int, cgroup: str) -> bool:
        """Whether the number is still that of one of the container's threads."""
        # From within a pod, the path is relative to that pod's own cgroup.
        return unit_of(cgroup) in (read_text(f"{self._proc}/{thread}/cgroup") or "")

    def _set(self, thread: int, cpus: CpuSet) -> None:
        try:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
        except OSError as error:
            if self._refused.begins(str(error)):
                log.warning(
                    "threads lose their own pinning at a resize, since sched_setaffinity says: %s. "
                    "The daemon needs CAP_SYS_NICE: run `nri-cpuset install` again, or set the "
                    "chart's restoreThreadMasks",
                    error.strerror,
                )


def _mask_of(thread: int) -> CpuSet:
    try:
        return CpuSet.of(os.sched_getaffinity(thread))
    except OSError:
        return EMPTY
