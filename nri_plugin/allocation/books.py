"""The node's books: every pod and container, and the totals that follow from their claims."""

from __future__ import annotations

from collections import Counter
from copy import copy
from typing import Protocol

from nri_plugin.allocation.cgroup_paths import root_of
from nri_plugin.allocation.events import Event, Kind
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import NO_GRANT, Claim, Container, Grant, Pending, Pod
from nri_plugin.allocation.workload import ContainerSpec, PodSpec, Qos
from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption
from nri_plugin.placement.resources import NOTHING, Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

_ENDED_KEPT = 512


class Probe(Protocol):
    """What the books cannot know by themselves, asked for only when it matters."""

    def now(self) -> float: ...

    def has_exited(self, container: ContainerSpec) -> bool:
        """True only on evidence: the runtime's word on an exit can come late."""

    def cpuset_of(self, container: ContainerSpec) -> CpuSet | None:
        """What its cgroup says, if that can be read."""

    def quota_of(self, container: ContainerSpec) -> int:
        """The limit on its cgroup, or 0."""

    def pinned_masks(self, container: ContainerSpec) -> tuple[CpuSet, ...]: ...


class Books:
    def __init__(self, rules: Rules, probe: Probe, placer: Placer | None = None) -> None:
        self.probe = probe
        self.pods: dict[str, Pod] = {}
        self.containers: dict[str, Container] = {}
        self.roots: set[str] = set()
        """The cgroups above all pods. A node has one."""

        # Kept by `assign` alone, so that no request walks the containers.
        self.taken = EMPTY
        self.resized = EMPTY
        """The CPUs of containers that have changed size, and so may want room to grow."""
        self.holds: dict[Claim, Pod] = {}
        self.held = EMPTY
        self.used: dict[int, Resources] = {}
        self.memory_groups: Counter[NodeSet] = Counter()

        self.waiting: dict[str, Container] = {}
        """Running on another number of CPUs than they ask for, longest first."""
        self.stale: dict[str, Container] = {}
        """Their cpuset in the runtime's spec is out of date, and rides on the next reply."""

        self.ended: dict[str, None] = {}
        """The latest ids to have stopped, so that a late event does not bring one back."""

        # The outcome of the latest events, for the daemon to take.
        self.touched: dict[str, Pod] = {}
        self.unsaved: set[str] = set()
        """Those of the touched pods that a restart could not tell from the runtime's word."""
        self.events: list[Event] = []

        self.set_rules(rules, placer)

    def set_rules(self, rules: Rules, placer: Placer | None = None) -> None:
        self.rules = rules
        self.placer = placer or Placer(rules.machine)
        self.grantable = rules.machine.online - rules.reserved
        self.shareable = rules.machine.online - rules.isolated
        if CpuOption.STRICT_RESERVATION in rules.policy.options:
            self.shareable -= rules.reserved

    @property
    def pool(self) -> CpuSet:
        """The shared pool.

        Placement never takes its last CPU, but hotplug or a new config can. Nothing running is
        moved then, so reserved CPUs stand in: an empty cpuset would mean every CPU.
        """
        online = self.rules.machine.online
        return self.shareable - self.taken or online - self.taken or online

    @property
    def free(self) -> CpuSet:
        """What an exclusive container could get, held CPUs included."""
        return self.grantable - self.taken

    def pod_for(self, spec: PodSpec) -> Pod:
        pod = self.pods.get(spec.uid)
        if pod is None:
            pod = self.pods[spec.uid] = Pod(spec)
            if spec.cgroup:
                self.roots.add(root_of(spec.qos, spec.cgroup))
            self.touch(pod, save=False)  # Without claims it has nothing to store.
        pod.spec, pod.maybe_stopped = spec, False
        return pod

    def remember_end(self, runtime_id: str) -> None:
        self.ended[runtime_id] = None
        if len(self.ended) > 2 * _ENDED_KEPT:
            self.ended = dict.fromkeys(list(self.ended)[-_ENDED_KEPT:])

    def touch(self, pod: Pod, *, save: bool = True) -> None:
        # Other pods have nothing to store and no cgroup settings of their own.
        if pod.spec.qos is Qos.GUARANTEED:
            self.touched[pod.spec.uid] = pod
            if save:
                self.unsaved.add(pod.spec.uid)

    def report(
        self,
        kind: Kind,
        reason: str,
        subject: str,
        message: str = "",
        cpus: CpuSet = EMPTY,
        why: tuple[str, ...] = (),
        repeats: int = 0,
    ) -> None:
        now = self.probe.now()
        self.events.append(Event(now, kind, reason, subject, message, cpus, why, repeats))

    def assign(
        self,
        pod: Pod,
        claim: Claim,
        container: Container | None,
        grant: Grant,
        pending: Pending | None = None,
    ) -> None:
        """The one way in which a claim's CPUs, memory or container change."""
        was_resized = claim.grant.cpus.mask & self.resized.mask
        if claim.container:
            self.taken -= claim.cpus
            self.resized &= self.taken
        elif self.holds.pop(claim, None):
            self.held -= claim.grant.cpus
        self._charge(booked(claim), -1)
        claim.container, claim.grant, claim.pending = container, grant, pending
        self._charge(booked(claim), +1)
        if claim.keep.mask:
            claim.keep &= grant.cpus
        if container:
            cpus = claim.cpus
            self.taken |= cpus
            if was_resized or (pending and pending.grant.cpus != grant.cpus):
                self.resized |= cpus
            claim.broken = False
            if cpus.mask & self.held.mask:
                self.take_from_holds(cpus)
        elif grant.cpus:
            self.holds[claim] = pod
            self.held |= grant.cpus
        pod.claims[claim.name] = claim
        self.touch(pod, save=not (pending and _shows_in_spec(claim)))
        if len(pod.claims) > 1:
            _confine_sharers(pod)

    def drop(self, pod: Pod, claim: Claim) -> None:
        self.assign(pod, claim, None, NO_GRANT)
        del pod.claims[claim.name]

    def take_from_holds(self, cpus: CpuSet) -> None:
        for hold, pod in list(self.holds.items()):
            if hold.grant.cpus & cpus:
                hold.broken = True
                self.assign(pod, hold, None, hold.grant.with_cpus(hold.grant.cpus - cpus))

    def book_hugepages(self, pod: Pod, booking: Booking) -> None:
        self.used = adjusted(adjusted(self.used, pod.hugepages, -1), booking, +1)
        pod.hugepages = booking

    def _charge(self, grant: Grant, sign: int) -> None:
        if grant.booking:
            self.used = adjusted(self.used, grant.booking, sign)
        if grant.mems.mask:
            self.memory_groups[grant.mems] += sign
            if not self.memory_groups[grant.mems]:
                del self.memory_groups[grant.mems]

    def trial(self) -> Books:
        """Books with the same room and no pods, in which to try requests out."""
        trial = Books(self.rules, self.probe, self.placer)
        trial.taken, trial.resized, trial.used = self.taken, self.resized, self.used
        trial.held, trial.memory_groups = self.held, self.memory_groups.copy()
        trial.holds = {copy(hold): Pod(pod.spec) for hold, pod in self.holds.items()}
        return trial

    def keep_only_totals(self) -> None:
        """For a trial: what its pods took stays taken."""
        for listing in (self.pods, self.containers, self.touched, self.unsaved, self.events):
            listing.clear()


def _confine_sharers(pod: Pod) -> None:
    """Their pod's cgroup allows their neighbours' exclusive CPUs, so it cannot keep them off."""
    if exclusive := pod.cpus:
        for claim in pod.claims.values():
            container = claim.container
            if container and not container.confined and claim.shares and exclusive - claim.cpus:
                container.confined = True


def _shows_in_spec(claim: Claim) -> bool:
    """Whether the cpuset in the runtime's spec will tell all about this pending resize."""
    confined = claim.container and claim.container.confined
    return not (confined or claim.shares or claim.target.booking)


def booked(claim: Claim) -> Grant:
    """The grant whose memory counts: during a resize, the larger."""
    if claim.pending is None or not claim.pending.grant.booking:
        return claim.grant
    return max(claim.target, claim.grant, key=lambda g: sum(r.memory for r in g.booking.values()))


def adjusted(used: Booking, booking: Booking, sign: int) -> dict[int, Resources]:
    total = dict(used)
    for node, amount in booking.items():
        before = total.get(node, NOTHING)
        total[node] = before + amount if sign > 0 else before - amount
    return total
