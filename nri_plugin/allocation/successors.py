"""What a container gets when a hold is waiting under its name."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.eligibility import most_cpus
from nri_plugin.allocation.offers import offer
from nri_plugin.allocation.question import Offer
from nri_plugin.allocation.state import Claim, Container
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY


def offer_to_successor(books: Books, container: Container, hold: Claim, count: int) -> Offer:
    """Offer as much of the hold as is left and fits, or else other CPUs."""
    size = container.spec.size
    if hold.from_last_boot:
        # It is judged afresh, since a reboot is when a new policy or machine is meant to count.
        with suppress(Refusal):
            return offer(books, container, size, count, among=hold.grant.cpus)
    elif _is_whole(books, hold):
        return offer(books, container, size, count, hold.grant)
    else:
        rest = hold.grant.cpus & books.grantable
        start = hold.grant.with_cpus(rest if books.shareable - books.taken - rest else EMPTY)
        with suppress(Refusal):
            return offer(books, container, size, count, start._replace(mems=EMPTY))
    return offer(books, container, size, count)


def offer_despite_refusal(books: Books, container: Container, hold: Claim) -> Offer | None:
    """Offer what lets a container run again, though not at its size. None if nothing does.

    kubelet recreates a crashed container at a size that we had refused as a resize. It gets its
    hold, but never more than it now asks for.
    """
    size, had = container.spec.size, len(hold.grant.cpus)
    required = container.pod_options.exclusive is Exclusive.REQUIRED
    ran_shared_so = hold.millicpus == size.millicpus
    if hold.from_last_boot or not _is_whole(books, hold):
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
    return (
        not hold.broken and cpus <= books.grantable and bool(books.shareable - books.taken - cpus)
    )
