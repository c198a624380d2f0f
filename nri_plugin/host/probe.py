"""Answers the books' questions about running containers, from cgroups and `proc`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from weakref import WeakKeyDictionary

from nri_plugin.allocation.cgroup_paths import lineage, parent
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.workload import ContainerSpec, Phase, PodSpec
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import read_text
from nri_plugin.host.notice_files import notice_directory
from nri_plugin.host.sysfs import free_hugepages
from nri_plugin.placement.resources import hugepage_name
from nri_plugin.topology.cpuset import CpuSet

SCAN_SECONDS = 0.3
"""How long one step may look for pinned threads."""

_WEIGHTS_WITHOUT_MEANING = ("100", "10000")
"""The kernel's default, and kubelet's weight for anything from 256 CPUs up."""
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

    def __init__(self, host: HostPaths, run_dir: Path) -> None:
        self._host_root, self._run_dir = host.root, run_dir
        self._cgroups = Cgroups(host)
        self._proc = str(host.ours("/proc"))
        self._most_seen: WeakKeyDictionary[Pod | Container, _Seen] = WeakKeyDictionary()
        self._seconds_left: float | None = None

    def now(self) -> float:
        return time.monotonic()

    def wall_time(self) -> float:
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

    def quota_of(self, owner: ContainerSpec | PodSpec) -> int:
        found = self._cgroups[owner.cgroup].quota if owner.cgroup else None
        return max(found[0], 0) if found else 0

    def memory_of(self, owner: ContainerSpec | PodSpec) -> int:
        limit = read_text(f"{self._cgroups.mount}/{owner.cgroup}/memory.max") or ""
        return int(limit) if owner.cgroup and limit.isdecimal() else 0

    def pod_total(self, pod: PodSpec) -> range:
        text = (self._cgroups[pod.cgroup].weight if pod.cgroup else None) or ""
        if not text.isdecimal() or text in _WEIGHTS_WITHOUT_MEANING:
            return range(0)
        first, end = (_least_millicpus(int(text) + n) - pod.overhead_millicpus for n in (0, 1))
        # The overhead is rounded too.
        return range(max(first - 1, 0), end + 1) if pod.overhead_millicpus else range(first, end)

    def cpus_above(self, roots: Iterable[str]) -> CpuSet | None:
        allowed = None
        for cgroup in (each for root in sorted(roots) for each in lineage(parent(root))):
            if own := self._cgroups[cgroup].cpus:
                # The kernel ignores a cpuset that lies outside its parent's.
                allowed = own if allowed is None else own & allowed or allowed
        return allowed

    def free_hugepages(self, node: int) -> Mapping[str, int]:
        pages = free_hugepages(self._host_root, node)
        return {hugepage_name(size): size * count for size, count in pages.items()}

    def announced_cpus(self, container: Container) -> CpuSet | None:
        directory = notice_directory(self._run_dir, container)
        if not directory.is_dir():
            return None
        text = read_text(f"{directory}/coming")
        return container.grant.active if text is None else CpuSet.parse_or_empty(text)

    @contextmanager
    def one_time_limit(self) -> Iterator[None]:
        """Share one time limit between searches. Each gets two thirds of what is left."""
        self._seconds_left = SCAN_SECONDS
        try:
            yield
        finally:
            self._seconds_left = None

    def pinned_masks(self, container: ContainerSpec) -> tuple[CpuSet, ...]:
        began = time.monotonic()
        seconds = SCAN_SECONDS if self._seconds_left is None else self._seconds_left * 2 / 3
        deadline, lists = began + seconds, set()
        # The container can make as many cgroups as it likes, so listing gets half of the time.
        for thread in self._cgroups.threads(container.cgroup, began + seconds / 2):
            if time.monotonic() > deadline:
                break
            lists.add(allowed_cpus_of(self._proc, thread))
        if self._seconds_left is not None:
            self._seconds_left -= time.monotonic() - began
        return tuple(filter(None, map(CpuSet.parse_or_empty, sorted(lists))))


def allowed_cpus_of(proc: str, thread: int | str) -> str:
    """Return a thread's affinity as a cpulist, or nothing if the thread has gone."""
    allowed = _ALLOWED.search(read_text(f"{proc}/{thread}/status") or "")
    return allowed[1] if allowed else ""


def _least_millicpus(weight: int) -> int:
    """Return the smallest request to which kubelet gives a pod's cgroup this `cpu.weight`."""
    shares = 2 + math.ceil((weight - 1) * 262142 / 9999)
    return math.ceil(shares * 1000 / 1024) if weight > 1 else 0
