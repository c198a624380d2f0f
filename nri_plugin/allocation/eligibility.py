"""Which containers get exclusive CPUs, and why the others do not."""

from __future__ import annotations

from nri_plugin.allocation.annotation_index import near_names
from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.state import Container, Grant, Sizing
from nri_plugin.allocation.workload import PodSpec, Qos, Size
from nri_plugin.placement.policy import Policy, Scope
from nri_plugin.placement.request import Reason, Refusal


def why_shared(container: Container, size: Size) -> str:
    """Return why the container runs in the shared pool at this size, or nothing if it does not."""
    if obstacle := _why_never(container, size):
        return obstacle
    if not size.whole_cpus:
        return f"it requests {size.millicpus}m, which is not a whole number of CPUs"
    return ""


def wanted_cpus(container: Container, size: Size) -> int:
    """Return how many exclusive CPUs this size earns. Raises a Refusal if it must earn some."""
    if not (obstacle := why_shared(container, size)):
        return size.whole_cpus
    if container.pod_options.exclusive is Exclusive.REQUIRED and _can_ask(container, size):
        raise Refusal(
            Reason.NOT_EXCLUSIVE,
            f"nri-cpuset/exclusive is required, but {obstacle}",
            "give it a whole number of CPUs, and every container limits equal to its requests",
        )
    return 0


def most_cpus(container: Container, threads_per_core: int) -> int:
    """Return the most exclusive CPUs that a container may keep when its own size is refused."""
    size = container.spec.size
    count = 0 if _why_never(container, size) else size.millicpus // 1000
    return count - count % threads_per_core if container.policy.whole_cores else count


def needs_hints(policy: Policy, pod: PodSpec, size: Size, has: Grant) -> bool:
    """Whether CPUs or memory are to be placed afresh, so that the container's devices matter."""
    return pod.qos is Qos.GUARANTEED and bool(
        (size.whole_cpus and not has.cpus) or (policy.static_memory and not has.mems)
    )


def near_for(policy: Policy, pod: PodSpec, container: str) -> list[str]:
    """List what a container is to be near. Under pod scope the first one chooses for all."""
    if not pod.annotations:
        return []
    return near_names(pod.annotations, None if policy.scope is Scope.POD else container)


def _why_never(container: Container, size: Size) -> str:
    qos = container.pod.spec.qos
    if container.pod_options.exclusive is Exclusive.NEVER:
        return "its nri-cpuset/exclusive annotation is false"
    if qos is Qos.NONE:
        return "its pod is outside kubelet's cgroups, so it is left alone"
    if qos is not Qos.GUARANTEED:
        return f"its pod is {qos}, not Guaranteed"
    if container.claim and container.claim.sizing is not Sizing.OWN:
        return "its CPU limit comes from pod-level resources"
    return "its CPU limit is above its request" if size.bursts else ""


def _can_ask(container: Container, size: Size) -> bool:
    """Whether the container has resources of its own, as a debug container cannot."""
    claim = container.claim
    if claim is None:
        return True
    return bool(size.millicpus or size.memory) and claim.sizing is not Sizing.INHERITED
