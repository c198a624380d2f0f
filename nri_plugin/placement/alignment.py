"""How sets of CPUs lie across a machine's cores, L3 caches, NUMA nodes and sockets."""

from __future__ import annotations

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from nri_plugin.placement.tables import Level
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine

BOUNDARIES = ("core", "l3", "numa_node", "socket")


class Span(NamedTuple):
    """How many groups of one level some CPUs lie in, and how few would do."""

    spans: int
    needs: int
    """The fewest groups that hold as many CPUs, on an empty machine."""


@lru_cache(64)  # The scheduler knows many kinds of machine.
def _levels(machine: Machine) -> dict[str, Level]:
    groups = (machine.cores, machine.l3s, machine.cpus_by_node, machine.sockets)
    return dict(zip(BOUNDARIES, map(Level, groups), strict=True))


def alignment(machine: Machine, cpus: CpuSet) -> dict[str, Span]:
    """Count the groups that `cpus` lie in, at each boundary."""
    online = cpus & machine.online
    return {
        boundary: Span(len(level.touching(online.mask)), level.needed(len(online)))
        for boundary, level in _levels(machine).items()
    }


def largest_free_blocks(machine: Machine, free: CpuSet) -> dict[str, int]:
    """Count the most `free` CPUs that one group has, at each boundary."""
    return {
        boundary: max([(group & free.mask).bit_count() for group in level.ids])
        for boundary, level in _levels(machine).items()
    }


def best_blocks(machine: Machine, free: CpuSet, count: int, boundary: str) -> tuple[Span, int]:
    """Return the fewest groups that have `count` of the `free` CPUs, and the least left in them."""
    level, lacking, spans = _levels(machine)[boundary], count, 1
    sizes = sorted([(group & free.mask).bit_count() for group in level.ids])
    while sizes and sizes[-1] < lacking:
        lacking, spans = lacking - sizes.pop(), spans + 1
    left = sizes[bisect_left(sizes, lacking)] - lacking if sizes else 0
    return Span(spans, level.needed(count)), left
