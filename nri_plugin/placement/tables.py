"""A machine's shape as tables of plain integer masks, which is what the hot loops work on."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate, combinations

from nri_plugin.placement.subsets import best
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine, default_distance

CpuMask = int
"""A set of CPUs: bit n stands for CPU n."""
NodeMask = int
"""A set of NUMA nodes. One node is a mask of one bit."""

_REMEMBERED_NODE_SETS = 512


def bits(mask: int) -> Iterator[int]:
    """Yield each member as a mask of its own, lowest first."""
    while mask:
        bit = mask & -mask
        yield bit
        mask ^= bit


class Level:
    """The cores, L3s, nodes or sockets of a machine."""

    def __init__(self, groups: Mapping[int, CpuSet]) -> None:
        self.ids = {cpus.mask: group for group, cpus in groups.items()}
        self.of_cpu = {cpu: cpus.mask for cpus in groups.values() for cpu in cpus}
        self.smallest = min(map(len, groups.values()))
        self._reach = [0, *accumulate(sorted(map(len, groups.values()), reverse=True))]

    def __len__(self) -> int:
        return len(self.ids)

    def needed(self, count: int) -> int:
        """Count the fewest groups that have `count` CPUs; all, if the machine has too few."""
        return bisect_left(self._reach, count, hi=len(self.ids))

    def touching(self, cpus: CpuMask) -> list[CpuMask]:
        """List the groups that have one of `cpus`. The cost follows the answer's size."""
        found = []
        while cpus:
            group = self.of_cpu[cpus.bit_length() - 1]
            found.append(group)
            cpus &= ~group
        return found

    def around(self, cpus: CpuMask) -> CpuMask:
        """Return all the CPUs of the groups that have one of `cpus`."""
        group = self.of_cpu[cpus.bit_length() - 1] if cpus else 0
        return sum(self.touching(cpus)) if cpus & ~group else group


class Cores(Level):
    """The level of cores. It treats all cores at once, by shifting siblings onto each other."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.cores)
        self.threads = machine.threads_per_core
        self._online = machine.online.mask
        lower_by_shift: dict[int, int] = {}
        for core in machine.cores.values():
            for low, high in combinations(core, 2):
                lower_by_shift[high - low] = lower_by_shift.get(high - low, 0) | 1 << low
        self._siblings = tuple(lower_by_shift.items())
        self.full_sized = self.by_count(self._online)[self.threads]

    def around(self, cpus: CpuMask) -> CpuMask:
        result = cpus
        for shift, lower in self._siblings:
            result |= (cpus & lower) << shift | cpus >> shift & lower
        return result

    def whole(self, cpus: CpuMask) -> CpuMask:
        """Keep those of `cpus` whose siblings are all among them."""
        return cpus & ~self.around(self._online & ~cpus)

    def firsts(self, cpus: CpuMask) -> CpuMask:
        """Keep the lowest of `cpus` on each core."""
        later = 0
        for shift, lower in self._siblings:
            later |= (cpus & lower) << shift
        return cpus & ~later

    def largest_first(self, cpus: CpuMask) -> list[CpuMask]:
        """List the part of `cpus` on each core, the largest first and then the lowest."""
        return sorted(
            (core & cpus for core in self.touching(cpus)), key=lambda c: (-c.bit_count(), c)
        )

    def by_count(self, cpus: CpuMask) -> list[CpuMask]:
        """Group `cpus`: index n has those on cores that have exactly n of them."""
        counted = [0, cpus] + [0] * (self.threads - 1)
        for shift, lower in self._siblings:
            paired = cpus & cpus >> shift & lower
            for has_sibling in (paired, paired << shift):
                for count in range(self.threads - 1, 0, -1):
                    moved = counted[count] & has_sibling
                    counted[count] ^= moved
                    counted[count + 1] |= moved
        return counted


def _domains(machine: Machine) -> Iterator[CpuSet]:
    for l3 in machine.l3s.values():
        for node in {machine.cpus[cpu].numa for cpu in l3}:
            yield l3 & machine.cpus_by_node[node]


class Tables:
    """A machine's levels and the distances between its nodes, worked out once."""

    def __init__(self, machine: Machine) -> None:
        self.online = machine.online.mask
        self.slow = machine.slow.mask
        self.cores = Cores(machine)
        self.l3s = Level(machine.l3s)
        self.nodes = Level(machine.cpus_by_node)
        self.sockets = Level(machine.sockets)
        self.domains = Level(dict(enumerate(_domains(machine))))
        """The smallest level above cores: each L3, or its part in a node where that is smaller."""
        self.node_cpus = {1 << node: cpus.mask for node, cpus in machine.cpus_by_node.items()}
        self.cpu_nodes = sum(self.node_cpus)
        self.all_nodes = self.cpu_nodes | CpuSet.of(machine.numa).mask
        self._rings = {1 << node: self._rings_of(machine, node) for node in CpuSet(self.all_nodes)}
        self.every_node = list(self._rings)
        remember = lru_cache(_REMEMBERED_NODE_SETS)
        self.cpus_of = remember(self._cpus_of)
        self.l3s_of = remember(self._l3s_of)
        self.span = remember(self._span)
        self.outward = remember(self._outward)

    def _rings_of(self, machine: Machine, node: int) -> list[tuple[int, NodeMask]]:
        """List each distance from `node`, nearest first, with the nodes that lie at it."""
        known = machine.numa[node].distances if node in machine.numa else {}
        rings: dict[int, NodeMask] = {}
        for other in CpuSet(self.all_nodes):
            distance = known.get(other, default_distance(node, other))
            rings[distance] = rings.get(distance, 0) | 1 << other
        return sorted(rings.items())

    def nodes_of(self, cpus: CpuMask) -> NodeMask:
        nodes = 0
        for node in self.nodes.touching(cpus):
            nodes |= 1 << self.nodes.ids[node]
        return nodes

    def _cpus_of(self, nodes: NodeMask) -> CpuMask:
        return sum(self.node_cpus[node] for node in bits(nodes & self.cpu_nodes))

    def _l3s_of(self, nodes: NodeMask) -> list[CpuMask]:
        """List the part of each L3 that lies in `nodes`."""
        cpus = self.cpus_of(nodes)
        return [l3 & cpus for l3 in self.l3s.touching(cpus)]

    def _span(self, nodes: NodeMask) -> int:
        """Sum the distances within `nodes`. For sets of one size that ranks as their mean."""
        return sum(
            distance * (ring & nodes).bit_count()
            for node in bits(nodes)
            for distance, ring in self._rings[node]
        )

    def nearest(self, candidates: list[NodeMask], anchor: NodeMask) -> list[NodeMask]:
        """Keep the candidates that lie nearest to `anchor`."""
        return best(candidates, lambda nodes: self._gap(nodes, anchor))

    def _gap(self, nodes: NodeMask, anchor: NodeMask) -> int:
        """Sum how far each of `nodes` outside `anchor` is from the nearest in it."""
        total = 0
        for node in bits(nodes & ~anchor):
            for distance, ring in self._rings[node]:
                if ring & anchor:
                    total += distance
                    break
        return total

    def _outward(self, anchor: NodeMask) -> list[NodeMask]:
        """List every node, nearest to `anchor` first."""
        return sorted(self._rings, key=lambda node: self._gap(node, anchor))

    def neighbourhood(self, node: NodeMask) -> NodeMask:
        """Return `node` and the nodes that are nearest to it."""
        return node | sum(ring for _, ring in self._rings[node][:2])

    def sockets_in(self, nodes: NodeMask) -> int:
        return len(self.sockets.touching(self.cpus_of(nodes)))

    def with_cpus(self, nodes: NodeMask) -> NodeMask:
        """Replace each of `nodes` that has no CPUs by the nearest that has some."""
        result = nodes & self.cpu_nodes
        for node in bits(nodes & self.all_nodes & ~self.cpu_nodes):
            result |= next(near for near in self.outward(node) if near & self.cpu_nodes)
        return result
