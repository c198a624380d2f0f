"""Turns a container's size into a grant, by asking placement, and enters the outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.books import Books, adjusted, booked
from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.state import (
    NO_GRANT,
    Claim,
    Container,
    Grant,
    Pending,
    Pod,
    StandingRefusal,
)
from nri_plugin.allocation.workload import Qos, Size
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Owned, Placement, Reason, Refusal, Request, Room
from nri_plugin.placement.resources import Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


class Offer(NamedTuple):
    grant: Grant
    why: tuple[str, ...] = ()
    within: NodeSet = EMPTY
    pod_hugepages: Booking | None = None


def wanted_cpus(container: Container, size: Size) -> int:
    """How many exclusive CPUs this size earns it. Raises if it requires some and earns none."""
    pod, wish = container.pod.spec, container.pod_options.exclusive
    if wish is Exclusive.NEVER:
        return 0
    if pod.qos is not Qos.GUARANTEED:
        obstacle = f"its pod is {pod.qos}, not Guaranteed"
    elif not size.millicpus:
        return 0  # An ephemeral container, which cannot ask for anything.
    elif not size.whole_cpus:
        obstacle = f"it requests {size.millicpus}m, which is not a whole number of CPUs"
    elif (container.claim and container.claim.pod_level) or _bursts_to_pod_limit(size, pod.total):
        obstacle = "its CPU limit comes from pod-level resources"
    else:
        return size.whole_cpus
    if wish is Exclusive.REQUIRED:
        raise Refusal(
            Reason.NOT_EXCLUSIVE,
            f"nri-cpuset/exclusive is required, but {obstacle}",
            "give it a whole number of CPUs, and every container limits equal to its requests",
        )
    return 0


def _bursts_to_pod_limit(size: Size, total: Size) -> bool:
    return size.quota == total.quota and size.quota > size.whole_cpus * size.period


def inherits_pod_total(container: Container) -> bool:
    """Whether it and a live neighbour both ask for all the pod has, as pod-level resources do."""
    pod, millicpus = container.pod, container.spec.size.millicpus
    return millicpus == pod.spec.total.millicpus and any(
        other is not container and other.spec.size.millicpus == millicpus and other.grant.cpus
        for other in pod.containers.values()
    )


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
    """`count` CPUs, growing or shrinking from `start`. The holds in `ending` count as free.

    It changes nothing: `accept` does.
    """
    pod, policy = container.pod, container.pod_options.policy
    if not (count or policy.static_memory):
        return Offer(NO_GRANT)
    own = [container.claim, *ending] if container.claim else ending
    # Until something of the pod is placed, its nodes and huge pages are still open.
    first = not start.cpus and all(
        claim in own or claim.grant == NO_GRANT for claim in pod.claims.values()
    )
    request = Request(
        count, size.memory, container.spec.hugepages, container.localities, start.mems
    )
    for_pod = bool(pod.spec.hugepages) and not request.hugepages and (first or not pod.hugepages)
    if for_pod:
        request.hugepages = pod.spec.hugepages
    elif pod.hugepages:
        request.mems |= NodeSet.of(pod.hugepages)
    room = _room(books, own, start, pod.hugepages if for_pod else {})
    owned = Owned(start.order, keep) if start.cpus and count else None
    if owned and count < len(start.cpus):
        owned.pinned = books.probe.pinned_masks(container.spec)
    free = unheld = room.available
    if books.held.mask:
        unheld -= books.held - CpuSet.union(claim.grant.cpus for claim in own)

    def among(cpus: CpuSet) -> Placement:
        room.available = cpus
        if policy.scope is Scope.POD:
            request.within = (
                books.placer.pod_nodes(_pod_request(pod, request, size), room, policy)
                if first
                else pod.within
            )
        if owned:
            return books.placer.resize(request, room, policy, owned)
        return books.placer.place(request, room, policy)

    def place() -> Placement:
        try:
            return among(unheld)
        except Refusal:
            if unheld == free or not take_held:
                raise
        return among(free)

    running = container.spec.id in books.containers
    try:
        placement = place()
    except Refusal as refusal:
        needs_more = not running or size.memory > container.spec.size.memory
        if needs_more or refusal.reason is not Reason.NOT_ENOUGH_MEMORY:
            raise
        # It has that memory already, whatever the books say there is room for.
        request.hugepages, policy, for_pod = {}, replace(policy, static_memory=False), False
        placement = replace(place(), mems=start.mems, booking=start.booking)

    if running and (placement.idle.mask or start.idle.mask):
        # The options may have changed under it, and a thread that runs must keep running.
        placement.idle = (
            start.idle if placement.cpus == start.cpus else placement.idle - start.active
        )
    booking, pages = _split_hugepages(placement.booking) if for_pod else (placement.booking, None)
    order = start.with_cpus(placement.cpus).order if start.cpus else (placement.cpus,)
    grant = Grant(placement.cpus, order if count else (), placement.idle, placement.mems, booking)
    return Offer(grant, placement.why, request.within, pages)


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


def admit_without_hints(books: Books, container: Container, unknown: str) -> None:
    policy = container.pod_options.policy.topology
    if policy.strict:
        problem = f"{policy} needs to know where its devices are, but {unknown}"
        raise Refusal(Reason.DEVICES_UNKNOWN, problem, "kubelet will try again")
    message = f"placed without knowing where its devices are: {unknown}"
    books.report(Kind.HINT_MISSING, Reason.DEVICES_UNKNOWN, container.subject, message)


def note_refusal(
    books: Books, pod: Pod, name: str, size: Size, refusal: Refusal, *, resize: bool
) -> None:
    now, before = books.probe.now(), pod.refused.get(name)
    refused = pod.refused[name] = StandingRefusal(refusal, size, resize, since=now, last=now)
    if before and before.resize == resize:
        refused.since = before.since
        if (before.size, before.refusal.reason) == (size, refusal.reason):
            refused.repeats = before.repeats + 1
    kind = Kind.RESIZE_REFUSED if resize else Kind.REFUSED
    message = str(refusal).removeprefix(f"{refusal.reason}: ")
    books.report(kind, refusal.reason, pod.subject(name), message, repeats=refused.repeats)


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
        room.groups = {node: mems for mems in groups for node in mems}
    return room


def _pod_request(pod: Pod, request: Request, size: Size) -> Request:
    """The runtime's total does not say which containers are exclusive, so all that could be are."""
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
