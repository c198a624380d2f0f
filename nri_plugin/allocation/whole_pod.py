"""Plans a whole pod from its shape, on a copy of the room."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.promises import Way, preferred_ways
from nri_plugin.allocation.room import held_for_others
from nri_plugin.allocation.shape import ContainerShape, PodShape, Role
from nri_plugin.allocation.state import (
    NO_GRANT,
    Container,
    Grant,
)
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec, DeviceHints, PodSpec
from nri_plugin.placement.alignment import alignment
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine


class Planned(NamedTuple):
    """What one container would get. With neither, it waits for an earlier one that is refused."""

    shape: ContainerShape
    container: Container | None = None
    grant: Grant = NO_GRANT
    refusal: Refusal | None = None


class PodPlan(NamedTuple):
    containers: list[Planned]
    after: Books
    """A copy of the node's room, with the pod running in it."""

    @property
    def refused(self) -> Planned | None:
        return next((each for each in self.containers if each.refusal), None)

    @property
    def lasting(self) -> list[Grant]:
        """The grants of all but its init containers."""
        return [each.grant for each in self.containers if each.shape.role is not Role.INIT]


def plan_pod(
    books: Books,
    spec: PodSpec,
    shape: PodShape,
    hints: Mapping[str, DeviceHints],
    *,
    begun: Collection[str] = (),
) -> PodPlan:
    """Start the pod as kubelet would, on a copy of the room. The books do not change.

    An init container ends before the next starts, and only a refused app container blocks nothing.
    Those that have `begun` are left out: they run already, or have finished.
    """
    for ways in preferred_ways(books, spec.uid, hints):
        plans = ((way, _plan(way, spec, shape, hints, begun)) for way in ways)
        if ranked := [(way.looseness(it.lasting), it) for way, it in plans if not it.refused]:
            return min(ranked, key=lambda pair: pair[0])[1]
    return _plan(Way(books), spec, shape, hints, begun)


def _plan(
    way: Way,
    spec: PodSpec,
    shape: PodShape,
    hints: Mapping[str, DeviceHints],
    begun: Collection[str],
) -> PodPlan:
    books, try_among = way.books, partial(_try_out, way, spec, shape, hints, begun)
    plan = try_among(books.grantable)
    if not plan.refused and (peak := _cpus_at_peak(plan)) != cpus_of(plan.containers):
        # What is held beyond the peak is lost to other pods for as long as an init container runs.
        compact = try_among(peak)
        if not compact.refused and _as_tight(books.rules.machine, compact, plan):
            plan = compact
    after = plan.after
    pool = after.shareable - after.taken - held_for_others(after, (), firm=True)
    if pool and pool <= cpus_of(plan.containers) and not plan.refused:
        # Each step leaves a shared CPU, but the holds for all steps together would leave none.
        return try_among(books.grantable - CpuSet.of([max(pool)]))
    return plan


def _try_out(
    way: Way,
    spec: PodSpec,
    shape: PodShape,
    hints: Mapping[str, DeviceHints],
    begun: Collection[str],
    among: CpuSet,
) -> PodPlan:
    books = way.books
    # Without a cgroup, nothing is asked of the host about the pod.
    spec, trial = replace(spec, cgroup=""), books.trial(books.pods.get(spec.uid))
    trial.grantable = among
    planned, blocked = [], False
    trial.begin_step()
    for each in shape.containers:
        if each.name in begun:
            continue
        if blocked:
            planned.append(Planned(each))
            continue
        wanted = ContainerSpec(f"{spec.uid}/{each.name}", each.name, each.size)
        try:
            with way.limiting(trial, each.name):
                lifecycle.create(trial, spec, wanted, hints.get(each.name, NO_HINTS), shape)
        except Refusal as refusal:
            planned.append(Planned(each, refusal=refusal.with_traceback(None)))
            blocked = each.role is not Role.APP
            continue
        container = trial.containers[wanted.id]
        planned.append(Planned(each, container, container.grant))
        if each.role is Role.INIT:
            lifecycle.stop(trial, wanted.id)
    trial.end_step()
    trial.grantable = books.grantable
    return PodPlan(list(map(_as_it_ends, planned)), trial)


def _as_it_ends(planned: Planned) -> Planned:
    """Take a container's final grant: a later one may have taken over some of its booking."""
    if planned.container and planned.shape.role is not Role.INIT:
        return planned._replace(grant=planned.container.grant)
    return planned


def _cpus_at_peak(plan: PodPlan) -> CpuSet:
    """Return as many CPUs as the pod ever runs on, with those that its containers had before."""
    running, moments = EMPTY, []
    for each in plan.containers:
        moments.append(running | each.grant.cpus)
        running = running if each.shape.role is Role.INIT else moments[-1]
    peak = max(reversed(moments), key=len, default=EMPTY)
    kept = cpus_of([it for it in plan.containers if it.container and it.container.successor])
    return kept | CpuSet.of(list(peak - kept)[: len(peak) - len(kept)]) if kept else peak


def _as_tight(machine: Machine, plan: PodPlan, other: PodPlan) -> bool:
    """Whether no container that lasts spans more of anything than in the `other` plan."""
    moved = (
        (alignment(machine, ours.grant.cpus), alignment(machine, theirs.grant.cpus))
        for ours, theirs in zip(plan.containers, other.containers, strict=True)
        if ours.shape.role is not Role.INIT and ours.grant.cpus != theirs.grant.cpus
    )
    return all(new[level].spans <= old[level].spans for new, old in moved for level in new)


def cpus_of(containers: Sequence[Planned]) -> CpuSet:
    return CpuSet.union(each.grant.cpus for each in containers)
