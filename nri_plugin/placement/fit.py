"""The tightest fit of a number of CPUs, whatever the options.

Tight means the fewest L3s, then the fewest cores, then the nearest nodes, then the fullest L3s.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nri_plugin.placement.subsets import best, covering, fewest
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables

BLOCK = 16
"""Free CPUs that serve a large request or a large growth, if they lie together."""
MOSTLY = 0.75
"""A domain with this share free counts as a block too: it will soon be one."""
VAST = 4 * BLOCK
"""The CPUs of an L3 that holds many containers, large and small."""
LAST_FEW = 4
"""Free CPUs of a node that still spare most small growths a move to the next."""

Fit = tuple[int, int, int, CpuMask]
"""A place with enough free CPUs, which sorts best first.

The span of its nodes; its room, or 0 where that is not to count; what breaks a tie; its CPUs.
"""


def tightest(
    tables: Tables,
    candidates: list[NodeMask],
    free: CpuMask,
    count: int,
    near: CpuMask = 0,
    resized: CpuMask = 0,
) -> CpuMask:
    """Take `count` of `free` in one of the `candidates`, which are sets of nodes with room.

    A fit that spans nodes takes what it can from the CPUs `near`.
    """
    by_count = tables.cores.by_count(free)
    if not free & ~tables.domains.of_cpu[free.bit_length() - 1]:
        return _fewest_cores(tables, by_count, [free], count)
    fits = _in_one_l3(tables, candidates, free, count) or _in_fewest_l3s(
        tables, candidates, free, count, (by_count[-1], near)
    )
    fits.sort()
    if resized:
        fits.sort(key=lambda fit: (fit[0], _crowding(tables, fit[-1], free, count, resized)))
    if near and candidates[0].bit_count() > 1:
        fits.sort(key=lambda fit: (fit[0], -min((fit[-1] & near).bit_count(), count)))
    ideal = -(-count // tables.cores.threads)
    least, chosen = count + 1, 0
    for _, _, _, cpus in fits:
        needed = _cores_needed(by_count, cpus, count)
        if needed < least:
            least, chosen = needed, cpus
            if needed == ideal:
                break
    parts = tables.domains.touching(chosen)
    if len(parts) == 1:
        return _fewest_cores(tables, by_count, [chosen], count)
    # The roomiest is used up first, so that the container frees a large block when it goes.
    parts = [part & chosen for part in parts]
    parts.sort(key=lambda cpus: (not cpus & near, -cpus.bit_count(), cpus))
    return _fewest_cores(tables, by_count, parts, count)


def _in_one_l3(tables: Tables, candidates: list[NodeMask], free: CpuMask, count: int) -> list[Fit]:
    """List the fits that lie within one L3."""
    fits = []
    for nodes in candidates:
        # Of unused L3s, one in the fullest node goes first: the others stay side by side.
        span, in_nodes = tables.span(nodes), (tables.cpus_of(nodes) & free).bit_count()
        for l3 in tables.l3s_of(nodes):
            if (room := (cpus := l3 & free).bit_count()) < count:
                continue
            if count <= BLOCK and (size := l3.bit_count()) >= VAST and room < MOSTLY * size:
                # Small containers gather in the first, so that the others free large blocks.
                fits.append((span, 0, l3 & -l3, cpus))
            else:
                fits.append((span, room, in_nodes if cpus == l3 else 0, cpus))
    return fits


def _in_fewest_l3s(
    tables: Tables,
    candidates: list[NodeMask],
    free: CpuMask,
    count: int,
    liked: tuple[CpuMask, ...],
) -> list[Fit]:
    """List the fits that span the fewest L3s.

    If they are too many, the list is a sample that has those richest in each of `liked`.
    """

    def orders(rooms: Mapping[CpuMask, int]) -> Iterator[list[CpuMask]]:
        for each in filter(None, liked):
            yield sorted(rooms, key=lambda cpus: -(cpus & each).bit_count())

    options = []
    for nodes in candidates:
        rooms = {cpus: cpus.bit_count() for l3 in tables.l3s_of(nodes) if (cpus := l3 & free)}
        options.append((fewest(rooms.values(), count), nodes, rooms))
    fits = []
    for size, nodes, rooms in best(options, lambda option: option[0]):
        span, in_nodes = tables.span(nodes), sum(rooms.values())
        for cpus in [sum(rooms)] if size == len(rooms) else covering(rooms, size, count, orders):
            fits.append((span, cpus.bit_count(), in_nodes, cpus))
    return fits


def _crowding(tables: Tables, cpus: CpuMask, free: CpuMask, count: int, resized: CpuMask) -> int:
    """Score the harm in taking `count` of a fit's free `cpus`. Each harm outweighs all lesser.

    Resized containers tend to grow again, so the room near them is worth keeping, but not at the
    price of a block that a large request needs.
    """
    domain, room = tables.domains.around(cpus), cpus.bit_count()
    if cpus == domain:
        return 8
    if room - count >= BLOCK:
        return 0
    nodes = tables.nodes.around(cpus)
    breaks_a_block = room >= BLOCK or room >= MOSTLY * domain.bit_count()
    fills_their_node = nodes & resized != 0 and (nodes & free).bit_count() - count < LAST_FEW
    shares_their_l3 = domain & resized != 0
    return 4 * breaks_a_block + 2 * fills_their_node + shares_their_l3


def _cores_needed(by_count: list[CpuMask], cpus: CpuMask, count: int) -> int:
    cores = 0
    for size in range(len(by_count) - 1, 0, -1):
        there = (by_count[size] & cpus).bit_count()
        if there >= count:
            return cores - (-count // size)
        cores, count = cores + there // size, count - there
    return cores


def _fewest_cores(
    tables: Tables, by_count: list[CpuMask], parts: list[CpuMask], count: int
) -> CpuMask:
    """Take `count` CPUs on the fewest cores, from the earliest of `parts`, lowest first."""
    core_of, chosen = tables.cores.of_cpu, 0
    for size in range(len(by_count) - 1, 0, -1):
        for part in parts:
            cpus = by_count[size] & part
            while cpus:
                if count < size:
                    return chosen | _on_one_core(tables, by_count, parts, count, chosen)
                core = core_of[(cpus & -cpus).bit_length() - 1] & cpus
                chosen, cpus, count = chosen | core, cpus ^ core, count - size
                if not count:
                    return chosen
    raise AssertionError("the fit has too few CPUs")


def _on_one_core(
    tables: Tables, by_count: list[CpuMask], parts: list[CpuMask], count: int, chosen: CpuMask
) -> CpuMask:
    """Take `count` threads of the fullest core that has them, to use up a split core."""
    for alike in by_count[count:]:
        for part in parts:
            if cpus := alike & part & ~chosen:
                core = tables.cores.of_cpu[(cpus & -cpus).bit_length() - 1] & cpus
                while core.bit_count() > count:
                    core ^= 1 << core.bit_length() - 1
                return core
    raise AssertionError("no core has so many CPUs")
