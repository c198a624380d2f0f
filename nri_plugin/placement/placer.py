"""The way into placement. A Placer keeps only tables of the machine; every answer stands alone.

`create` and `resize` decide, on an `admission` that holds what they share. Sets of nodes come from
`hints`, `memory` and `merge`. Within them, CPUs come from `narrow` and `fit` or, under
`placement: kubelet`, from `packer` and `distribute`. `refusals` has the words for every no.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from nri_plugin.placement import refusals
from nri_plugin.placement.attempt import Admission
from nri_plugin.placement.create import create
from nri_plugin.placement.packer import pack
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.request import Holding, Placement, Refusal, Request, Room
from nri_plugin.placement.resize import grow, shrink
from nri_plugin.placement.tables import Layout
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet
from nri_plugin.topology.machine import Machine


class Placer:
    def __init__(self, machine: Machine) -> None:
        self._layout = Layout(machine)

    def place(self, request: Request, room: Room, policy: Policy) -> Placement:
        """CPUs and memory for a container that has none. Raises Refusal."""
        admission = Admission(self._layout, request, room, policy)
        return self._placement(admission, create(admission), ())

    def resize(self, request: Request, room: Room, policy: Policy, holding: Holding) -> Placement:
        """The same container at the size `request.cpus`. Raises Refusal."""
        layout, count = self._layout, request.cpus
        held = CpuSet.union(holding.grants).mask & layout.online
        had = held.bit_count()
        if count and not held:
            return self.place(request, room, policy)
        admission = Admission(layout, request, room, policy)
        if count == had:
            cpus = held
        elif count > had:
            cpus = grow(admission, held)
            admission.why.append(f"It grew from {had} CPUs into the nearest that were free.")
        else:
            cpus = shrink(admission, holding, held)
            admission.why.append(
                f"It shrank from {had} CPUs, retaining first its must-keep set, then CPUs with"
                " pinned threads, then the oldest."
            )
        if admission.memory and not request.mems:
            admission.nodes = layout.nodes_of(cpus)
        return self._placement(admission, cpus, holding.grants)

    def pod_nodes(self, request: Request, room: Room, policy: Policy) -> NodeSet:
        """The nodes for a pod's total, or none if any will do. Raises Refusal if not admitted."""
        if policy.topology is TopologyPolicy.NONE:
            return EMPTY
        if policy.whole_cores:
            # Each container is checked when it comes; here only the room matters.
            request = replace(
                request, cpus=request.cpus + -request.cpus % self._layout.cores.threads
            )
        admission = Admission(self._layout, request, room, policy)
        try:
            mems, _ = admission.book_memory(create(admission))
        except Refusal as refusal:
            if policy.topology.strict:
                raise refusal.noting("under pod scope, the request is the pod's total") from None
            return EMPTY
        return NodeSet(admission.nodes | mems)

    def reserve(self, count: int, policy: Policy) -> CpuSet:
        """kubelet's choice of `count` reserved CPUs. Raises Refusal if there are not so many."""
        online = self._layout.online
        if count > online.bit_count():
            raise refusals.not_enough_cpus(count, online.bit_count())
        return CpuSet(pack(self._layout, online, count, policy.options))

    def _placement(self, admission: Admission, cpus: int, grants: Iterable[CpuSet]) -> Placement:
        mems, booking = admission.book_memory(cpus)
        idle = EMPTY
        if CpuOption.IDLE_SIBLINGS in admission.policy.options:
            cores, active = self._layout.cores, 0
            # Oldest first, so that a thread that runs keeps running.
            for grant in (*(grant.mask for grant in grants), cpus):
                active |= cores.firsts(grant & cpus & ~cores.around(active))
            idle = CpuSet(cpus ^ active)
        return Placement(CpuSet(cpus), idle, NodeSet(mems), booking, tuple(admission.why))
