"""Brings running containers to the size they ask for, outside any request of their own."""

from __future__ import annotations

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.notice import keep_after_notice
from nri_plugin.allocation.offers import accept, offer, wanted_cpus
from nri_plugin.allocation.state import Container, Grant
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def catch_up(books: Books) -> None:
    """Give the waiting whatever room there now is. Held CPUs are not for them."""
    for container in list(books.waiting.values()):
        claim, count = container.claim, container.spec.size.whole_cpus
        room = len(books.free - books.held)
        if not claim or claim.pending or count - len(claim.grant.cpus) > room:
            continue
        if (notice := claim.live_notice) and len(notice.coming.cpus) != count:
            continue  # kubelet is asking for yet another size.
        try:
            _bring_to_size(books, container, Cause.ROOM, take_held=False)
        except Refusal as refusal:
            container.problem = _shortfall(container, refusal)


def reconcile_size(
    books: Books, container: Container, cause: Cause, *, take_held: bool = True
) -> None:
    """Bring it to size now, or report that it has to wait."""
    try:
        _bring_to_size(books, container, cause, take_held=take_held)
    except Refusal as refusal:
        mark_short(books, container, refusal)


def mark_short(books: Books, container: Container, refusal: Refusal) -> None:
    container.problem, cpus = _shortfall(container, refusal), container.grant.active
    books.waiting[container.spec.id] = container
    books.report(Kind.DEGRADED, refusal.reason, container.subject, container.problem, cpus)


def _shortfall(container: Container, refusal: Refusal) -> str:
    held, asked = len(container.grant.cpus), container.spec.size.millicpus / 1000
    runs = f"on {held} CPUs" if held else "in the shared pool"
    return f"asks for {asked:g} CPUs but runs {runs}: {refusal.problem}"


def mark_at_size(books: Books, container: Container) -> None:
    container.problem = ""
    books.waiting.pop(container.spec.id, None)


def override_spec(books: Books, container: Container) -> None:
    """Set its cpuset on its cgroup at once, and in its spec with the next reply."""
    container.confined = container.claim is not None
    books.stale[container.spec.id] = container
    books.touch(container.pod)


def _bring_to_size(books: Books, container: Container, cause: Cause, *, take_held: bool) -> None:
    claim, size = container.claim, container.spec.size
    assert claim
    before, count = claim.grant, wanted_cpus(container, size)
    if count != len(before.cpus):
        # It is too late to refuse a shrink below the must-keep set.
        keep = claim.keep if len(claim.keep) <= count else EMPTY
        keep = keep_after_notice(books, container, size, count, keep)
        start = _without_broken_cores(books, container)
        made = offer(
            books, container, size, count, start, keep=keep & start.cpus, take_held=take_held
        )
        claim.notice = None
        accept(books, container, made)
        override_spec(books, container)
        if count:
            was = f"was on {before.active}" if before.cpus else "was not pinned"
            books.report(
                Kind.PINNED_LATE, cause, container.subject, was, made.grant.active, made.why
            )
        else:
            books.report(Kind.RELEASED, cause, container.subject, "now shared", before.cpus)
    mark_at_size(books, container)


def _without_broken_cores(books: Books, container: Container) -> Grant:
    """Where cores have to be whole, one that has lost a thread is replaced as a whole."""
    grant, machine = container.grant, books.rules.machine
    if not (
        container.pod_options.policy.whole_cores and len(grant.cpus) % machine.threads_per_core
    ):
        return grant
    cores = (machine.cores[machine.cpus[cpu].core] for cpu in grant.cpus)
    broken = CpuSet.union(core for core in cores if len(core) < machine.threads_per_core)
    return grant.with_cpus(grant.cpus - broken)
