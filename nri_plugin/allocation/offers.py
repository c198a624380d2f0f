"""Turns a container's size into a grant, by asking placement, and enters the outcome."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.memory_share import memory_to_book
from nri_plugin.allocation.question import Offer, Question
from nri_plugin.allocation.state import (
    NO_GRANT,
    Claim,
    Container,
    Grant,
    Obstacle,
    Pending,
    Pod,
    StandingRefusal,
)
from nri_plugin.allocation.workload import DeviceHints, Size
from nri_plugin.placement.request import Owned, Reason, Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def offer(
    books: Books,
    container: Container,
    size: Size,
    count: int,
    start: Grant = NO_GRANT,
    *,
    keep: CpuSet = EMPTY,
    borrowing: Sequence[Claim] = (),
    among: CpuSet | None = None,
    take_held: bool = True,
    has_memory: bool = False,
    move: bool = False,
) -> Offer:
    """Find `count` CPUs, growing or shrinking from `start`, or raise a Refusal.

    The holds in `borrowing` count as free. A container that `has_memory` is not refused for lack
    of it; nor is one that runs and asks for no more. `move` lets it leave its CPUs, whatever its
    annotations say. The books do not change until `accept`.
    """
    running = container.spec.id in books.containers
    bound = container.policy.static_memory and (
        not size.memory or container.hugepages or memory_to_book(books, container, size)
    )
    if not (count or bound):
        return Offer(Grant(mems=start.mems) if running and start.mems else NO_GRANT)
    own = [container.claim, *borrowing] if container.claim else borrowing
    movable = move or not (container.pod_options.retain or count == len(start.cpus))
    owned = Owned(start.order, keep, movable=movable) if start.cpus and count else None
    question = Question(books, container, size, count, start, own, owned, take_held, among)
    has_memory = has_memory or (running and size.memory <= container.spec.size.memory)
    # Memory that is kept for pods that may never come back refuses nobody.
    kept = [claim for pod in books.expected.values() for claim in pod.claims.values()]
    may_borrow = take_held and any(claim.grant.booking for claim in kept)
    try:
        made = _answer(question, has_memory=has_memory and not may_borrow)
    except Refusal:
        if not may_borrow:
            raise
        question.own = [*own, *kept]
        made = _answer(question, has_memory=has_memory)
    # The search for pinned threads is slow, so it waits until it is sure to matter.
    if owned and running and len(keep) < count < len(start.cpus):
        owned.pinned = books.probe.pinned_masks(container.spec)
        if not all(start.active <= mask for mask in owned.pinned):
            made = _answer(question, has_memory=has_memory)
    return made


def _answer(question: Question, *, has_memory: bool) -> Offer:
    # A pod's huge pages follow its first exclusive container, which is likeliest to use them.
    hidden, booked = question.shares_pod_pages, question.container.pod.hugepages
    reruns = question.container.spec.name in question.container.pod.inits
    first = not reruns and question.is_first(to_be_pinned=bool(question.count))
    for_pod = hidden and (not booked or first)
    try:
        return question.with_memory(for_pod=for_pod)
    except Refusal as refusal:
        if hidden and not (for_pod or question.running):
            with suppress(Refusal):  # The pages may be its own, and not its neighbour's.
                return question.with_memory(for_pod=True)
        if has_memory and refusal.reason is Reason.NOT_ENOUGH_MEMORY:
            return question.without_memory()
        raise


def accept(books: Books, container: Container, made: Offer, pending: Pending | None = None) -> None:
    """Enter an offer in the books: outright, or beside the present grant as `pending`."""
    pod, claim = container.pod, container.claim
    assert claim
    books.assign(pod, claim, container, claim.grant if pending else made.grant, pending)
    if not pending:
        claim.why = made.why
    pod.within = made.within or pod.within
    if made.pod_hugepages is not None:
        books.book_hugepages(pod, made.pod_hugepages)


def use_hints(books: Books, container: Container, hints: DeviceHints) -> None:
    """Note where the container's devices are. Raises a Refusal if it cannot do without that."""
    if hints.refusal:
        raise hints.refusal.with_traceback(None)
    container.localities = hints.localities or container.localities
    if not hints.unknown:
        return
    if (policy := container.policy.topology).strict:
        problem = f"{policy} needs to know where its devices are, but {hints.unknown}"
        raise Refusal(Reason.DEVICES_UNKNOWN, problem, "kubelet will try again")
    message = f"placed without knowing where its devices are: {hints.unknown}"
    books.report(Kind.HINT_MISSING, Reason.DEVICES_UNKNOWN, container.ref, message)


def note_refusal(
    books: Books, pod: Pod, name: str, size: Size, refusal: Refusal, *, resize: bool
) -> None:
    """Remember and report a refused creation or resize."""
    now, before, ref = books.probe.now(), pod.refused.get(name), pod.ref(name)
    since, repeats = now, 0
    if before and before.resize == resize:
        since = before.since
        if (before.size, before.obstacle.reason) == (size, refusal.reason):
            repeats = before.repeats + 1
    obstacle = Obstacle.of(refusal)
    pod.refused[name] = StandingRefusal(ref, obstacle, size, resize, since, now, repeats)
    kind = Kind.RESIZE_REFUSED if resize else Kind.REFUSED
    message = str(refusal).removeprefix(f"{refusal.reason}: ")
    books.report(kind, refusal.reason, ref, message, repeats=repeats)
