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

from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from nri_plugin.allocation.annotations import PodOptions
from nri_plugin.allocation.workload import ContainerSpec, PodSpec, Size
from nri_plugin.placement.request import Locality, Refusal
from nri_plugin.placement.resources import Booking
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
        return self.cpus - self.idle if self.idle.mask else self.cpus

    def with_cpus(self, cpus: CpuSet) -> Grant:
        """What stays keeps its place in the order, and what is new comes last."""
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


class Notice(NamedTuple):
    """A shrink that has been announced and put off."""

    coming: Grant
    deadline: float
    asked: float
    """When kubelet last asked for it."""
    patience: float
    """The silence after which it counts as reverted."""
    withdrawn: bool = False


@dataclass(slots=True, eq=False)
class Claim:
    name: str
    container: Container | None = None
    """None makes it a hold."""
    grant: Grant = NO_GRANT
    pending: Pending | None = None
    notice: Notice | None = None
    keep: CpuSet = EMPTY
    why: tuple[str, ...] = ()
    pod_level: bool = False
    """Its size is only the pod's total showing through, so it runs shared."""
    broken: bool = False
    """Some CPUs of this hold have been lost."""

    @property
    def target(self) -> Grant:
        return self.pending.grant if self.pending else self.grant

    @property
    def live_notice(self) -> Notice | None:
        """A withdrawn one is kept only to tell how long kubelet was silent."""
        return self.notice if self.notice and not self.notice.withdrawn else None

    @property
    def shares(self) -> bool:
        """Whether it runs in the shared pool, on either side of a resize."""
        return not (self.grant.cpus.mask and self.target.cpus.mask)

    @property
    def cpus(self) -> CpuSet:
        """Everything that nobody else may have while it is live."""
        return self.grant.cpus | self.pending.grant.cpus if self.pending else self.grant.cpus


@dataclass(slots=True, eq=False)
class Container:
    pod: Pod
    spec: ContainerSpec
    """Follows the runtime's own spec, as our replies change it."""
    pod_options: PodOptions
    claim: Claim | None = None
    localities: tuple[Locality, ...] = ()
    successor: bool = False
    """It took over the claim of a namesake."""
    confined: bool = False
    """We maintain the cpuset on its own cgroup, because neither its spec nor its parent can."""
    resend: bool = False
    """An update was sent while it was starting, when the runtime can lose one."""
    problem: str = ""
    """How it falls short of the promises, if it does."""

    @property
    def subject(self) -> str:
        return self.pod.subject(self.spec.name)

    @property
    def grant(self) -> Grant:
        return self.claim.grant if self.claim else NO_GRANT

    @property
    def neighbours(self) -> CpuSet:
        """The exclusive CPUs of the rest of its pod."""
        return self.pod.cpus - self.claim.cpus if self.claim else EMPTY


@dataclass(slots=True)
class StandingRefusal:
    """A refusal that kubelet keeps asking about."""

    refusal: Refusal
    size: Size
    resize: bool
    since: float
    last: float
    repeats: int = 0


@dataclass(slots=True, eq=False)
class Pod:
    spec: PodSpec
    containers: dict[str, Container] = field(default_factory=dict)
    """The live ones, by name."""
    claims: dict[str, Claim] = field(default_factory=dict)
    refused: dict[str, StandingRefusal] = field(default_factory=dict)
    within: NodeSet = EMPTY
    """Its NUMA nodes, under pod scope."""
    hugepages: Booking = field(default_factory=dict)
    """Booked for the whole pod, when the runtime hides each container's share."""
    maybe_stopped: bool = False
    """Synchronize listed it without containers, as it does stopped pods, and none has come."""

    def subject(self, container: str) -> str:
        return f"{self.spec.namespace}/{self.spec.name}/{container}"

    @property
    def cpus(self) -> CpuSet:
        """What its live containers have to themselves."""
        return CpuSet.union(claim.cpus for claim in self.claims.values() if claim.container)
