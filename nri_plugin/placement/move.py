"""A resize that need not retain its CPUs: of the tightest fits, the one that keeps most."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.request import Owned, Placement, Refusal
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables
from nri_plugin.topology.cpuset import CpuSet, NodeSet

Resizer = Callable[[Owned, Attempt], Placement]


def move(resize: Resizer, before: Owned, attempt: Attempt) -> Placement:
    """Resize from all that the container has, or from less if that ends tighter. Raises Refusal."""
    owned, count = CpuSet.union(before.grants).mask, attempt.request.cpus
    if len(before.keep) == count and before.keep.mask & ~owned:
        return _from(resize, before, attempt, before.keep.mask, before.keep.mask)
    found, refusal = [], None
    try:
        found.append(resize(before, attempt))
    except Refusal as error:
        refusal = error
    if found and _is_ideal(attempt.tables, found[0].cpus.mask):
        return found[0]
    keep = (
        attempt.tables.cores.around(before.keep.mask)
        if attempt.policy.whole_cores
        else before.keep.mask
    )
    for start, area in _starts(attempt.tables, owned, keep & owned):
        with suppress(Refusal):
            found.append(_from(resize, before, attempt, start, area))
    if refusal and not found:
        raise refusal
    return min(found, key=lambda each: _cost(attempt, owned, each.cpus.mask))


def _starts(tables: Tables, owned: CpuMask, keep: CpuMask) -> Iterator[tuple[CpuMask, CpuMask]]:
    """Yield each part of `owned` that is worth starting from, and the area to search from it."""
    parts = [l3 & owned for l3 in tables.l3s.touching(owned)]
    parts += [node & owned for node in tables.nodes.touching(owned)]
    for start in dict.fromkeys(keep | each for part in parts for each in (part, owned ^ part)):
        if start and start != owned:
            yield start, tables.online
    # A growth takes what is left beside it first, even where that costs a core or an L3 more.
    for start in dict.fromkeys(filter(None, (owned, keep))):
        for level in (tables.l3s, tables.nodes):
            yield start, tables.online & ~level.around(start) | tables.cores.around(start)
    if not keep:
        yield 0, tables.nodes.around(owned)
        yield 0, tables.online


def _from(
    resize: Resizer, before: Owned, attempt: Attempt, start: CpuMask, area: CpuMask
) -> Placement:
    """Resize as if the container had only `start`, and the rest of its CPUs were free."""
    room, owned, kept = attempt.room, CpuSet.union(before.grants), CpuSet(start)
    free = (room.available | owned) & CpuSet(area)
    free = free & room.isolated if owned <= room.isolated else free - room.isolated
    grants = (*(grant & kept for grant in before.grants), kept - owned)
    room = replace(room, available=free - kept)
    again = Attempt(attempt.tables, attempt.request, room, attempt.policy, attempt.lenient)
    placement = resize(Owned(grants, before.keep, before.pinned), again)
    if (kept := owned & placement.cpus) != owned:
        moved = f"It moved to a tighter fit, and kept {len(kept)} of its {len(owned)} CPUs."
        placement.why = (moved, *(() if start else placement.why))
    return placement


def _is_ideal(tables: Tables, cpus: CpuMask) -> bool:
    levels = (tables.nodes, tables.l3s, tables.cores)
    return all(len(level.touching(cpus)) == level.needed(cpus.bit_count()) for level in levels)


def _cost(attempt: Attempt, owned: CpuMask, cpus: CpuMask) -> tuple[int, ...]:
    """Rank a result. No tightness is worth leaving its devices, its bound memory or fast cores."""
    tables, ties = attempt.tables, _ties(attempt)
    cores = len(tables.cores.touching(cpus))
    return (
        (cpus & ~tables.cpus_of(tables.with_cpus(ties))).bit_count() if ties else 0,
        (cpus & tables.slow).bit_count(),
        len(tables.nodes.touching(cpus)),
        len(tables.l3s.touching(cpus)),
        -cores if attempt.policy.spread_cores else cores,
        -(cpus & owned).bit_count(),
        (cpus & ~tables.nodes.around(owned)).bit_count(),
    )


def _ties(attempt: Attempt) -> NodeMask:
    request = attempt.request
    pages = NodeSet.of(node for node, has in request.booked.items() if has.scalars)
    return attempt.device_nodes | attempt.within | request.mems.mask | pages.mask
