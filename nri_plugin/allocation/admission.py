"""Admits containers so that a pod starts whole or waits whole, by setting its plan aside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.inits import stopped_claims
from nri_plugin.allocation.last_boot import welcome_back
from nri_plugin.allocation.offers import note_refusal
from nri_plugin.allocation.promises import open_promises
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.shape import PodShape, Role, peak_booking
from nri_plugin.allocation.shaping import is_ahead_of_kubelet, take_shape
from nri_plugin.allocation.state import (
    NO_GRANT,
    REST_OF_POD,
    Claim,
    Obstacle,
    Pod,
    RefusedPlan,
)
from nri_plugin.allocation.whole_pod import Planned, PodPlan, cpus_of, plan_pod
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec, DeviceHints, PodSpec, Qos
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import Booking

_REFUSAL_STANDS_S = 1.0
"""kubelet tries each app container of a refused pod in turn, and one plan answers them all."""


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
    books.take_from_holds(cpus_of(plan.containers))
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
    extra = NO_GRANT.with_cpus(cpus_of(plan.containers) - cpus_of(lasting))
    extra = extra._replace(booking=_memory_beyond(plan.containers, lasting))
    if extra.cpus or extra.booking:
        books.assign(pod, Claim(REST_OF_POD, planned=True), None, extra)


def _memory_beyond(containers: Sequence[Planned], lasting: Sequence[Planned]) -> Booking:
    """Return what the init containers need on each node, beyond what the others have there."""
    peak, final = (
        peak_booking([(each.grant.booking, each.shape.role) for each in group])
        for group in (containers, lasting)
    )
    return {node: has for node, has in adjusted(peak, final, -1).items() if has}
