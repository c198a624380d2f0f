"""The entry to placement.

`create` and `resize` decide, on an `attempt` that holds what they share. Sets of nodes come from
`hints`, `memory` and `merge`. Within them, CPUs come from `narrow` and `fit` or, under `placement:
kubelet`, from `packer` and `distribute`. `refusals` words each refusal.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from nri_plugin.placement import refusals
from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.create import create
from nri_plugin.placement.packer import pack
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.request import Owned, Placement, Refusal, Request, Room
from nri_plugin.placement.resize import grow, shrink
from nri_plugin.placement.tables import CpuMask, Tables
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet
from nri_plugin.topology.machine import Machine


class Placer:
    """Places requests on one machine. It keeps only the machine's tables, and no allocations."""

    def __init__(self, machine: Machine) -> None:
        self._tables = Tables(machine)

    def place(self, request: Request, room: Room, policy: Policy) -> Placement:
        """Choose CPUs and memory for a container that has none. Raises Refusal."""
        attempt = Attempt(self._tables, request, room, policy)
        return self._placement(attempt, create(attempt), ())

    def resize(self, request: Request, room: Room, policy: Policy, before: Owned) -> Placement:
        """Grow or shrink what a container had `before` to `request.cpus`. Raises Refusal."""
        tables, count = self._tables, request.cpus
        owned = CpuSet.union(before.grants).mask & tables.online
        had = owned.bit_count()
        if count and not owned:
            return self.place(request, room, policy)
        attempt = Attempt(tables, request, room, policy)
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

    def pod_nodes(self, request: Request, room: Room, policy: Policy) -> NodeSet:
        """Choose the nodes for a pod's total, or none if any will do. Raises Refusal."""
        if policy.topology is TopologyPolicy.NONE:
            return EMPTY
        if policy.whole_cores:
            # Each container is checked when it comes; here only the room matters.
            request = replace(
                request, cpus=request.cpus + -request.cpus % self._tables.cores.threads
            )
        attempt = Attempt(self._tables, request, room, policy)
        try:
            mems, _ = attempt.book_memory(create(attempt))
        except Refusal as refusal:
            if policy.topology.strict:
                raise refusal.noting("under pod scope, the request is the pod's total") from None
            return EMPTY
        return NodeSet(attempt.nodes | mems)

    def reserve(self, count: int, policy: Policy) -> CpuSet:
        """Pick `count` reserved CPUs as kubelet does. Raises Refusal if there are too few."""
        online = self._tables.online
        if count > online.bit_count():
            raise refusals.not_enough_cpus(count, online.bit_count())
        return CpuSet(pack(self._tables, online, count, policy.options))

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
