"""What the daemon and the kernel say: the container, the boot arguments, and the counters."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(frozen=True, slots=True)
class Subject:
    """An exclusive container, with what its pod and its node already do for it."""

    cpus: CpuSet
    cgroup: str
    namespace: str
    pods: Mapping[str, str] = field(default_factory=dict)
    """The name of each pod on the node, by its cgroup."""
    siblings: Collection[str] = ()
    """The cgroups of its pod's containers."""
    quiet: bool = False
    own_interrupts: bool = False
    load_balancing: bool = True
    allowed: Collection[str] = ()
    """The annotations that change the host, and that its namespace may use."""
    isolation: str = "none"
    partitions: bool = True
    """Whether the kernel has cpuset partitions."""
    isolated: CpuSet = EMPTY
    """The CPUs that are kept for `prefer-isolated-cpus`."""

    @classmethod
    def from_answer(cls, answer: Mapping[str, Any]) -> Subject:
        values = {name: answer[name] for name in cls.__dataclass_fields__}
        for name in ("cpus", "isolated"):
            values[name] = CpuSet.parse(values[name])
        return cls(**values)


class Boot(NamedTuple):
    """The kernel's boot arguments that isolate CPUs."""

    nohz_full: CpuSet | None = EMPTY
    """None if the kernel is built without it."""
    isolcpus: CpuSet = EMPTY
    flags: frozenset[str] = frozenset()
    """Those of `isolcpus`, such as `domain` and `managed_irq`."""

    def isolates(self, cpus: CpuSet, flag: str) -> bool:
        return flag in self.flags and cpus <= self.isolcpus


class Counter(NamedTuple):
    """One row of `/proc/interrupts` or `/proc/softirqs`."""

    by_cpu: Mapping[int, int]
    """For the container's CPUs only."""
    description: str = ""


class Task(NamedTuple):
    """A thread that is allowed on some of the container's CPUs."""

    name: str
    process: str
    """The name of its process."""
    cgroup: str
    is_kernel: bool
    allowed: CpuSet
    last_cpu: int
    ticks: int
    """Its CPU time."""
    voluntary: int
    involuntary: int


@dataclass(frozen=True, slots=True)
class Sample:
    """The kernel's counters at one moment."""

    interrupts: Mapping[str, Counter] = field(default_factory=dict)
    softirqs: Mapping[str, Counter] = field(default_factory=dict)
    tasks: Mapping[int, Task] = field(default_factory=dict)
    elsewhere: Collection[int] = ()
    """The ids of all other threads."""
