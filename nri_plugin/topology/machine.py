"""The shape of a machine: which online CPUs share a core, an L3, a NUMA node and a socket."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


@dataclass(frozen=True, slots=True)
class Cpu:
    """One online hardware thread. Ids need not be dense, and levels need not nest."""

    id: int
    core: int
    """The lowest online CPU among its siblings, so unique across the machine."""
    l3: int
    """Unique across the machine. Without cache information, the socket stands in."""
    numa: int
    socket: int
    slow: bool = False
    """An efficiency core of a hybrid machine."""


@dataclass(frozen=True, slots=True)
class NumaNode:
    """One NUMA node's memory and distances. It may have no CPUs."""

    id: int
    memory_bytes: int = 0
    """All its memory, huge pages included."""
    distances: Mapping[int, int] = field(default_factory=dict)
    """To every node, by id."""
    hugepages: Mapping[int, int] = field(default_factory=dict)
    """The number of pages, by page size in bytes."""


class Machine:
    """A machine's CPUs and nodes, which never change.

    Each level (`cores`, `l3s`, `cpus_by_node`, `sockets`) maps ids, ascending, to online CPUs.
    """

    def __init__(
        self,
        name: str,
        cpus: Iterable[Cpu],
        numa: Iterable[NumaNode],
        isolated: CpuSet = EMPTY,
    ) -> None:
        self.name = name
        self.cpus = {cpu.id: cpu for cpu in sorted(cpus, key=lambda cpu: cpu.id)}
        self.numa = {node.id: node for node in sorted(numa, key=lambda node: node.id)}
        self.online = CpuSet.of(self.cpus)
        self.isolated = isolated & self.online
        self.slow = CpuSet.of(cpu.id for cpu in self.cpus.values() if cpu.slow)
        self.cores = self._grouped(lambda cpu: cpu.core)
        self.l3s = self._grouped(lambda cpu: cpu.l3)
        # Only nodes that have CPUs; `numa` has them all.
        self.cpus_by_node = self._grouped(lambda cpu: cpu.numa)
        self.sockets = self._grouped(lambda cpu: cpu.socket)
        self.threads_per_core = max(map(len, self.cores.values()))

    def _grouped(self, key: Callable[[Cpu], int]) -> dict[int, CpuSet]:
        members: dict[int, list[int]] = {}
        for cpu in self.cpus.values():
            members.setdefault(key(cpu), []).append(cpu.id)
        return {group: CpuSet.of(members[group]) for group in sorted(members)}

    def nodes_of(self, cpus: CpuSet) -> NodeSet:
        return NodeSet.of(node for node, own in self.cpus_by_node.items() if own.mask & cpus.mask)

    def cpus_of(self, nodes: NodeSet) -> CpuSet:
        return CpuSet.union(self.cpus_by_node.get(node, EMPTY) for node in nodes)


def default_distance(node: int, other: int) -> int:
    """Return the distance that the kernel assumes where the firmware gives none."""
    return 10 if node == other else 20
