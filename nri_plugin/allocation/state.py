"""What we know of each pod and container.

A container of a Guaranteed pod has a *claim*, which belongs to its name and outlives it:

    create ──► live ── resize ──► pending (has old and new) ── confirm or abandon ──► live
                │ stop
                ▼
              hold (CPUs are shared, but set aside) ── successor ──► live
                │ the pod ends, or moves on to a container it has not run before
                ▼
              gone
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

from nri_plugin.allocation.annotations import PodOptions
from nri_plugin.allocation.events import ContainerRef
from nri_plugin.allocation.shape import PodShape
from nri_plugin.allocation.workload import ContainerSpec, PodSpec, Size
from nri_plugin.placement.policy import Policy
from nri_plugin.placement.request import Locality, Reason, Refusal
from nri_plugin.placement.resources import Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


class Grant(NamedTuple):
    """Exclusive CPUs and booked memory. A shared container's has no CPUs."""

    cpus: CpuSet = EMPTY
    order: tuple[CpuSet, ...] = ()
    """`cpus` in the portions in which they were granted, oldest first."""
    idle: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    booking: Booking = MappingProxyType({})

    @property
    def active(self) -> CpuSet:
        return self.cpus - self.idle if self.idle else self.cpus

    @property
    def memory(self) -> int:
        """The bytes that are booked, on all nodes together."""
        return sum(each.memory for each in self.booking.values())

    def with_cpus(self, cpus: CpuSet) -> Grant:
        """Return the grant with these CPUs. Old ones keep their place, and new ones come last."""
        portions = [portion & cpus for portion in self.order]
        portions.append(cpus - self.cpus)
        return Grant(cpus, tuple(filter(None, portions)), self.idle & cpus, self.mems, self.booking)


NO_GRANT = Grant()


class Pending(NamedTuple):
    """A resize that we have accepted and the runtime has not confirmed."""

    grant: Grant
    size: Size
    named: CpuSet
    """The cpuset in our reply."""
    since: float
    why: tuple[str, ...] = ()
    bare: bool = False


class Notice(NamedTuple):
    """A shrink that has been announced and put off."""

    coming: Grant
    deadline: float
    """On the probe's steady clock, as all times in the books are."""
    shown_deadline: float
    """The same moment on the wall clock, as it was when the notice was given."""
    asked: float
    """When kubelet last asked for it."""
    patience: float
    """The silence after which it counts as reverted."""
    withdrawn: bool = False
    millicpus: int | None = None
    """The size that it was last asked for."""


class Sizing(Enum):
    """Where a container's size comes from, as far as we can tell."""

    OWN = auto()
    INHERITED = auto()
    """It is only the pod's total showing through, so the container runs shared."""
    YIELDED = auto()
    """A neighbour shows the same total, nothing tells them apart, and that one has the CPUs."""


class WholeHold(NamedTuple):
    grant: Grant
    keep: CpuSet


REST_OF_POD = "*"
"""The name of the hold that keeps room for a pod's later containers. No container can have it."""


@dataclass(slots=True, eq=False)
class Claim:
    """The CPUs and memory that belong to one container name in a Guaranteed pod."""

    name: str
    container: Container | None = None
    """None makes it a hold."""
    grant: Grant = NO_GRANT
    pending: Pending | None = None
    notice: Notice | None = None
    keep: CpuSet = EMPTY
    why: tuple[str, ...] = ()
    millicpus: int = 0
    """The size of its latest container."""
    sizing: Sizing = Sizing.OWN
    surely_own: bool = False
    """It has been smaller than its pod, so it does not inherit its size."""
    broken: bool = False
    """Some CPUs of this hold have been lost."""
    resized: bool = False
    """Its CPUs have changed in a resize, so it may want room to grow."""
    whole: WholeHold | None = None
    """What this hold was before an init container of its own pod borrowed from it."""
    from_last_boot: bool = False
    planned: bool = False
    """A hold for a container of a pod that is starting. No other pod may take it."""
    hugepages: Mapping[str, int] | None = None
    """Its own share of the pod's huge pages, if the shape or the container's creation told it."""

    @property
    def unused(self) -> bool:
        """Whether it is planned for a container that has never run."""
        return self.planned and not self.millicpus

    @property
    def target(self) -> Grant:
        return self.pending.grant if self.pending else self.grant

    @property
    def live_notice(self) -> Notice | None:
        """The notice, unless it is withdrawn and kept only to tell how long kubelet was silent."""
        return self.notice if self.notice and not self.notice.withdrawn else None

    @property
    def shares(self) -> bool:
        """Whether it runs in the shared pool, on either side of a resize."""
        return not (self.grant.cpus and self.target.cpus)

    @property
    def cpus(self) -> CpuSet:
        """The CPUs that nobody else may have while the claim is live."""
        return self.grant.cpus | self.pending.grant.cpus if self.pending else self.grant.cpus


class SpecState(Enum):
    """Whether the runtime's spec gives a container the cpuset that we want for it.

    AGREES ── a neighbour in its pod becomes exclusive ─────────────────────► OVERRIDDEN
       │ its CPUs change outside a reply of its own                            ▲    │
       ▼                                                                       │    │
    OUTDATED ── a reply carries the update, while it runs ─────────────────────┘    │
       ▲    └── a reply carries the update, before it runs ──► SENT_EARLY           │
       └─────── it starts ◄────────────────────────────────────────┘                │
       └─────── its CPUs change again ◄─────────────────────────────────────────────┘

    Past AGREES, we maintain the cpuset on the cgroup of any container that has a claim. One
    with OCI hooks is sent no update once it has a cgroup, and passes on as if it had been.
    """

    AGREES = auto()
    """Its spec, or its parent's cpuset, confines it."""
    OUTDATED = auto()
    """An update is owed, and rides on the next reply that can carry one."""
    SENT_EARLY = auto()
    """The update went out while it was starting, when the runtime can lose one."""
    OVERRIDDEN = auto()
    """No update is owed."""


class Obstacle(NamedTuple):
    """A refusal, as plain text."""

    reason: Reason
    problem: str
    advice: str = ""

    @classmethod
    def of(cls, refusal: Refusal) -> Obstacle:
        # The exception itself would keep its traceback, and so the whole request, alive.
        return cls(refusal.reason, refusal.problem, refusal.advice)


class Unmet(NamedTuple):
    """Why an annotation that changes the host is not wholly in force."""

    annotation: str
    why: str
    managed: bool = False
    """It concerns managed interrupts, which nothing short of a boot argument moves."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Container:
    """A container that exists in the runtime, and has not stopped."""

    pod: Pod
    spec: ContainerSpec
    """The runtime's spec, as our replies have changed it."""
    pod_options: PodOptions
    claim: Claim | None = None
    localities: tuple[Locality, ...] = ()
    successor: bool = False
    """It took over the claim of a namesake."""
    spec_state: SpecState = SpecState.AGREES
    ignored: tuple[str, ...] = ()
    """Why some of its annotations have no effect."""
    fault: str = ""
    """The bug that kept us from taking it on, if one did."""
    reported: tuple[str, ...] = ()
    """The types of the conditions whose onset has had its event."""
    own_devices: tuple[str, ...] = ()
    """The PCI addresses of its devices, if it has `own-interrupts`."""
    devices_unknown: str | None = None
    """Why it may have more of those. None until they have been looked for."""

    @property
    def ref(self) -> ContainerRef:
        return self.pod.ref(self.spec.name)

    @property
    def policy(self) -> Policy:
        return self.pod_options.policy

    @property
    def grant(self) -> Grant:
        return self.claim.grant if self.claim else NO_GRANT

    @property
    def neighbours(self) -> CpuSet:
        """The exclusive CPUs of the rest of its pod."""
        return self.pod.cpus - self.claim.cpus if self.claim else EMPTY

    @property
    def overridden(self) -> bool:
        """Whether we maintain the cpuset on the container's own cgroup."""
        return self.spec_state is not SpecState.AGREES and self.claim is not None

    @property
    def hugepages(self) -> Mapping[str, int] | None:
        """Its own huge pages, or None if only its pod's total is known."""
        if self.claim and self.claim.hugepages is not None:
            return self.claim.hugepages
        own, total = self.spec.hugepages, self.pod.spec.hugepages
        if not total:
            return own or {}
        # With pod-level resources, each container that has no limit of its own shows the total.
        return None if own == total else own

    def override_spec(self) -> None:
        if self.spec_state is SpecState.AGREES:
            self.spec_state = SpecState.OVERRIDDEN


class StandingRefusal(NamedTuple):
    """A refused creation or resize that kubelet keeps asking for."""

    ref: ContainerRef
    obstacle: Obstacle
    size: Size
    resize: bool
    since: float
    last: float
    repeats: int = 0

    @property
    def operation(self) -> str:
        return "resize" if self.resize else "create"


class RefusedPlan(NamedTuple):
    """Why a pod waits as a whole."""

    time: float
    first: str
    """The container at whose creation the pod was planned."""
    misfit: str
    """The container that did not fit."""
    obstacle: Obstacle


@dataclass(slots=True, eq=False, weakref_slot=True)
class Pod:
    """A pod that has a sandbox, with its containers and claims by name."""

    spec: PodSpec
    containers: dict[str, Container] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    refused: dict[str, StandingRefusal] = field(default_factory=dict)
    cpus: CpuSet = EMPTY
    """The exclusive CPUs of its live containers."""
    booked_memory: int = 0
    """For all of its claims."""
    shape: PodShape | None = None
    """As it was at the latest creation of a container, if the API told it."""
    peak: Resources | None = None
    """The most that `shape` needs at once, kept because it takes a look at every container."""
    refused_plan: RefusedPlan | None = None
    within: NodeSet = EMPTY
    """Its NUMA nodes, under pod scope."""
    hugepages: Booking = field(default_factory=dict)
    """Booked for the whole pod, when the runtime hides each container's share."""
    millicpus: int = 0
    """Its present total, as far as we can tell."""
    memory: int = 0
    """Its limit when a container last joined others, or 0 if that has not been read."""
    restores_quota: bool = False
    """We had lifted a quota that it turned out to need, and kubelet has not set one since."""
    inits: dict[str, str] = field(default_factory=dict)
    """Its finished init containers, each with the name of the container that followed it."""
    holds_until: float = 0.0
    """When the room that is kept for containers still to come is given up, if any is kept."""
    firm: bool = True
    """Until then, no other pod may take its holds."""
    maybe_stopped: bool = False
    """Synchronize listed it without containers, as it does stopped pods, and none has come."""

    @property
    def keeps_room(self) -> bool:
        return self.firm and bool(self.holds_until)

    def ref(self, container: str) -> ContainerRef:
        spec = self.spec
        return ContainerRef(spec.uid, spec.namespace, spec.name, container)
