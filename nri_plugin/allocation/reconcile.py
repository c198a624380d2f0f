"""Brings running containers to the size they ask for, outside any request of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_tb

from nri_plugin.allocation.bookings import book_running
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.container_options import read_running_options
from nri_plugin.allocation.eligibility import most_cpus, wanted_cpus, why_shared
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.notice import keep_after_notice
from nri_plugin.allocation.offers import accept, offer
from nri_plugin.allocation.pod_level import keep_quota, mark_inheritors
from nri_plugin.allocation.state import NO_GRANT, Container, Grant, Obstacle, Pod
from nri_plugin.placement.request import Reason, Refusal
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
    # Those that are bound to the fewest nodes have the least choice of where to be charged.
    for container in sorted((c for c in causes if c.spec.mems), key=lambda c: len(c.spec.mems)):
        with guarded(container):
            book_running(books, container)
    # Shrinks go first, since they make room.
    for container in sorted(causes, key=lambda c: c.spec.size.whole_cpus > len(c.grant.cpus)):
        with guarded(container):
            if not _is_resizing(books, container):
                cause = causes[container]
                reconcile_size(books, container, cause, take_held=container not in can_wait)
            book_running(books, container)


@contextmanager
def guarded(container: Container) -> Iterator[None]:
    """Turn a bug into a condition of this container, so that the others are still served."""
    try:
        yield
    except Exception as error:
        *_, (frame, line) = walk_tb(error.__traceback__)
        container.fault = f"{error!r} in {frame.f_code.co_name}, line {line}"


def catch_up(books: Books) -> None:
    """Give the waiting containers whatever room there now is, but no held CPUs."""
    for container in list(books.waiting):
        size = container.spec.size
        missing = 0 if why_shared(container, size) else size.whole_cpus - len(container.grant.cpus)
        if missing <= len(books.free - books.held) and not _is_resizing(books, container):
            reconcile_size(books, container, Cause.ROOM, take_held=False)


def reconcile_size(
    books: Books, container: Container, cause: Cause, *, take_held: bool = True
) -> None:
    """Bring the container to its size now. If it has to wait, it does so on no more than that."""
    try:
        count = wanted_cpus(container, container.spec.size)
        _change_to(books, container, count, cause, take_held=take_held)
    except Refusal as refusal:
        books.set_waiting(container, Obstacle.of(refusal))
        if refusal.reason is not Reason.NOTICE:
            _give_up_excess(books, container, cause)
    else:
        books.set_waiting(container, None)


def take_back_guesses(
    books: Books, pod: Pod, containers: Iterable[Container], favourite: Container | None = None
) -> None:
    """Return to the pool those of a pod's containers that turn out to have inherited their size."""
    for container in mark_inheritors(books, pod, containers, favourite):
        if container.spec.id not in books.containers:
            continue  # It is only now being created.
        books.touch(pod)
        if container.claim and container.claim.pending:
            books.set_waiting(container, Obstacle(Reason.NOT_EXCLUSIVE, "its size is inherited"))
        else:
            reconcile_size(books, container, Cause.POD_LEVEL)
        keep_quota(books, pod)


def _give_up_excess(books: Books, container: Container, cause: Cause) -> None:
    most = most_cpus(container, books.rules.machine.threads_per_core)
    if len(container.grant.cpus) * 1000 <= container.spec.size.millicpus and most:
        return
    for count in (most, 0):
        try:
            _change_to(books, container, count, cause, take_held=False)
        except Refusal as refusal:
            if refusal.reason is not Reason.NOTICE:
                continue
        return


def _is_resizing(books: Books, container: Container) -> bool:
    """Whether kubelet is in the middle of giving the container yet another size."""
    claim = container.claim
    assert claim
    notice = claim.live_notice if container in books.waiting else None
    asked = notice.millicpus if notice else None
    return bool(claim.pending) or asked not in (None, container.spec.size.millicpus)


def _change_to(
    books: Books, container: Container, count: int, cause: Cause, *, take_held: bool
) -> None:
    claim, size = container.claim, container.spec.size
    assert claim
    before = claim.grant
    if count == len(before.cpus):
        return
    # It is too late to refuse a shrink below the must-keep set.
    keep = claim.keep if len(claim.keep) <= count else EMPTY
    keep = keep_after_notice(books, container, size, count, keep)
    start = _without_broken_cores(books, container)
    if not (start.cpus or container.spec.mems):
        start = NO_GRANT  # Its memory is only booked, so it can come to wherever the CPUs are.
    keep -= before.cpus - start.cpus
    try:
        made = offer(books, container, size, count, start, keep=keep, take_held=take_held)
    except Refusal:
        if count > len(before.cpus):
            raise
        # Memory that it already has, and that does not fit, is no reason to keep CPUs.
        made = offer(
            books, container, size._replace(memory=0), count, start, keep=keep, take_held=False
        )
        made = made._replace(grant=made.grant._replace(booking=start.booking))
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
