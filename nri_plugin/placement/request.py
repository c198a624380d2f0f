"""The question put to placement, and its two possible answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nri_plugin.placement.resources import Booking
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

_LONGEST_PROBLEM = 2000
_LONGEST_ADVICE = 500


@dataclass(frozen=True, slots=True)
class Locality:
    """Something with a fixed place that the container should be near, such as its GPUs."""

    name: str
    nodes: NodeSet
    inferred: bool = False
    """Whether nobody asked for exactly these nodes. It then refuses only what could be aligned."""
    counts: tuple[int, ...] = ()
    """How many devices are on each of `nodes`, lowest node first. Empty means one on each."""

    @classmethod
    def of(cls, name: str, devices: Iterable[NodeSet], inferred: bool = False) -> Locality:
        """Sum up some devices, given the nodes of each."""
        found = Counter(node for nodes in devices for node in nodes)
        return cls(name, NodeSet.of(found), inferred, tuple(found[node] for node in sorted(found)))


@dataclass(slots=True)
class Request:
    """What one container, or one pod's total, asks for."""

    cpus: int
    """Exclusive CPUs to be charged. 0 for a shared container, which may still need memory."""
    memory: int = 0
    hugepages: Mapping[str, int] = field(default_factory=dict)
    localities: tuple[Locality, ...] = ()
    mems: NodeSet = EMPTY
    """Memory nodes that the container already uses. They stay, and its CPUs go near them."""
    within: NodeSet = EMPTY
    """Under pod scope, the nodes chosen for the whole pod. They replace the container's merge."""
    booked: Booking = field(default_factory=dict)
    """What the container is charged so far. Its pages do not move, so a resize starts from it."""


@dataclass(slots=True)
class Room:
    """What the node has left. Nothing that the requester itself holds is `available` or `used`."""

    available: CpuSet
    """What the requester may be given, isolated CPUs included."""
    reserved: CpuSet
    isolated: CpuSet
    shared: CpuSet
    """The shared pool. No answer takes all of it."""
    capacity: Booking = field(default_factory=dict)
    """Allocatable memory and huge pages."""
    used: Booking = field(default_factory=dict)
    groups: Mapping[int, NodeSet] = field(default_factory=dict)
    """For each node in use under static memory, the union of its users' sets of nodes."""
    resized: CpuSet = EMPTY
    """CPUs of containers that have changed size, and so are likely to grow again."""


@dataclass(slots=True)
class Owned:
    """What a container has when it is resized."""

    grants: tuple[CpuSet, ...]
    """The charged CPUs in the order granted, oldest first."""
    keep: CpuSet = EMPTY
    pinned: tuple[CpuSet, ...] = ()
    """The distinct affinity masks of its threads."""
    movable: bool = False
    """Whether it may leave its CPUs for a tighter fit. `keep` may then be the fit announced."""


@dataclass(slots=True)
class Placement:
    """The CPUs and memory chosen for a request."""

    cpus: CpuSet
    """Every CPU charged to the container."""
    idle: CpuSet = EMPTY
    """The part of `cpus` that nothing runs on, under `idle-siblings`."""
    mems: NodeSet = EMPTY
    """The container's `cpuset.mems`. Empty, meaning left alone, unless memory is static."""
    booking: Booking = field(default_factory=dict)
    why: tuple[str, ...] = ()
    """The hints, the candidates and the choice, as sentences for `explain`."""


class Reason(StrEnum):
    """The kind of a refusal, as events and metrics name it."""

    NOT_ENOUGH_CPUS = "NotEnoughCPUs"
    NOT_ENOUGH_MEMORY = "NotEnoughMemory"
    TOPOLOGY = "TopologyAffinityError"
    SMT = "SMTAlignmentError"
    MUST_KEEP = "MustKeep"
    NOTICE = "ScaleDownDelay"
    NOT_EXCLUSIVE = "ExclusiveRequired"
    ANNOTATION = "BadAnnotation"
    DEVICES_UNKNOWN = "DevicesUnknown"
    INTERNAL = "InternalError"


class Refusal(Exception):
    """A request that cannot be met. It says what was asked, what is free and what would help."""

    def __init__(self, reason: Reason, problem: str, advice: str = "") -> None:
        # Both may quote what a pod says, and are kept, logged and sent at every retry.
        problem, advice = _cut(problem, _LONGEST_PROBLEM), _cut(advice, _LONGEST_ADVICE)
        super().__init__(f"{reason}: {problem}" + (f"; {advice}" if advice else ""))
        self.reason = reason
        self.problem = problem
        self.advice = advice

    def noting(self, note: str) -> Refusal:
        """Return the same refusal with a remark on its numbers."""
        return Refusal(self.reason, f"{self.problem} ({note})", self.advice) if note else self


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."
