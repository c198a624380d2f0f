"""Turns a container's size into a grant, by asking placement, and enters the outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.allocation.books import Books, adjusted, booked
from nri_plugin.allocation.events import Kind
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
from nri_plugin.placement.policy import Policy, Scope
from nri_plugin.placement.request import Owned, Placement, Reason, Refusal, Request, Room
from nri_plugin.placement.resources import Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


class Offer(NamedTuple):
    """A grant that is not yet in the books, and what comes with it for the pod."""

    grant: Grant
    why: tuple[str, ...] = ()
    within: NodeSet = EMPTY
    pod_hugepages: Booking | None = None


def offer(
    books: Books,
    container: Container,
    size: Size,
    count: int,
    start: Grant = NO_GRANT,
    *,
    keep: CpuSet = EMPTY,
    ending: Sequence[Claim] = (),
    take_held: bool = True,
) -> Offer:
    """Find `count` CPUs, growing or shrinking from `start`, or raise a Refusal.

    The holds in `ending` count as free. The books do not change until `accept`.
    """
    policy = container.policy
    if not (count or policy.static_memory):
        return Offer(NO_GRANT)
    own = [container.claim, *ending] if container.claim else ending
    question = _Question(books, container, size, count, start, own)
    if start.cpus and count:
        shrinks = count < len(start.cpus)
        pinned = books.probe.pinned_masks(container.spec) if shrinks else ()
        question.owned = Owned(start.order, keep, pinned)
    running = container.spec.id in books.containers
    try:
        placement = question.ask(policy, take_held=take_held)
    except Refusal as refusal:
        needs_more = not running or size.memory > container.spec.size.memory
        if needs_more or refusal.reason is not Reason.NOT_ENOUGH_MEMORY:
            raise
        # It has that memory already, whatever the books say there is room for.
        question.request.hugepages, question.pages_for_pod = {}, False
        placement = question.ask(replace(policy, static_memory=False), take_held=take_held)
        placement.mems, placement.booking = start.mems, start.booking

    cpus, idle, booking, pages = placement.cpus, placement.idle, placement.booking, None
    if running:
        # The options may have changed under it, and a thread that runs must keep running.
        idle = start.idle if cpus == start.cpus else idle - start.active
    if question.pages_for_pod:
        booking, pages = _split_hugepages(booking)
    order = start.with_cpus(cpus).order if start.cpus else (cpus,)
    grant = Grant(cpus, order if count else (), idle, placement.mems, booking)
    return Offer(grant, placement.why, question.request.within, pages)


class _Question:
    """One container's request and the room for it, in placement's terms."""

    def __init__(
        self,
        books: Books,
        container: Container,
        size: Size,
        count: int,
        start: Grant,
        own: Sequence[Claim],
    ) -> None:
        pod, spec = container.pod, container.spec
        self._books, self._pod, self._size, self._own = books, pod, size, own
        # Until something of the pod is placed, its nodes and huge pages are still open.
        self._first = not start.cpus and all(
            claim in own or claim.grant == NO_GRANT for claim in pod.claims.values()
        )
        self.request = Request(count, size.memory, spec.hugepages, container.localities, start.mems)
        self.request.booked = start.booking
        hidden = bool(pod.spec.hugepages) and not spec.hugepages
        self.pages_for_pod = hidden and (self._first or not pod.hugepages)
        """Whether it asks for the whole pod's huge pages, since the runtime hides its share."""
        if self.pages_for_pod:
            self.request.hugepages = pod.spec.hugepages
        elif pod.hugepages:
            self.request.mems |= NodeSet.of(pod.hugepages)
        self._room = _room(books, own, start, pod.hugepages if self.pages_for_pod else {})
        self.owned: Owned | None = None

    def ask(self, policy: Policy, *, take_held: bool) -> Placement:
        """Place it outside other containers' holds, or failing that, and if it may, in them."""
        room = self._room
        held = self._books.held
        if held and (held := held - CpuSet.union(claim.grant.cpus for claim in self._own)):
            try:
                return self._place(replace(room, available=room.available - held), policy)
            except Refusal:
                if not take_held:
                    raise
        return self._place(room, policy)

    def _place(self, room: Room, policy: Policy) -> Placement:
        placer, request, pod = self._books.placer, self.request, self._pod
        if policy.scope is Scope.POD and self._first:
            request.within = placer.pod_nodes(_pod_request(pod, request, self._size), room, policy)
        elif policy.scope is Scope.POD:
            request.within = pod.within
        if self.owned:
            return placer.resize(request, room, policy, self.owned)
        return placer.place(request, room, policy)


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


def _room(books: Books, own: Sequence[Claim], start: Grant, own_hugepages: Booking) -> Room:
    rules = books.rules
    others = books.taken | start.cpus
    room = Room(
        books.grantable - others,
        rules.reserved,
        rules.isolated,
        books.shareable - others,
        rules.capacity,
        books.used,
        resized=books.resized,
    )
    if books.used or books.memory_groups:
        grants = [booked(claim) for claim in own]
        for booking in (own_hugepages, *(grant.booking for grant in grants)):
            room.used = adjusted(room.used, booking, -1)
        groups = books.memory_groups - Counter(grant.mems for grant in grants)
        room.groups = {
            node: NodeSet.union(mems for mems in groups if node in mems)
            for node in NodeSet.union(groups)
        }
    return room


def _pod_request(pod: Pod, request: Request, size: Size) -> Request:
    """Return the request of the whole pod. Any container that could be exclusive counts as such."""
    total = pod.spec.total
    cpus = request.cpus + max(0, total.millicpus - size.millicpus) // 1000
    hugepages = pod.spec.hugepages or request.hugepages
    return Request(cpus, max(total.memory, request.memory), hugepages, request.localities)


def _split_hugepages(booking: Booking) -> tuple[Booking, Booking]:
    memory = {node: Resources(memory=has.memory) for node, has in booking.items() if has.memory}
    pages = {
        node: Resources(scalars=has.scalars)
        for node, has in booking.items()
        if any(has.scalars.values())
    }
    return memory, pages
