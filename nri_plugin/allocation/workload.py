"""Pods and containers as the runtime describes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import NamedTuple

from nri_plugin.placement.request import Locality, Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

DEFAULT_PERIOD_US = 100_000
LEAST_QUOTA_US = 1000
"""kubelet rounds any smaller limit up to this."""
MOST_BY_SHARES = 256_000
"""The largest request, in millicpus, that CPU shares can express."""


class Qos(StrEnum):
    GUARANTEED = "Guaranteed"
    BURSTABLE = "Burstable"
    BEST_EFFORT = "BestEffort"
    NONE = "None"
    """Its cgroup is not one of kubelet's, so it is not ours to manage."""


class Phase(Enum):
    CREATED = "created"
    """It has no cgroup yet."""
    STARTING = "starting"
    """It has a cgroup, but the runtime may still lose an update to it."""
    RUNNING = "running"


class Size(NamedTuple):
    millicpus: int = 0
    memory: int = 0
    quota: int = 0
    """Microseconds a period, or 0 for no limit."""
    period: int = DEFAULT_PERIOD_US

    @property
    def whole_cpus(self) -> int:
        """The request in CPUs, or 0 unless it is a whole number."""
        return 0 if self.millicpus % 1000 else self.millicpus // 1000

    @property
    def quota_of_request(self) -> int:
        """The quota that kubelet gives a limit equal to this request."""
        return max(LEAST_QUOTA_US, self.millicpus * self.period // 1000)

    @property
    def bursts(self) -> bool:
        """Whether the limit is above the request. In a Guaranteed pod that takes pod-level ones."""
        return self.quota > self.quota_of_request + self.period // 1000

    def holding(self, cpus: CpuSet) -> Size:
        """Return the size of a container that has `cpus`.

        Shares stop at 256 CPUs, and once the quota is lifted only the cpuset tells the rest.
        """
        if self.millicpus == MOST_BY_SHARES < 1000 * len(cpus) and not self.quota:
            return self._replace(millicpus=1000 * len(cpus))
        return self


class ResizeRequest(NamedTuple):
    """What the runtime is about to change in a container's spec. None leaves a value as it is."""

    millicpus: int | None = None
    memory: int | None = None
    quota: int | None = None
    period: int | None = None
    cpus: CpuSet = EMPTY
    """A cpuset that someone other than us has named."""
    reported: Size | None = None
    """The container's size before the change, as the runtime has it."""
    bare: bool = False
    """As in `ContainerSpec`."""

    def applied_to(self, size: Size) -> Size:
        asked = self.millicpus, self.memory, self.quota, self.period
        return Size(*(old if new is None else new for old, new in zip(size, asked, strict=True)))


class Device(NamedTuple):
    kind: str
    """`c` or `b`."""
    major: int
    minor: int
    path: str
    """Inside the container."""


@dataclass(slots=True)
class PodSpec:
    """A pod, as its sandbox describes it."""

    uid: str
    namespace: str
    name: str
    sandbox: str = ""
    qos: Qos = Qos.GUARANTEED
    cgroup: str = ""
    """Relative to the cgroup root. Empty if unknown."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    """Only ours."""
    total: Size = field(default_factory=Size)
    """As it was when the sandbox was made: a resize does not update it."""
    overhead_quota: int = 0
    overhead_millicpus: int = 0
    overhead_memory: int = 0
    hugepages: Mapping[str, int] = field(default_factory=dict)
    """The total of its containers, from its cgroup."""

    def quota_for(self, millicpus: int) -> int:
        """Return the quota that kubelet gives the pod for these limits; for 0, its first quota."""
        return (millicpus * self.total.period // 1000 or self.total.quota) + self.overhead_quota


@dataclass(slots=True)
class ContainerSpec:
    """A container, as the runtime's spec describes it."""

    id: str
    name: str
    size: Size
    sandbox: str = ""
    cgroup: str = ""
    phase: Phase = Phase.CREATED
    restarts: int = 0
    cpus: CpuSet = EMPTY
    """The cpuset in the runtime's own spec, which returns with every update."""
    mems: NodeSet = EMPTY
    hugepages: Mapping[str, int] | None = None
    """None where the runtime hides them, as containerd does by default."""
    devices: tuple[Device, ...] = ()
    """In the books only for `own-interrupts`: a privileged container has hundreds."""
    hooked: bool = False
    """An OCI hook may have given it devices, which any update by the runtime takes away."""
    bare: bool = False
    """It has no shares but does have limits, as a pod-level resize leaves one that inherits them.

    Its size is then its CPU limit, or 0 on a node where kubelet sends none.
    """
    bare_sidecar: bool = False
    """It is known to be a sidecar that only shows its pod's total."""


class DeviceHints(NamedTuple):
    """Where a container's devices are."""

    localities: tuple[Locality, ...] = ()
    unknown: str = ""
    """Why a source that might know of more could not be asked, if so."""
    refusal: Refusal | None = None
    """Set if `nri-cpuset/near` names something that the node does not have."""


NO_HINTS = DeviceHints()
