"""Pod manifests from a few arguments, for tests and benchmarks."""

from __future__ import annotations

from collections.abc import Mapping

from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.workload import Qos
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.resources import NOTHING, Resources

_MEMORY = 64 << 20

Cpus = float | tuple[float, float | None] | None
"""A container's CPUs: a number, a request and a limit, or None for no resources of its own."""


def make_pod(
    name: str,
    cpus: Cpus | Mapping[str, Cpus] = 1,
    qos: Qos = Qos.GUARANTEED,
    *,
    init: Mapping[str, Cpus] | None = None,
    sidecars: Mapping[str, Cpus] | None = None,
    memory: int = _MEMORY,
    scalars: Mapping[str, int] | None = None,
    annotations: Mapping[str, str] | None = None,
    pod_cpus: float = 0,
) -> PodManifest:
    """Make a manifest in brief. Without a mapping of names, there is one container, `app`.

    Each container that has CPUs gets `memory`, and each app container `scalars`. `pod_cpus` adds
    pod-level resources, with `memory` for each container.
    """
    apps = cpus if isinstance(cpus, Mapping) else {"app": cpus}
    containers = []
    for role, sizes in ((Role.INIT, init), (Role.SIDECAR, sidecars), (Role.APP, apps)):
        other = Resources(scalars=scalars if scalars and role is Role.APP else {})
        for container, size in (sizes or {}).items():
            requests, limits = _requests_and_limits(size, memory, qos)
            containers.append(ContainerManifest(container, other + requests, other + limits, role))
    requests, limits = _requests_and_limits(pod_cpus or None, memory * len(containers), qos)
    return PodManifest(
        name, tuple(containers), annotations=annotations or {}, requests=requests, limits=limits
    )


def _requests_and_limits(cpus: Cpus, memory: int, qos: Qos) -> tuple[Resources, Resources]:
    def size(count: float | None) -> Resources:
        return NOTHING if count is None else Resources(round(count * 1000), memory)

    if isinstance(cpus, tuple):
        return size(cpus[0]), size(cpus[1])
    return (
        size(None if qos is Qos.BEST_EFFORT else cpus),
        size(cpus if qos is Qos.GUARANTEED else None),
    )
