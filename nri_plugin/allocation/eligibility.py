"""Which containers get exclusive CPUs, and why the others do not."""

from __future__ import annotations

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.state import Container, Grant
from nri_plugin.allocation.workload import PodSpec, Qos, Size
from nri_plugin.placement.policy import Policy
from nri_plugin.placement.request import Reason, Refusal


def why_shared(container: Container, size: Size) -> str:
    """Return why the container runs in the shared pool at this size, or nothing if it does not."""
    pod = container.pod.spec
    if container.pod_options.exclusive is Exclusive.NEVER:
        return "its nri-cpuset/exclusive annotation is false"
    if pod.qos is Qos.NONE:
        return "its pod is outside kubelet's cgroups, so it is left alone"
    if pod.qos is not Qos.GUARANTEED:
        return f"its pod is {pod.qos}, not Guaranteed"
    if not size.whole_cpus:
        return f"it requests {size.millicpus}m, which is not a whole number of CPUs"
    if (container.claim and container.claim.pod_level) or _bursts_to_pod_limit(size, pod.total):
        return "its CPU limit comes from pod-level resources"
    return ""


def wanted_cpus(container: Container, size: Size) -> int:
    """Return how many exclusive CPUs this size earns. Raises a Refusal if it must earn some."""
    if not (obstacle := why_shared(container, size)):
        return size.whole_cpus
    # An ephemeral container cannot ask for anything, so it is let in.
    ephemeral = not size.millicpus and container.pod.spec.qos is Qos.GUARANTEED
    if container.pod_options.exclusive is Exclusive.REQUIRED and not ephemeral:
        raise Refusal(
            Reason.NOT_EXCLUSIVE,
            f"nri-cpuset/exclusive is required, but {obstacle}",
            "give it a whole number of CPUs, and every container limits equal to its requests",
        )
    return 0


def needs_hints(policy: Policy, pod: PodSpec, size: Size, has: Grant) -> bool:
    """Whether CPUs or memory are to be placed afresh, so that the container's devices matter."""
    return pod.qos is Qos.GUARANTEED and bool(
        (size.whole_cpus and not has.cpus) or (policy.static_memory and not has.mems)
    )


def inherits_pod_total(container: Container) -> bool:
    """Whether the container and an exclusive neighbour both ask for all that their pod has."""
    pod, millicpus = container.pod, container.spec.size.millicpus
    return millicpus == pod.spec.total.millicpus and any(
        other is not container and other.spec.size.millicpus == millicpus and other.grant.cpus
        for other in pod.containers.values()
    )


def _bursts_to_pod_limit(size: Size, total: Size) -> bool:
    return size.quota == total.quota and size.quota > size.whole_cpus * size.period
