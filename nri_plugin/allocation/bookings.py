"""Keeps the memory that is booked for a running container in line with its limit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.eligibility import why_shared
from nri_plugin.allocation.memory_share import beyond_pod_limit, memory_to_book
from nri_plugin.allocation.offers import accept, offer
from nri_plugin.allocation.state import Claim, Container, Pod
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import NOTHING, Booking, Resources
from nri_plugin.topology.cpuset import NodeSet


def book_running(books: Books, container: Container) -> None:
    """Make the books show the memory of a container that is running, whether or not it fits.

    It is not bound to the nodes that it is charged to, since the kernel would move its pages.
    """
    claim, spec = container.claim, container.spec
    assert claim
    counts = books.rules.policy.static_memory or container.hugepages != {}
    in_plan = spec.name in container.pod.inits and any(
        c.planned for c in container.pod.claims.values()
    )
    if not counts or claim.pending or in_plan:
        return
    start = claim.grant._replace(mems=claim.grant.mems or spec.mems)
    # A booking may be that of an earlier container of its name, which had other nodes.
    if not start.booking or _reachable(start.booking, start.mems) != start.booking:
        start = start._replace(booking={})
        books.assign(container.pod, claim, container, start)
        with suppress(Refusal):
            made = offer(books, container, spec.size, len(start.cpus), start)
            booking = _reachable(made.grant.booking, start.mems)
            grant = made.grant._replace(mems=start.mems, booking=booking)
            accept(books, container, made._replace(grant=grant, why=claim.why))
    if books.rules.policy.static_memory and spec.size.memory:
        due = memory_to_book(books, container, spec.size)
        if due or claim.grant.booking:
            _rebook(books, container, due)


def _reachable(booking: Booking, mems: NodeSet) -> Booking:
    return {node: has for node, has in booking.items() if not mems or node in mems}


def follow_limit(books: Books, container: Container) -> None:
    """Correct a booking for a memory limit that the runtime has applied, whether or not it fits.

    A larger limit is charged to the container's nodes as far as they have room, so that no
    newcomer is promised memory that this one may take.
    """
    claim, size = container.claim, container.spec.size
    if not (claim and claim.grant.booking and books.rules.policy.static_memory) or claim.pending:
        return
    if size.memory:
        _rebook(books, container, memory_to_book(books, container, size))


def follow_limits(books: Books, pod: Pod) -> None:
    """Do `follow_limit` for a pod. If its limit has fallen, the largest containers give way."""
    if books.rules.policy.static_memory:
        for container in sorted(pod.containers.values(), key=_rank, reverse=True):
            follow_limit(books, container)


@contextmanager
def neighbours_giving_way(books: Books, newcomer: Container) -> Iterator[None]:
    """Take from the bookings of larger neighbours what a new container needs of its pod's limit.

    After the block, they get back what it has not booked.
    """
    pod, larger = newcomer.pod, []
    if books.rules.policy.static_memory and pod.containers and not newcomer.grant.booking:
        excess, rank = beyond_pod_limit(books, newcomer), _rank(newcomer)
        neighbours = pod.containers.values() if excess else ()
        larger = [each for each in neighbours if each.grant.memory > 1 and _rank(each) > rank]
        for each in sorted(larger, key=_rank, reverse=True):
            had = each.grant.memory
            _rebook(books, each, had - excess)
            excess -= had - each.grant.memory
    try:
        yield
    finally:
        for each in sorted(larger, key=_rank):
            follow_limit(books, each)


def _rank(container: Container) -> tuple[int, bool]:
    """Rank a pod's containers: the lowest is the first to be charged its whole limit."""
    size = container.spec.size
    return size.memory, bool(why_shared(container, size))


def _rebook(books: Books, container: Container, memory: int) -> None:
    """Charge a container so much, as far as its nodes have room. One byte keeps it in the books."""
    claim = container.claim
    assert claim
    missing = max(memory, 1) - claim.grant.memory
    booking = _less(claim.grant.booking, -missing) if missing < 0 else _more(books, claim, missing)
    if booking != claim.grant.booking and not claim.pending:
        books.assign(container.pod, claim, container, claim.grant._replace(booking=booking))


def _less(booking: Booking, excess: int) -> Booking:
    for node, has in reversed(list(booking.items())):
        part = min(excess, has.memory)
        booking, excess = adjusted(booking, {node: Resources(memory=part)}, -1), excess - part
    return {node: has for node, has in booking.items() if has}


def _more(books: Books, claim: Claim, missing: int) -> Booking:
    booking, capacity = claim.grant.booking, books.rules.capacity
    for node in claim.grant.mems or capacity:
        left = capacity.get(node, NOTHING).memory - books.used.get(node, NOTHING).memory
        if (part := min(missing, left)) > 0:
            booking, missing = adjusted(booking, {node: Resources(memory=part)}, +1), missing - part
    return booking
