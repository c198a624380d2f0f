"""How sets of CPUs lie across a machine's cores, L3 caches, NUMA nodes and sockets."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Cpu, Machine

BOUNDARIES = ("core", "l3", "numa_node", "socket")


class Span(NamedTuple):
    spans: int
    needs: int
    """The fewest groups that hold as many CPUs, on an empty machine."""


class _Level(NamedTuple):
    groups: Mapping[int, CpuSet]
    group_of: Callable[[Cpu], int]
    reach: list[int]
    """At index n, the most CPUs that n groups have."""


@lru_cache(1)
def _levels(machine: Machine) -> dict[str, _Level]:
    def level(groups: Mapping[int, CpuSet], field: str) -> _Level:
        sizes = sorted(map(len, groups.values()), reverse=True)
        return _Level(groups, attrgetter(field), [0, *accumulate(sizes)])

    groups = (machine.cores, machine.l3s, machine.nodes, machine.sockets)
    return dict(zip(BOUNDARIES, map(level, groups, ("core", "l3", "numa", "socket")), strict=True))


def alignment(machine: Machine, cpus: CpuSet) -> dict[str, Span]:
    online = [machine.cpus[cpu] for cpu in cpus & machine.online]
    return {
        boundary: Span(len(set(map(level.group_of, online))), bisect_left(level.reach, len(online)))
        for boundary, level in _levels(machine).items()
    }


def largest_free_blocks(books: Books) -> dict[str, int]:
    """The most CPUs that one group has for an ordinary request, which gets no isolated ones."""
    free = (books.free - books.rules.isolated).mask
    return {
        boundary: max([(group.mask & free).bit_count() for group in level.groups.values()])
        for boundary, level in _levels(books.rules.machine).items()
    }
