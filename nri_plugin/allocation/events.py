"""What happened, as values. The daemon logs them, keeps them and counts them."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from nri_plugin.topology.cpuset import EMPTY, CpuSet


class Kind(StrEnum):
    ALLOCATED = "allocated"
    RELEASED = "released"
    GROWN = "grown"
    SHRUNK = "shrunk"
    REFUSED = "refused"
    RESIZE_REFUSED = "resize_refused"
    RESIZE_ABANDONED = "resize_abandoned"
    NOTICE_GIVEN = "notice_given"
    NOTICE_WITHDRAWN = "notice_withdrawn"
    KEEP_SET = "keep_set"
    RECOVERED = "recovered"
    """It was running on valid CPUs when we arrived, and keeps them."""
    PINNED_LATE = "pinned_late"
    """It ran for a while without the CPUs it should have had, and has them now."""
    DEGRADED = "degraded"
    """It runs, but not as promised."""
    HINT_MISSING = "hint_missing"
    DRIFT_REPAIRED = "drift_repaired"


class Cause(StrEnum):
    """The reason of an event that is not a refusal."""

    CREATED = "Created"
    RESTARTED = "Restarted"
    RESIZED = "Resized"
    STOPPED = "Stopped"
    REQUESTED = "Requested"
    REVERTED = "Reverted"
    UNCONFIRMED = "Unconfirmed"
    SYNCHRONIZED = "Synchronized"
    MISSED = "Missed"
    ROOM = "RoomFreed"
    OFFLINE = "CPUOffline"
    OVERLAP = "Overlap"
    RESERVED = "ReservedCPU"
    POD_LEVEL = "PodLevelResources"
    CPUSET = "Cpuset"
    QUOTA = "Quota"
    PARTITION = "Partition"
    WEIGHT = "Weight"
    DROP_IN = "DropIn"
    INTERRUPTS = "Interrupts"
    UNBOUND_WORK = "UnboundWork"
    POWER = "Power"
    UNMET = "UnmetAnnotation"
    MANAGED = "ManagedInterrupts"


class ContainerRef(NamedTuple):
    """Names a container, which need not exist yet. Every part is untrusted text."""

    uid: str
    namespace: str
    pod: str
    container: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}"


class Event(NamedTuple):
    time: float
    kind: Kind
    reason: str
    """A `Cause`, or a refusal's `Reason`: few enough to be a metric label."""
    subject: ContainerRef | str
    """A container, or the path of a cgroup."""
    message: str = ""
    cpus: CpuSet = EMPTY
    """What the container runs on afterwards; for a release, what it gave up."""
    why: tuple[str, ...] = ()
    repeats: int = 0
    """How many times in a row this very refusal has been given before."""
