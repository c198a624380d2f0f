"""What a new container gets, given the holds that wait for it and for its pod."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.eligibility import most_cpus
from nri_plugin.allocation.memory_share import memory_to_book
from nri_plugin.allocation.offers import offer
from nri_plugin.allocation.question import Offer
from nri_plugin.allocation.room import leaves_pool
from nri_plugin.allocation.state import Claim, Container
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def offer_to_successor(books: Books, container: Container, hold: Claim, count: int) -> Offer:
    """Offer as much of the hold as is left and fits, or else other CPUs."""
    size = container.spec.size
    shape = container.pod.shape and container.pod.shape.container(hold.name)
    resized = hold.millicpus not in (0, size.millicpus)
    if hold.unused:
        return _offer_as_planned(books, container, hold, count)
    if shape and shape.restarts_to_resize and resized and not hold.keep:
        # Its threads are new, so nothing is gained by keeping its old CPUs.
        with suppress(Refusal):
            return offer(books, container, size, count, take_held=False)
    if hold.from_last_boot:
        # It is judged afresh, since a reboot is when a new policy or machine is meant to count.
        with suppress(Refusal):
            return offer(books, container, size, count, among=hold.grant.cpus)
    elif _is_whole(books, hold):
        return offer(books, container, size, count, hold.grant)
    else:
        rest = hold.grant.cpus & books.grantable
        start = hold.grant.with_cpus(rest if leaves_pool(books, hold, rest) else EMPTY)
        with suppress(Refusal):
            return offer(books, container, size, count, start._replace(mems=EMPTY))
    return offer(books, container, size, count)


def _offer_as_planned(books: Books, container: Container, hold: Claim, count: int) -> Offer:
    """Offer what was set aside, unless the container's size or its devices have proved it wrong."""
    size, grant = container.spec.size, hold.grant
    fits = len(grant.cpus) == count and grant.cpus <= books.grantable and not hold.broken
    if grant.memory not in (0, size.memory):
        fits = fits and memory_to_book(books, container, size) <= grant.memory < size.memory
    nodes = books.rules.machine.nodes_of(grant.cpus) or grant.mems
    if fits and not (nodes and container.localities):
        return Offer(grant, hold.why)
    if all(each.nodes & nodes for each in container.localities):
        with suppress(Refusal):
            return offer(books, container, size, count, among=grant.cpus)
    return offer(books, container, size, count)


def offer_to_newcomer(books: Books, container: Container, holds: list[Claim], count: int) -> Offer:
    """Offer CPUs to a container without a hold. An init container borrows its pod's `holds`."""
    size = container.spec.size
    if any(hold.planned for hold in holds):
        among = CpuSet.union(hold.grant.cpus for hold in holds)
        with suppress(Refusal):
            made = offer(books, container, size, count, borrowing=holds, among=among)
            # The holds have its memory booked already.
            return made._replace(grant=made.grant._replace(booking={}))
    return offer(books, container, size, count, borrowing=holds)


def offer_despite_refusal(books: Books, container: Container, hold: Claim) -> Offer | None:
    """Offer what lets a container run again, though not at its size. None if nothing does.

    kubelet recreates a crashed container at a size that we had refused as a resize. It gets its
    hold, but never more than it now asks for.
    """
    size, had = container.spec.size, len(hold.grant.cpus)
    required = container.pod_options.exclusive is Exclusive.REQUIRED
    ran_shared_so = hold.millicpus == size.millicpus
    if hold.from_last_boot or hold.unused or not _is_whole(books, hold):
        return None
    if required and not (had or ran_shared_so):
        return None
    most = most_cpus(container, books.rules.machine.threads_per_core)
    if had <= most:
        return Offer(hold.grant, hold.why)
    with suppress(Refusal):
        return offer(books, container, size, most, hold.grant, has_memory=True)
    return Offer(hold.grant.with_cpus(EMPTY))


def _is_whole(books: Books, hold: Claim) -> bool:
    cpus = hold.grant.cpus
    return not hold.broken and cpus <= books.grantable and leaves_pool(books, hold, cpus)
