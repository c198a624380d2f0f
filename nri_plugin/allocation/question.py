"""Puts one container's request to placement, and turns the answer into an offer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nri_plugin.allocation.annotation_index import opts_any_out
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.memory_share import memory_to_book
from nri_plugin.allocation.room import count_unbooked_pages, held_for_others, room_for
from nri_plugin.allocation.shaping import peak_request
from nri_plugin.allocation.state import NO_GRANT, Claim, Container, Grant
from nri_plugin.allocation.workload import Size
from nri_plugin.placement.policy import Policy, Scope
from nri_plugin.placement.request import Owned, Placement, Refusal, Request, Room
from nri_plugin.placement.resources import Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


class Offer(NamedTuple):
    """A grant that is not yet in the books, and what comes with it for the pod."""

    grant: Grant
    why: tuple[str, ...] = ()
    within: NodeSet = EMPTY
    pod_hugepages: Booking | None = None


@dataclass(slots=True)
class Question:
    """A container that wants `count` CPUs, starting from those of `start`."""

    books: Books
    container: Container
    size: Size
    count: int
    start: Grant
    own: Sequence[Claim]
    """The claims whose CPUs and memory count as free for it."""
    owned: Owned | None
    take_held: bool
    among: CpuSet | None

    @property
    def running(self) -> bool:
        return self.container.spec.id in self.books.containers

    @property
    def shares_pod_pages(self) -> bool:
        """Whether the runtime shows only its pod's huge pages, and hides its own share of them."""
        return self.container.hugepages is None

    def is_first(self, *, to_be_pinned: bool = False) -> bool:
        """Whether nothing of the pod is placed yet, or with `to_be_pinned` none of its CPUs."""
        others = (c.grant for c in self.container.pod.claims.values() if c not in self.own)
        placed = any(grant.cpus if to_be_pinned else grant != NO_GRANT for grant in others)
        return not (self.start.cpus or placed)

    def with_memory(self, *, for_pod: bool) -> Offer:
        """Place CPUs and memory. `for_pod` books the pod's huge pages, wherever they were."""
        pod, request = self.container.pod, self._request()
        request.hugepages = pod.spec.hugepages if for_pod else self.container.hugepages or {}
        if not (for_pod or request.mems):
            request.mems = NodeSet.of(pod.hugepages)
        room = room_for(self.books, self.own, self.start, pod.hugepages if for_pod else {})
        if request.hugepages and not self.running:
            own_nodes = {*pod.hugepages, *(n for claim in self.own for n in claim.grant.booking)}
            count_unbooked_pages(self.books, room, request.hugepages, own_nodes)
        placement, pages = self._ask(request, room, self.container.policy), None
        if for_pod:
            placement.booking, pages = _split_hugepages(placement.booking)
        return Offer(self._grant(placement), placement.why, request.within, pages)

    def without_memory(self) -> Offer:
        """Place only CPUs, and leave the container's memory as it is booked."""
        request, room = self._request(), room_for(self.books, self.own, self.start, {})
        placement = self._ask(request, room, replace(self.container.policy, static_memory=False))
        placement.mems, placement.booking = self.start.mems, self.start.booking
        return Offer(self._grant(placement), placement.why, request.within)

    def _request(self) -> Request:
        start, localities = self.start, self.container.localities
        memory = memory_to_book(self.books, self.container, self.size)
        return Request(self.count, memory, {}, localities, start.mems, EMPTY, start.booking)

    def _ask(self, request: Request, room: Room, policy: Policy) -> Placement:
        """Place it outside other containers' holds, or failing that, and if it may, in them."""
        if self.among is not None:
            room.available &= self.among
        if held := held_for_others(self.books, self.own) & room.available:
            try:
                return self._place(request, replace(room, available=room.available - held), policy)
            except Refusal:
                if not self.take_held:
                    raise
        return self._place(request, room, policy)

    def _place(self, request: Request, room: Room, policy: Policy) -> Placement:
        if policy.scope is Scope.POD:
            request.within = self._pod_nodes(replace(request, within=EMPTY), room, policy)
        if self.owned:
            return self.books.placer.resize(request, room, policy, self.owned)
        return self.books.placer.place(request, room, policy)

    def _pod_nodes(self, request: Request, room: Room, policy: Policy) -> NodeSet:
        """Return the pod's nodes, which are chosen anew while nothing ties it to them."""
        pod, choose = self.container.pod, self.books.placer.pod_nodes
        elsewhere = any(not each.nodes & pod.within for each in request.localities)
        first = self.is_first(to_be_pinned=bool(self.count) and (elsewhere or not pod.within))
        # With a shape, its nodes were chosen for all of it, and stay until it has started.
        starting = pod.shape and pod.within and not (self.container.successor or self.running)
        # A shared container that comes back has only its memory to tie it.
        returning = pod.within and self.start.mems and not (self.count or self.running)
        if not first or returning or (starting and not elsewhere):
            return pod.within
        if pod.shape and not (self.running or self.container.successor):
            return choose(peak_request(self.books, pod, request), room, policy)
        if not (self.running or self.among is not None):
            try:
                return choose(self._for_whole_pod(request), room, policy)
            except Refusal:
                # Its total may be an init container's that has run, or include one that opts out.
                if not (pod.within or opts_any_out(pod.spec.annotations)):
                    raise
        return choose(request, room, policy)

    def _for_whole_pod(self, request: Request) -> Request:
        """Add the pod's containers that are still to come. Any that could be exclusive counts."""
        pod = self.container.pod
        sizes = [self.size, *(each.spec.size for each in pod.containers.values())]
        cpus = request.cpus + max(0, pod.millicpus - sum(s.millicpus for s in sizes)) // 1000
        memory = request.memory + max(0, pod.spec.total.memory - sum(s.memory for s in sizes))
        return Request(cpus, memory, pod.spec.hugepages or request.hugepages, request.localities)

    def _grant(self, placement: Placement) -> Grant:
        start, cpus, idle, mems = self.start, placement.cpus, placement.idle, placement.mems
        if self.running:
            # The options may have changed under it, and a thread that runs must keep running.
            idle = start.idle if cpus == start.cpus else idle - start.active
            mems = mems or start.mems  # Nothing takes a binding away again.
        order = start.with_cpus(cpus).order if start.cpus else (cpus,)
        return Grant(cpus, order if self.count else (), idle, mems, placement.booking)


def _split_hugepages(booking: Booking) -> tuple[Booking, Booking]:
    memory = {node: Resources(memory=has.memory) for node, has in booking.items() if has.memory}
    pages = {
        node: Resources(scalars=has.scalars)
        for node, has in booking.items()
        if any(has.scalars.values())
    }
    return memory, pages
