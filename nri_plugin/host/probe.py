"""Answers the books' questions about running containers, from cgroups and `proc`."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.workload import ContainerSpec, Phase, PodSpec, Seen
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import read_text
from nri_plugin.topology.cpuset import CpuSet

SCAN_SECONDS = 0.4
"""How long a shrink may look for pinned threads."""

_ALLOWED = re.compile(r"^Cpus_allowed_list:(.*)", re.MULTILINE)


class HostProbe:
    def __init__(self, cgroups: Cgroups, host_root: Path) -> None:
        self._cgroups = cgroups
        self._proc = str(host_root / "proc")
        self._seconds_left: float | None = None

    def now(self) -> float:
        return time.time()

    def has_vanished(self, spec: PodSpec | ContainerSpec) -> bool:
        """Whether its cgroup is gone, having been there at an earlier call."""
        if spec.cgroup and self._cgroups.exists(spec.cgroup):
            spec.seen = max(spec.seen, Seen.EXISTED)
            return False
        return spec.seen is not Seen.NEVER

    def has_exited(self, container: ContainerSpec) -> bool:
        if container.phase is Phase.CREATED:
            return False
        if self.has_vanished(container):
            return True
        if container.seen and not self._cgroups.is_empty(container.cgroup):
            container.seen = Seen.POPULATED
            return False
        return container.seen is Seen.POPULATED

    def record_cgroups(self, pod: Pod) -> None:
        """See it and its containers now, so as to miss them later."""
        self.has_vanished(pod.spec)
        for container in pod.containers.values() if pod.claims else ():
            self.has_exited(container.spec)

    def cpuset_of(self, container: ContainerSpec) -> CpuSet | None:
        return self._cgroups[container.cgroup].cpus if container.cgroup else None

    def quota_of(self, container: ContainerSpec) -> int:
        found = self._cgroups[container.cgroup].quota if container.cgroup else None
        return max(found[0], 0) if found else 0

    @contextmanager
    def one_time_limit(self) -> Iterator[None]:
        """For a reply that may shrink many containers. Each gets half of the time that is left."""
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
    """If time runs out, the oldest and the newest threads are the likeliest to be pinned."""
    ordered = sorted(threads)
    for at in range(len(ordered)):
        yield ordered[-1 - at // 2 if at % 2 else at // 2]
