"""The questions that the books ask of the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.workload import ContainerSpec, PodSpec
from nri_plugin.topology.cpuset import CpuSet


class Probe(Protocol):
    """Reads what the runtime does not tell. It is the only way in which `allocation` does I/O."""

    def now(self) -> float:
        """Return seconds on a clock that is never set, and that a restart does not reset."""

    def wall_time(self) -> float:
        """Return seconds since the epoch. Nothing is decided by it."""

    def exists(self, cgroup: str) -> bool: ...

    def record_cgroups(self, pod: Pod) -> None:
        """Record that the pod's cgroups exist, so that their later absence proves an exit."""

    def has_vanished(self, pod: Pod) -> bool:
        """Whether the pod's cgroup was there, and is gone."""

    def has_exited(self, container: Container) -> bool:
        """Whether the container's cgroup proves an exit, which the runtime may report late."""

    def has_seen_running(self, container: Container) -> bool:
        """Whether the container's cgroup has had a process, so that an exit would show."""

    def cpuset_of(self, container: ContainerSpec) -> CpuSet | None:
        """Return the cpuset on the container's cgroup, or None if it cannot be read."""

    def quota_of(self, owner: ContainerSpec | PodSpec) -> int:
        """Return the CPU quota on a container's or a pod's cgroup, or 0."""

    def memory_of(self, owner: ContainerSpec | PodSpec) -> int:
        """Return the memory limit on a container's or a pod's cgroup, or 0."""

    def pod_total(self, pod: PodSpec) -> range:
        """Return the totals, in millicpus, that fit the pod's cgroup; none if it does not tell."""

    def cpus_above(self, roots: Iterable[str]) -> CpuSet | None:
        """Return what the cgroups above `roots` confine pods to, or None if they do not."""

    def free_hugepages(self, node: int) -> Mapping[str, int]:
        """Return the bytes of huge pages that a NUMA node has free, by resource name."""

    def announced_cpus(self, container: Container) -> CpuSet | None:
        """Return what the container's `coming` file says, or None if it has none."""

    def hugepages_of(self, pod: PodSpec, page_sizes: Iterable[int]) -> Mapping[str, int]:
        """Return the pod's huge-page limits, by resource name."""

    def pinned_masks(self, container: ContainerSpec) -> tuple[CpuSet, ...]:
        """Return the distinct affinity masks of the container's threads, as time allows."""

    def one_time_limit(self) -> AbstractContextManager[None]:
        """Make all searches for pinned threads inside the block share one time limit."""
