"""The entry to placement.

`create`, `resize` and `move` decide, on an `attempt` that holds what they share. Sets of nodes come
from `hints`, `memory` and `merge`. Within them, CPUs come from `narrow` and `fit` or, under
`placement: kubelet`, from `packer` and `distribute`. `refusals` words each refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from nri_plugin.placement import refusals
from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.create import create
from nri_plugin.placement.move import move
from nri_plugin.placement.packer import pack
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.request import Owned, Placement, Refusal, Request, Room
from nri_plugin.placement.resize import grow, shrink
from nri_plugin.placement.tables import CpuMask, Tables
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet
from nri_plugin.topology.machine import Machine

T = TypeVar("T")


class Placer:
    """Places requests on one machine. It keeps only the machine's tables, and no allocations."""

    def __init__(self, machine: Machine) -> None:
        self._tables = Tables(machine)

    def place(self, request: Request, room: Room, policy: Policy) -> Placement:
        """Choose CPUs and memory for a container that has none. Raises Refusal."""
        return self._decide(self._place, request, room, policy)

    def resize(self, request: Request, room: Room, policy: Policy, before: Owned) -> Placement:
        """Grow or shrink what a container had `before` to `request.cpus`. Raises Refusal."""
        step = partial(move, self._resize) if before.movable else self._resize
        return self._decide(partial(step, before), request, room, policy)

    def pod_nodes(self, request: Request, room: Room, policy: Policy) -> NodeSet:
        """Choose the nodes for a pod's total, or none if any will do. Raises Refusal."""
        if policy.topology is TopologyPolicy.NONE:
            return EMPTY
        if policy.whole_cores:
            # Each container is checked when it comes; here only the room matters.
            request = replace(
                request, cpus=request.cpus + -request.cpus % self._tables.cores.threads
            )
        try:
            return self._decide(self._nodes, request, room, policy)
        except Refusal as refusal:
            if policy.topology.strict:
                raise refusal.noting("under pod scope, the request is the pod's total") from None
            return EMPTY

    def reserve(self, count: int, policy: Policy) -> CpuSet:
        """Pick `count` reserved CPUs as kubelet does. Raises Refusal if there are too few."""
        online = self._tables.online
        if count > online.bit_count():
            raise refusals.not_enough_cpus(count, online.bit_count())
        return CpuSet(pack(self._tables, online, count, policy.options))

    def _decide(
        self, step: Callable[[Attempt], T], request: Request, room: Room, policy: Policy
    ) -> T:
        """Run `step`, and run it leniently if inferred hints would refuse the request for good."""
        try:
            return step(Attempt(self._tables, request, room, policy))
        except Refusal:
            bound = policy.topology.strict and any(each.inferred for each in request.localities)
            if not bound or self._fits_when_empty(request, room, policy):
                raise
        return step(Attempt(self._tables, request, room, policy, lenient=True))

    def _fits_when_empty(self, request: Request, room: Room, policy: Policy) -> bool:
        free = CpuSet(self._tables.online) - room.reserved
        shared = room.shared | free - room.isolated
        empty = Room(free, room.reserved, room.isolated, shared, room.capacity)
        try:
            self._place(Attempt(self._tables, request, empty, policy))
        except Refusal:
            return False
        return True

    def _place(self, attempt: Attempt) -> Placement:
        return self._placement(attempt, create(attempt), ())

    def _nodes(self, attempt: Attempt) -> NodeSet:
        mems, _ = attempt.book_memory(create(attempt))
        return NodeSet(attempt.nodes | mems)

    def _resize(self, before: Owned, attempt: Attempt) -> Placement:
        tables, request, count = self._tables, attempt.request, attempt.request.cpus
        owned = CpuSet.union(before.grants).mask & tables.online
        had = owned.bit_count()
        if count and not owned:
            return self._place(attempt)
        if count == had:
            cpus = owned
        elif count > had:
            cpus = grow(attempt, owned)
            attempt.why.append(f"It grew from {had} CPUs into the nearest that were free.")
        else:
            cpus = shrink(attempt, before, owned)
            attempt.why.append(
                f"It shrank from {had} CPUs, retaining first its must-keep set, then CPUs with"
                " pinned threads, then the oldest."
            )
        if attempt.memory and not request.mems:
            attempt.nodes = tables.nodes_of(cpus)
        return self._placement(attempt, cpus, before.grants)

    def _placement(self, attempt: Attempt, cpus: CpuMask, grants: Iterable[CpuSet]) -> Placement:
        mems, booking = attempt.book_memory(cpus)
        idle = EMPTY
        if CpuOption.IDLE_SIBLINGS in attempt.policy.options:
            cores, active = self._tables.cores, 0
            # Oldest first, so that a thread that runs keeps running.
            for grant in (*(grant.mask for grant in grants), cpus):
                active |= cores.firsts(grant & cpus & ~cores.around(active))
            idle = CpuSet(cpus ^ active)
        return Placement(CpuSet(cpus), idle, NodeSet(mems), booking, tuple(attempt.why))
