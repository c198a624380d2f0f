"""Brings running containers to the size they ask for, outside any request of their own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from nri_plugin.allocation.annotations import read_running_options
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.eligibility import wanted_cpus
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.notice import keep_after_notice
from nri_plugin.allocation.offers import accept, offer
from nri_plugin.allocation.state import Container, Grant, Obstacle
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def read_options(books: Books, container: Container) -> None:
    """Read a running container's annotations under the present rules. It is too late to refuse."""
    pod, name = container.pod.spec, container.spec.name
    found = read_running_options(pod.annotations, name, books.rules, pod.namespace)
    container.pod_options, container.ignored = found


def reconcile_all(
    books: Books, causes: Mapping[Container, Cause], can_wait: set[Container]
) -> None:
    """Give containers of Guaranteed pods their size, and book their memory.

    This is the last phase of both a recovery and a reload. Those that `can_wait` have lost
    nothing, and so do not take held CPUs.
    """
    # Shrinks go first, since they make room.
    for container in sorted(causes, key=lambda c: c.spec.size.whole_cpus > len(c.grant.cpus)):
        with guarded(container):
            if not _is_resizing(books, container):
                cause = causes[container]
                reconcile_size(books, container, cause, take_held=container not in can_wait)
            _book_memory(books, container)


@contextmanager
def guarded(container: Container) -> Iterator[None]:
    """Turn a bug into a condition of this container, so that the others are still served."""
    try:
        yield
    except Exception as error:
        container.fault = repr(error)


def catch_up(books: Books) -> None:
    """Give the waiting containers whatever room there now is, but no held CPUs."""
    for container in list(books.waiting):
        missing = container.spec.size.whole_cpus - len(container.grant.cpus)
        if missing <= len(books.free - books.held) and not _is_resizing(books, container):
            reconcile_size(books, container, Cause.ROOM, take_held=False)


def reconcile_size(
    books: Books, container: Container, cause: Cause, *, take_held: bool = True
) -> None:
    """Bring the container to its size now, or else let it wait."""
    try:
        _bring_to_size(books, container, cause, take_held=take_held)
    except Refusal as refusal:
        books.set_waiting(container, Obstacle.of(refusal))
    else:
        books.set_waiting(container, None)


def _is_resizing(books: Books, container: Container) -> bool:
    """Whether kubelet is in the middle of giving the container yet another size."""
    claim = container.claim
    assert claim
    notice = claim.live_notice if container in books.waiting else None
    return bool(claim.pending) or (
        notice is not None and len(notice.coming.cpus) != container.spec.size.whole_cpus
    )


def _bring_to_size(books: Books, container: Container, cause: Cause, *, take_held: bool) -> None:
    claim, size = container.claim, container.spec.size
    assert claim
    before, count = claim.grant, wanted_cpus(container, size)
    if count == len(before.cpus):
        return
    # It is too late to refuse a shrink below the must-keep set.
    keep = claim.keep if len(claim.keep) <= count else EMPTY
    keep = keep_after_notice(books, container, size, count, keep)
    start = _without_broken_cores(books, container)
    made = offer(books, container, size, count, start, keep=keep & start.cpus, take_held=take_held)
    claim.notice = None
    accept(books, container, made)
    books.outdate_spec(container)
    if count:
        was = f"was on {before.active}" if before.cpus else "was not pinned"
        books.report(Kind.PINNED_LATE, cause, container.ref, was, made.grant.active, made.why)
    else:
        books.report(Kind.RELEASED, cause, container.ref, "now shared", before.cpus)


def _without_broken_cores(books: Books, container: Container) -> Grant:
    """Return the grant less any core that has lost a thread, where cores have to be whole."""
    grant, machine = container.grant, books.rules.machine
    if not (container.policy.whole_cores and len(grant.cpus) % machine.threads_per_core):
        return grant
    cores = (machine.cores[machine.cpus[cpu].core] for cpu in grant.cpus)
    broken = CpuSet.union(core for core in cores if len(core) < machine.threads_per_core)
    return grant.with_cpus(grant.cpus - broken)


def _book_memory(books: Books, container: Container) -> None:
    """Enter in the books the memory of a container that started without a booking."""
    claim, spec = container.claim, container.spec
    assert claim
    counts = books.rules.policy.static_memory or spec.hugepages or container.pod.spec.hugepages
    if counts and not (claim.grant.booking or claim.pending):
        with suppress(Refusal):  # It is running, whether or not it fits.
            start = claim.grant._replace(mems=claim.grant.mems or spec.mems)
            made = offer(books, container, spec.size, len(start.cpus), start)
            accept(books, container, made._replace(why=claim.why))
