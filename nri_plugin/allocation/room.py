"""What the node has left for one request, in placement's terms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from nri_plugin.allocation.books import Books, adjusted, booked
from nri_plugin.allocation.state import Claim, Grant
from nri_plugin.placement.request import Room
from nri_plugin.placement.resources import NOTHING, Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


def room_for(books: Books, own: Sequence[Claim], start: Grant, own_pages: Booking) -> Room:
    """Return the room as if `own` claims, the `start` grant and `own_pages` were not there.

    It includes held CPUs, except those that are set aside for a pod that is still starting.
    """
    rules, gone = books.rules, books.taken | start.cpus
    gone |= held_for_others(books, own, firm=True)
    room = Room(
        books.grantable - gone,
        rules.reserved,
        rules.isolated,
        books.shareable - gone,
        rules.capacity,
        books.used,
        resized=books.resized,
    )
    if books.used or books.memory_groups:
        grants = [booked(claim) for claim in own]
        for booking in (own_pages, *(grant.booking for grant in grants)):
            room.used = adjusted(room.used, booking, -1)
        groups = books.memory_groups - Counter(grant.mems for grant in grants)
        room.groups = {
            node: NodeSet.union(mems for mems in groups if node in mems)
            for node in NodeSet.union(groups)
        }
    return room


def held_for_others(books: Books, own: Sequence[Claim], *, firm: bool = False) -> CpuSet:
    if not books.held:
        return EMPTY
    if firm:
        holds = (hold for hold, pod in books.holds.items() if hold.planned or pod.keeps_room)
        return CpuSet.union(hold.grant.cpus for hold in holds if hold not in own)
    return books.held - CpuSet.union(claim.grant.cpus for claim in own)


def leaves_pool(books: Books, own: Claim, cpus: CpuSet) -> bool:
    """Whether a shared CPU is left beside `cpus`, once the pods that are starting have theirs."""
    return bool(books.shareable - books.taken - cpus - held_for_others(books, [own], firm=True))


def count_unbooked_pages(
    books: Books, room: Room, wanted: Mapping[str, int], own_nodes: Collection[int]
) -> None:
    """Count as used the huge pages that the kernel has given out beyond the books.

    Burstable pods and the host book none. On `own_nodes` they may be the requester's own.
    """
    for node, capacity in room.capacity.items():
        free = {} if node in own_nodes or not capacity.scalars else books.probe.free_hugepages(node)
        left = (capacity - room.used.get(node, NOTHING)).scalars
        missing = {n: left[n] - free[n] for n in wanted if n in free and left.get(n, 0) > free[n]}
        if missing:
            room.used = adjusted(room.used, {node: Resources(scalars=missing)}, +1)
