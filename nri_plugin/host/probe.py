"""Answers the books' questions about running containers, from cgroups and `proc`."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from weakref import WeakKeyDictionary

from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.workload import ContainerSpec, Phase, PodSpec
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import read_text
from nri_plugin.placement.resources import hugepage_name
from nri_plugin.topology.cpuset import CpuSet

SCAN_SECONDS = 0.4
"""How long a shrink may look for pinned threads."""

_ALLOWED = re.compile(r"^Cpus_allowed_list:(.*)", re.MULTILINE)


class _Seen(IntEnum):
    """How much of a cgroup there is.

    Only a step down proves an exit: under Kata a container never has a cgroup, and under gVisor
    it has an empty one.
    """

    ABSENT = 0
    EMPTY = 1
    POPULATED = 2


class HostProbe:
    """The real `Probe`, which documents each method."""

    def __init__(self, host: HostPaths) -> None:
        self._cgroups = Cgroups(host)
        self._proc = str(host.ours("/proc"))
        self._most_seen: WeakKeyDictionary[Pod | Container, _Seen] = WeakKeyDictionary()
        self._seconds_left: float | None = None

    def now(self) -> float:
        return time.time()

    def exists(self, cgroup: str) -> bool:
        return bool(cgroup) and self._cgroups.exists(cgroup)

    def record_cgroups(self, pod: Pod) -> None:
        self._look_at_pod(pod)
        for container in pod.containers.values() if pod.claims else ():
            if not self.has_seen_running(container):
                self._look_at_container(container)

    def has_vanished(self, pod: Pod) -> bool:
        return self._look_at_pod(pod) < self._most_seen[pod]

    def has_exited(self, container: Container) -> bool:
        return self._look_at_container(container) < self._most_seen[container]

    def has_seen_running(self, container: Container) -> bool:
        return self._most_seen.get(container) is _Seen.POPULATED

    def _look_at_pod(self, pod: Pod) -> _Seen:
        return self._remember(pod, _Seen.EMPTY if self.exists(pod.spec.cgroup) else _Seen.ABSENT)

    def _look_at_container(self, container: Container) -> _Seen:
        spec, seen = container.spec, _Seen.ABSENT
        if spec.phase is not Phase.CREATED and self.exists(spec.cgroup):
            seen = _Seen.EMPTY if self._cgroups.is_empty(spec.cgroup) else _Seen.POPULATED
        return self._remember(container, seen)

    def _remember(self, owner: Pod | Container, seen: _Seen) -> _Seen:
        self._most_seen[owner] = max(seen, self._most_seen.get(owner, _Seen.ABSENT))
        return seen

    def hugepages_of(self, pod: PodSpec, page_sizes: Iterable[int]) -> Mapping[str, int]:
        limits = {size: self._cgroups.hugepage_limit(pod.cgroup, size) for size in page_sizes}
        return {hugepage_name(size): limit for size, limit in limits.items() if limit}

    def cpuset_of(self, container: ContainerSpec) -> CpuSet | None:
        return self._cgroups[container.cgroup].cpus if container.cgroup else None

    def quota_of(self, container: ContainerSpec) -> int:
        found = self._cgroups[container.cgroup].quota if container.cgroup else None
        return max(found[0], 0) if found else 0

    @contextmanager
    def one_time_limit(self) -> Iterator[None]:
        """Share one time limit between searches. Each gets half of the time that is left."""
        self._seconds_left = SCAN_SECONDS
        try:
            yield
        finally:
            self._seconds_left = None

    def pinned_masks(self, container: ContainerSpec) -> tuple[CpuSet, ...]:
        began = time.monotonic()
        seconds = SCAN_SECONDS if self._seconds_left is None else self._seconds_left / 2
        deadline, lists = began + seconds, set()
        # The container can make as many cgroups as it likes, so listing gets half of the time.
        for thread in _from_both_ends(self._threads(container.cgroup, began + seconds / 2)):
            if time.monotonic() > deadline:
                break
            if allowed := _ALLOWED.search(read_text(f"{self._proc}/{thread}/status") or ""):
                lists.add(allowed[1])
        if self._seconds_left is not None:
            self._seconds_left -= time.monotonic() - began
        return tuple(filter(None, map(CpuSet.parse_or_empty, sorted(lists))))

    def _threads(self, cgroup: str, deadline: float) -> list[int]:
        threads: list[int] = []
        unread = [cgroup] if cgroup else []
        while unread and time.monotonic() < deadline:
            path = unread.pop()
            unread += self._cgroups.children(path)
            try:
                with open(
                    f"{self._cgroups.mount}/{path}/cgroup.threads", "rb", buffering=0
                ) as file:
                    listed = file.readall()
            except OSError:
                continue
            threads += map(int, filter(bytes.isdigit, listed.split()))
        return threads


def _from_both_ends(threads: Iterable[int]) -> Iterator[int]:
    """Yield the oldest and the newest threads first, which are the likeliest to be pinned."""
    ordered = sorted(threads)
    for at in range(len(ordered)):
        yield ordered[-1 - at // 2 if at % 2 else at // 2]
