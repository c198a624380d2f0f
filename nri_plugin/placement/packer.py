"""kubelet's rules for picking CPUs from a set: whole groups first, and the fullest group first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nri_plugin.placement.distribute import distribute
from nri_plugin.placement.policy import CpuOption
from nri_plugin.placement.tables import CpuMask, Level, Tables, bits


def pack(
    tables: Tables, available: CpuMask, count: int, options: frozenset[CpuOption] = frozenset()
) -> CpuMask:
    """Pick `count` of the `available` CPUs as kubelet does. There must be enough."""
    if count == 0:
        return 0
    if count == available.bit_count():
        return available
    packer = _Packer(tables, available, count)
    if CpuOption.SPREAD_NUMA in options:
        step = tables.cores.threads if CpuOption.FULL_CORES in options else 1
        nodes = packer.in_order(tables.nodes)
        free = [(node & available).bit_count() for node in nodes]
        portions = distribute(free, count, step, tables.online.bit_count(), len(tables.nodes))
        if portions:
            left = available
            for position, portion in portions:
                left ^= pack(tables, left & nodes[position], portion)
            return available ^ left
    packer.run(options)
    return available ^ packer.available


def _ranked(level: Level, within: CpuMask, available: CpuMask) -> list[CpuMask]:
    groups = level.touching(within & available)
    if len(groups) > 1:
        groups.sort(key=lambda group: ((group & available).bit_count(), level.ids[group]))
    return groups


class _Packer:
    """One pick in progress: the CPUs that are still available, and how many are still needed."""

    def __init__(self, tables: Tables, available: CpuMask, count: int) -> None:
        self.tables = tables
        self.available = available
        self.need = count
        self.outer, self.inner = tables.sockets, tables.nodes
        if len(tables.sockets) >= len(tables.nodes):
            self.outer, self.inner = self.inner, self.outer

    def run(self, options: frozenset[CpuOption]) -> None:
        for level in (self.outer, self.inner):
            if self.need >= level.smallest:
                self._sweep(self.in_order(level))
        if CpuOption.ALIGN_L3 in options:
            self._align_to_l3()
        if CpuOption.SPREAD_CORES in options:
            self._take_singly(self._across_cores())
            return
        cores = self.tables.cores
        if self.need >= cores.smallest:
            self._sweep(self._below(self.inner, cores))
        if self.need:
            self._take_singly(self._below(self.inner, cores))

    def in_order(self, level: Level) -> list[CpuMask]:
        """List the nodes or the sockets that have an available CPU, fullest first."""
        if level is self.outer:
            return _ranked(level, self.available, self.available)
        return list(dict.fromkeys(self._below(self.outer, level)))

    def _below(self, upper: Level, lower: Level) -> Iterator[CpuMask]:
        available = self.available  # The order is fixed now, though it is worked out lazily.
        return (
            group for parent in self.in_order(upper) for group in _ranked(lower, parent, available)
        )

    def _take(self, cpus: CpuMask) -> None:
        self.available ^= cpus
        self.need -= cpus.bit_count()

    def _sweep(self, groups: Iterable[CpuMask]) -> None:
        for group in groups:
            if group & self.available == group and group.bit_count() <= self.need:
                self._take(group)
            if not self.need:
                return

    def _take_singly(self, groups: Iterable[CpuMask]) -> None:
        for group in groups:
            for cpu in bits(group & self.available):
                if not self.need:
                    return
                self._take(cpu)

    def _across_cores(self) -> Iterator[CpuMask]:
        """Yield, socket by socket, the first thread of every core, then the second, and so on."""
        for socket in self.in_order(self.tables.sockets):
            while socket:
                threads = self.tables.cores.firsts(socket)
                yield threads
                socket ^= threads

    def _align_to_l3(self) -> None:
        tables = self.tables
        cores, l3_size = tables.cores, tables.online.bit_count() // len(tables.l3s)
        swept = False
        for l3 in self._below(tables.nodes, tables.l3s):
            # Nothing else is taken until the last step, so a second sweep would find nothing.
            if self.need >= l3_size and not swept:
                self._sweep(self._below(tables.nodes, tables.l3s))
                swept = True
            if not self.need:
                return
            if (l3 & self.available).bit_count() < self.need:
                continue
            lowest = sorted(cores.touching(l3 & self.available), key=cores.ids.__getitem__)
            cpus = sum(lowest[: -(-self.need // cores.threads)]) & self.available
            if self.need % 2 and cores.threads > 1 and cpus.bit_count() > self.need:
                cpus ^= 1 << cpus.bit_length() - 1
            if cpus.bit_count() == self.need:
                self._take(cpus)
