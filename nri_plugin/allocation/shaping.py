"""What a pod's shape tells exactly, where `pod_level` and `inits` would have to infer."""

from __future__ import annotations

from dataclasses import replace

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.container_options import read_running_options
from nri_plugin.allocation.pod_level import measure_total
from nri_plugin.allocation.shape import ContainerShape, PodShape, Role, peak_need
from nri_plugin.allocation.state import Claim, Pod, Sizing
from nri_plugin.allocation.workload import MOST_BY_SHARES, ContainerSpec, PodSpec
from nri_plugin.placement.request import Request
from nri_plugin.placement.resources import Resources


def is_ahead_of_kubelet(books: Books, spec: PodSpec, name: str, shape: PodShape) -> bool:
    """Whether a container that is new to its pod comes with a resize that kubelet has not granted.

    A spec has the size that is wished for. kubelet starts the pod at the one that it has room for.
    Its status does not show that size for a container that has not run, but the sandbox has the
    pod's first totals.
    """
    more_cpus = 0 < spec.total.millicpus < min(shape.millicpus, MOST_BY_SHARES)
    more_memory = books.rules.policy.static_memory and 0 < spec.total.memory < shape.memory
    if shape.granted or not (more_cpus or more_memory):
        return False
    pod = books.pods.get(spec.uid)
    if pod and (claim := pod.claims.get(name)) and not claim.from_last_boot:
        return False
    return more_memory or max(books.probe.pod_total(spec), default=0) < shape.millicpus


def take_shape(books: Books, pod: Pod, shape: PodShape) -> None:
    if shape != pod.shape:
        pod.shape, pod.peak = shape, None
        pod.inits = {each.name: "" for each in shape.containers if each.role is Role.INIT}
        books.touch(pod)


def take_total(books: Books, pod: Pod) -> None:
    """Take the pod's total from its shape, unless kubelet has not granted that size."""
    assert pod.shape
    before, pod.millicpus = pod.millicpus, pod.shape.millicpus
    if pod.millicpus != before:
        measure_total(books, pod, [before])


def describe_claim(books: Books, pod: Pod, claim: Claim, spec: ContainerSpec) -> None:
    """Enter in a new container's claim what the shape says of it."""
    assert pod.shape
    own = pod.shape.container(spec.name)
    if not pod.hugepages:  # Otherwise they were booked for all, before the shape came.
        claim.hugepages = own.hugepages if own else {}
    claim.surely_own = own is not None and not own.inherits
    if own is None:
        # A debug container, which shows its pod's total if that has one.
        claim.sizing = Sizing.INHERITED if spec.size.millicpus else Sizing.OWN
    elif own.size.bursts and not spec.size.bursts:
        claim.sizing = Sizing.INHERITED  # The node has no quotas to show it by.
    else:
        claim.sizing = _sizing(books, pod, own)


def peak_request(books: Books, pod: Pod, request: Request) -> Request:
    """Return the most that the pod needs at once, beside the devices of `request`."""
    if (peak := pod.peak) is None:
        peak = pod.peak = _peak(books, pod)
    cpus, memory = max(peak.millicpus // 1000, request.cpus), max(peak.memory, request.memory)
    return Request(cpus, memory, peak.scalars, request.localities)


def _peak(books: Books, pod: Pod) -> Resources:
    assert pod.shape
    total = pod.shape.memory

    def need(each: ContainerShape) -> Resources:
        exclusive = _wants_cpus(books, pod, each) and _sizing(books, pod, each) is Sizing.OWN
        unbooked = each.inherits and not exclusive and each.size.memory >= total
        memory = 0 if unbooked else each.size.memory
        return Resources(each.size.millicpus if exclusive else 0, memory, each.hugepages)

    peak = peak_need((need(each), each.role) for each in pod.shape.containers)
    return replace(peak, memory=min(peak.memory, total))


def _sizing(books: Books, pod: Pod, container: ContainerShape) -> Sizing:
    """Let a container have the pod's total only where none has CPUs of its own."""
    assert pod.shape
    everyone = pod.shape.containers
    if not container.inherits:
        return Sizing.OWN
    if not all(each.inherits for each in everyone) or not _wants_cpus(books, pod, container):
        return Sizing.INHERITED
    apps_first = sorted(everyone, key=lambda each: each.role is not Role.APP)
    lasting = (each for each in apps_first if each.role is not Role.INIT)
    chosen = next((each for each in lasting if _wants_cpus(books, pod, each)), None)
    if container.role is Role.INIT:
        beside_sidecar = any(each.role is Role.SIDECAR for each in everyone)
        return Sizing.INHERITED if beside_sidecar else Sizing.OWN
    if container is chosen:
        return Sizing.OWN
    return Sizing.YIELDED if container.role is Role.APP else Sizing.INHERITED


def _wants_cpus(books: Books, pod: Pod, container: ContainerShape) -> bool:
    spec, size = pod.spec, container.size
    options, _ = read_running_options(spec.annotations, container.name, books.rules, spec.namespace)
    return bool(size.whole_cpus) and not size.bursts and options.exclusive is not Exclusive.NEVER
