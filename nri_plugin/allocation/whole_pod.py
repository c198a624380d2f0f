"""Plans a pod from its shape, so that it starts whole or waits whole."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.inits import stopped_claims
from nri_plugin.allocation.last_boot import welcome_back
from nri_plugin.allocation.offers import note_refusal
from nri_plugin.allocation.promises import Way, open_promises, preferred_ways
from nri_plugin.allocation.room import held_for_others
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.shape import ContainerShape, PodShape, Role
from nri_plugin.allocation.shaping import is_ahead_of_kubelet, take_shape
from nri_plugin.allocation.state import (
    NO_GRANT,
    REST_OF_POD,
    Claim,
    Container,
    Grant,
    Obstacle,
    Pod,
    RefusedPlan,
)
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec, DeviceHints, PodSpec, Qos
from nri_plugin.placement.alignment import alignment
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import NOTHING, Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

_REFUSAL_STANDS_S = 1.0
"""kubelet tries each app container of a refused pod in turn, and one plan answers them all."""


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
    if not plan.refused and (peak := _cpus_at_peak(plan)) != _cpus(plan.containers):
        # What is held beyond the peak is lost to other pods for as long as an init container runs.
        compact = try_among(peak)
        if not compact.refused and _as_tight(books.rules.machine, compact, plan):
            plan = compact
    after = plan.after
    pool = after.shareable - after.taken - held_for_others(after, (), firm=True)
    if pool and pool <= _cpus(plan.containers) and not plan.refused:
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
    kept = _cpus([each for each in plan.containers if each.container and each.container.successor])
    return kept | CpuSet.of(list(peak - kept)[: len(peak) - len(kept)]) if kept else peak


def _as_tight(machine: Machine, plan: PodPlan, other: PodPlan) -> bool:
    """Whether no container that lasts spans more of anything than in the `other` plan."""
    moved = (
        (alignment(machine, ours.grant.cpus), alignment(machine, theirs.grant.cpus))
        for ours, theirs in zip(plan.containers, other.containers, strict=True)
        if ours.shape.role is not Role.INIT and ours.grant.cpus != theirs.grant.cpus
    )
    return all(new[level].spans <= old[level].spans for new, old in moved for level in new)


def needs_plan(books: Books, spec: PodSpec, shape: PodShape | None, name: str) -> bool:
    """Whether this container starts a pod that has several, or has promises to mind.

    The first init container also does when `RestartAllContainers` runs it again.
    """
    if shape is None or spec.qos is not Qos.GUARANTEED:
        return False
    if len(shape.containers) < 2 and not (books.choices and open_promises(books)):
        return False
    pod = books.pods.get(spec.uid)
    if pod is None or all(claim.from_last_boot for claim in pod.claims.values()):
        return shape.container(name) is not None
    first_init = next((each.name for each in shape.containers if each.role is Role.INIT), None)
    return name == first_init and not any(claim.planned for claim in pod.claims.values())


def create(
    books: Books,
    pod_spec: PodSpec,
    spec: ContainerSpec,
    hints: Mapping[str, DeviceHints],
    shape: PodShape | None,
) -> Setting:
    """Admit a container, and with the first of a pod set room aside for all. Raises a Refusal."""
    if shape and is_ahead_of_kubelet(books, pod_spec, spec.name, shape):
        shape = books.pod_for(pod_spec).shape
    elif shape and needs_plan(books, pod_spec, shape, spec.name):
        _admit_whole(books, books.pod_for(pod_spec), spec, hints, shape)
    return lifecycle.create(books, pod_spec, spec, hints.get(spec.name, NO_HINTS), shape)


def _admit_whole(
    books: Books, pod: Pod, spec: ContainerSpec, hints: Mapping[str, DeviceHints], shape: PodShape
) -> None:
    """Set room aside for the pod that this container starts, or raise a Refusal."""
    take_shape(books, pod, shape)
    welcome_back(books, pod)
    lifecycle.make_way(books, pod, spec)
    last, now = pod.refused_plan, books.probe.now()
    if not last or last.first == spec.name or now >= last.time + _REFUSAL_STANDS_S:
        # The runtime has the last word on this container's size.
        sized = (e._replace(size=spec.size) if e.name == spec.name else e for e in shape.containers)
        plan = _plan_from(books, pod, shape._replace(containers=tuple(sized)), hints, spec.name)
        if not (misfit := plan.refused):
            pod.refused_plan = None
            _set_aside(books, pod, plan)
            return
        assert misfit.refusal
        last = RefusedPlan(now, spec.name, misfit.shape.name, Obstacle.of(misfit.refusal))
    pod.refused_plan, refusal = last, Refusal(*last.obstacle)
    if last.misfit != spec.name:
        refusal = refusal.noting(f"for container {last.misfit}: the pod waits as a whole")
    note_refusal(books, pod, spec.name, spec.size, refusal, resize=False)
    raise refusal


def _plan_from(
    books: Books, pod: Pod, shape: PodShape, hints: Mapping[str, DeviceHints], first: str
) -> PodPlan:
    """Plan what the pod has still to start, now that kubelet creates the container `first`."""
    earlier = takewhile(lambda each: each.name != first, shape.containers)
    begun = {*pod.containers, *(each.name for each in earlier if each.role is Role.INIT)}
    plan = plan_pod(books, pod.spec, shape, hints, begun=begun)
    if not (plan.refused and pod.claims) or pod.containers:
        return plan
    # Only its holds tie it to their NUMA nodes, and others may have the room.
    room = books.trial(pod)
    room.begin_step()
    twin = room.pods[pod.spec.uid]
    for hold in stopped_claims(twin):
        room.drop(twin, hold)
    room.end_step()
    return plan_pod(room, pod.spec, shape, hints, begun=begun)


def _set_aside(books: Books, pod: Pod, plan: PodPlan) -> None:
    """Enter a plan as holds that no other pod may take."""
    holds = {hold.name: hold for hold in stopped_claims(pod)}
    for hold in holds.values():
        books.drop(pod, hold)
    pod.within = plan.after.pods[pod.spec.uid].within
    # Where nothing else fitted, the plan has CPUs that were held for a stopped container.
    books.take_from_holds(_cpus(plan.containers))
    lasting = [each for each in plan.containers if each.shape.role is not Role.INIT]
    for each in lasting:
        assert each.container
        assert each.container.claim
        tried = each.container.claim
        hold = Claim(tried.name, keep=tried.keep, why=tried.why, sizing=tried.sizing, planned=True)
        hold.hugepages, hold.surely_own = tried.hugepages, tried.surely_own
        if each.container.successor:
            hold.millicpus = holds[hold.name].millicpus
        books.assign(pod, hold, None, each.grant)
    extra = NO_GRANT.with_cpus(_cpus(plan.containers) - _cpus(lasting))
    extra = extra._replace(booking=_memory_beyond(plan.containers, lasting))
    if extra.cpus or extra.booking:
        books.assign(pod, Claim(REST_OF_POD, planned=True), None, extra)


def _cpus(containers: Sequence[Planned]) -> CpuSet:
    return CpuSet.union(each.grant.cpus for each in containers)


def _memory_beyond(containers: Sequence[Planned], lasting: Sequence[Planned]) -> Booking:
    """Return what the init containers need on each node, beyond what the others have there."""
    final, running, peak = _total(lasting), _total(()), _total(())
    for each in containers:
        now = _total([each], running)
        if each.shape.role is Role.INIT:
            peak |= {node: has.most(peak.get(node, NOTHING)) for node, has in now.items()}
        else:
            running = now
    beyond = {node: (has - final.get(node, NOTHING)).most(NOTHING) for node, has in peak.items()}
    return {node: has for node, has in beyond.items() if has}


def _total(containers: Sequence[Planned], start: Booking | None = None) -> dict[int, Resources]:
    total = dict(start or {})
    for each in containers:
        total = adjusted(total, each.grant.booking, +1)
    return total
