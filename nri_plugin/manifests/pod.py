"""What a manifest says of one pod, after the API server's defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nri_plugin.allocation.shape import Role, peak_need
from nri_plugin.allocation.workload import Qos
from nri_plugin.manifests.field import Field
from nri_plugin.placement.resources import CPU, MEMORY, NOTHING, Resources


@dataclass(frozen=True, slots=True)
class ContainerManifest:
    name: str
    requests: Resources = NOTHING
    limits: Resources = NOTHING
    role: Role = Role.APP
    restarts_to_resize: bool = False
    """Its `resizePolicy` for CPUs or for memory is `RestartContainer`."""


@dataclass(frozen=True, slots=True)
class PodManifest:
    """One pod's name, annotations and resources, and the class and totals that follow from them."""

    name: str
    containers: tuple[ContainerManifest, ...]
    """Init containers, sidecars and app containers, in the order in which they start."""
    namespace: str = "default"
    annotations: Mapping[str, str] = field(default_factory=dict)
    requests: Resources = NOTHING
    """The pod-level requests, from `spec.resources`."""
    limits: Resources = NOTHING
    """The pod-level limits."""
    overhead: Resources = NOTHING
    deleted: bool = False
    """Whether the pod has ended, is being deleted or was scaled away. Then only `key` counts."""
    written: Field | None = field(default=None, compare=False, repr=False)
    """Its whole spec, for what only a scheduler reads."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def qos(self) -> Qos:
        # Pod-level resources, where there are any, decide alone.
        parts = [self] if self.requests or self.limits else self.containers
        pairs = [
            (part.requests.amount(name), part.limits.amount(name))
            for part in parts
            for name in (CPU, MEMORY)
        ]
        if not any(request or limit for request, limit in pairs):
            return Qos.BEST_EFFORT
        if all(limit and request == limit for request, limit in pairs):
            return Qos.GUARANTEED
        return Qos.BURSTABLE

    @property
    def total_requests(self) -> Resources:
        """The most that the pod requests at any one time, without its overhead."""
        return overlaid(self._peak(lambda container: container.requests), self.requests)

    @property
    def total_limits(self) -> Resources:
        """The pod's limits, without its overhead. It has none where one container has none."""
        peak = self._peak(lambda container: container.limits)
        millicpus = peak.millicpus if all(c.limits.millicpus for c in self.containers) else 0
        memory = peak.memory if all(c.limits.memory for c in self.containers) else 0
        return overlaid(Resources(millicpus, memory, peak.scalars), self.limits)

    @property
    def need(self) -> Resources:
        """The requests plus the overhead, which kubelet must find room for to admit the pod."""
        return self.total_requests + self.overhead

    def container(self, name: str) -> ContainerManifest:
        for container in self.containers:
            if container.name == name:
                return container
        raise KeyError(name)

    def enforced(self, container: ContainerManifest) -> tuple[Resources, Resources]:
        """Return the requests and limits with which kubelet creates `container`.

        A missing limit is the pod's, and so is a CPU request that is missing too.
        """
        limits = overlaid(Resources(self.limits.millicpus, self.limits.memory), container.limits)
        inherited = 0 if container.limits.millicpus else self.limits.millicpus
        return overlaid(Resources(inherited), container.requests), limits

    def _peak(self, of: Callable[[ContainerManifest], Resources]) -> Resources:
        return peak_need((of(each), each.role) for each in self.containers)


def overlaid(base: Resources, top: Resources) -> Resources:
    """Return the amounts of `top`, and those of `base` where `top` has none."""
    return Resources(
        top.millicpus or base.millicpus, top.memory or base.memory, {**base.scalars, **top.scalars}
    )
