"""Keeps the memory that is booked for a running container in line with its limit."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.offers import accept, offer
from nri_plugin.allocation.pod_level import memory_to_book
from nri_plugin.allocation.state import Claim, Container
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import NOTHING, Booking, Resources


def book_running(books: Books, container: Container) -> None:
    """Enter in the books the memory of a container that started without a booking.

    It is not bound to those nodes, since the kernel would move its pages under it.
    """
    claim, spec = container.claim, container.spec
    assert claim
    counts = books.rules.policy.static_memory or container.hugepages != {}
    in_plan = spec.name in container.pod.inits and any(
        c.planned for c in container.pod.claims.values()
    )
    if counts and not (claim.grant.booking or claim.pending or in_plan):
        with suppress(Refusal):  # It is running, whether or not it fits.
            start = claim.grant._replace(mems=claim.grant.mems or spec.mems)
            made = offer(books, container, spec.size, len(start.cpus), start)
            grant = made.grant._replace(mems=start.mems)
            accept(books, container, made._replace(grant=grant, why=claim.why))


def follow_limit(books: Books, container: Container) -> None:
    """Correct a booking for a memory limit that the runtime has applied, whether or not it fits.

    A larger limit is charged to the container's nodes as far as they have room, so that no
    newcomer is promised memory that this one may take.
    """
    claim, size = container.claim, container.spec.size
    if not (claim and claim.grant.booking and books.rules.policy.static_memory) or claim.pending:
        return
    has = sum(each.memory for each in claim.grant.booking.values())
    if has > size.memory > 0:
        booking = _less(claim.grant.booking, has - size.memory)
    else:
        booking = _more(books, claim, memory_to_book(container, size) - has)
    if booking != claim.grant.booking:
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
