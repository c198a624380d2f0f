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

    def now(self) -> float: ...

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

    def quota_of(self, container: ContainerSpec) -> int:
        """Return the CPU quota on the container's cgroup, or 0."""

    def hugepages_of(self, pod: PodSpec, page_sizes: Iterable[int]) -> Mapping[str, int]:
        """Return the pod's huge-page limits, by resource name."""

    def pinned_masks(self, container: ContainerSpec) -> tuple[CpuSet, ...]:
        """Return the distinct affinity masks of the container's threads, as time allows."""

    def one_time_limit(self) -> AbstractContextManager[None]:
        """Make all searches for pinned threads inside the block share one time limit."""
