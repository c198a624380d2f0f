"""The node's books: every pod and container, and the totals that follow from their claims."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS, root_of
from nri_plugin.allocation.choice import Choice
from nri_plugin.allocation.events import ContainerRef, Event, Kind
from nri_plugin.allocation.probe import Probe
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import (
    NO_GRANT,
    Claim,
    Container,
    Grant,
    Obstacle,
    Pending,
    Pod,
    SpecState,
    Unmet,
    WholeHold,
)
from nri_plugin.allocation.workload import PodSpec, Qos
from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption
from nri_plugin.placement.resources import NOTHING, Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

_ENDED_KEPT = 512


class Overwrite(NamedTuple):
    """The runtime or kubelet has written over what we had set on a cgroup."""

    cgroup: str
    only_quota: bool = False


@dataclass(slots=True)
class Changes:
    """What the open step has changed so far. `outcome.conclude` freezes it."""

    pods: dict[str, None] = field(default_factory=dict)
    containers: dict[Container, None] = field(default_factory=dict)
    """Those whose conditions may have changed."""
    ended: list[PodSpec] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    overwrites: list[Overwrite] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


class Books:
    """Who holds what on this node. They can be changed only between `begin_step` and `end_step`."""

    def __init__(self, rules: Rules, probe: Probe, placer: Placer | None = None) -> None:
        self.probe = probe
        self.pods: dict[str, Pod] = {}
        self.containers: dict[str, Container] = {}
        self.roots: frozenset[str] = frozenset()
        """The cgroups above all pods. A node has one."""
        self.allowed: CpuSet | None = None
        """What a cpuset above that cgroup confines all pods to, if there is one."""
        self.expected: dict[str, Pod] = {}
        """Pods that ran before a reboot and have no container yet. They have only holds."""
        self.choices: Mapping[str, Choice] = {}
        """The scheduler's, by uid, for the pods that are bound to the node and still pending."""

        # Kept by `assign` alone, so that no request walks the containers.
        self.taken = EMPTY
        self.resized = EMPTY
        """The CPUs of containers that have changed size, and so may want room to grow."""
        self.holds: dict[Claim, Pod] = {}
        self.held = EMPTY
        self.used: dict[int, Resources] = {}
        self.memory_groups: Counter[NodeSet] = Counter()

        self.waiting: dict[Container, Obstacle] = {}
        """Those that run on another number of CPUs than they ask for, longest first."""
        self.outdated: dict[Container, None] = {}
        """Those whose `spec_state` is OUTDATED."""
        self.unmet: dict[str, tuple[Unmet, ...]] = {}
        """By container id, what the actuators could not do for its annotations."""
        self.ended: dict[str, None] = {}
        """The latest ids to have stopped, so that a late event does not bring one back."""

        self._changes: Changes | None = None
        self.set_rules(rules, placer)

    def begin_step(self) -> None:
        assert self._changes is None, "a step is open already"
        self._changes = Changes()

    def end_step(self) -> Changes:
        changes, self._changes = self.changes, None
        return changes

    @property
    def changes(self) -> Changes:
        assert self._changes, "the books can be changed only in a step"
        return self._changes

    def set_rules(self, rules: Rules, placer: Placer | None = None) -> None:
        self.rules = rules
        self.placer = placer or Placer(rules.machine)
        online = rules.machine.online
        # The kernel ignores a cpuset that has no online CPU.
        self.usable = online & (self.allowed or online) or online
        self.grantable = self.usable - rules.reserved
        self.shareable = self.usable - rules.isolated
        if CpuOption.STRICT_RESERVATION in rules.policy.options:
            self.shareable -= rules.reserved
        nodes = rules.machine.numa.values()
        self._page_sizes = {size for n in nodes for size, pages in n.hugepages.items() if pages}

    @property
    def pool(self) -> CpuSet:
        """The shared pool.

        Placement never takes its last CPU, but hotplug or a new config can. Nothing running is
        moved then, so reserved CPUs stand in: an empty cpuset would mean every CPU.
        """
        return self.shareable - self.taken or self.usable - self.taken or self.usable

    @property
    def free(self) -> CpuSet:
        """The CPUs that an exclusive container could get, held ones included."""
        return self.grantable - self.taken

    def find_roots(self, known: frozenset[str] = frozenset()) -> None:
        """Look for the cgroup above all pods, if no pod has shown it. kubelet may start later."""
        if not self.roots:
            self._add_roots(frozenset(filter(self.probe.exists, {*known, *USUAL_ROOTS})))

    def _add_roots(self, roots: frozenset[str]) -> None:
        self.roots |= roots
        # Under running containers, a change is for `new_rules.follow_ancestors` to make.
        if roots and not self.taken:
            self.allowed = self.probe.cpus_above(self.roots)
            self.set_rules(self.rules, self.placer)

    def pod_for(self, spec: PodSpec) -> Pod:
        """Return the pod of this sandbox, which is entered if it is new."""
        pod = self.pods.get(spec.uid)
        if pod is None:
            pod = self.pods[spec.uid] = Pod(spec, millicpus=spec.total.millicpus)
            if spec.cgroup and (root := root_of(spec.qos, spec.cgroup)) not in self.roots:
                self._add_roots(frozenset({root}))
            self.touch(pod)
        elif pod.spec.sandbox != spec.sandbox:
            pod.millicpus = spec.total.millicpus
        pod.spec, pod.maybe_stopped = spec, False
        if self._page_sizes and spec.qos is Qos.GUARANTEED and spec.cgroup:
            spec.hugepages = self.probe.hugepages_of(spec, self._page_sizes)
        return pod

    def remove_pod(self, pod: Pod) -> None:
        self.touch(pod)
        self.changes.ended.append(pod.spec)
        del self.pods[pod.spec.uid]

    def enter(self, container: Container) -> None:
        pod, spec = container.pod, container.spec
        pod.containers[spec.name] = self.containers[spec.id] = container
        pod.refused.pop(spec.name, None)
        if not container.pod_options.own_interrupts:
            spec.devices = ()
        self.review(container)

    def remove(self, container: Container) -> None:
        pod, spec = container.pod, container.spec
        del pod.containers[spec.name], self.containers[spec.id]
        pod.refused.pop(spec.name, None)
        self.remember_end(spec.id)
        for index in (self.waiting, self.outdated, self.changes.containers):
            index.pop(container, None)

    def remember_end(self, runtime_id: str) -> None:
        self.ended[runtime_id] = None
        if len(self.ended) > 2 * _ENDED_KEPT:
            self.ended = dict.fromkeys(list(self.ended)[-_ENDED_KEPT:])

    def touch(self, pod: Pod) -> None:
        """Have the pod stored and enforced again at the end of the step."""
        # Other pods have nothing to store and no cgroup settings of their own.
        if pod.spec.qos is Qos.GUARANTEED:
            self.changes.pods[pod.spec.uid] = None

    def review(self, container: Container) -> None:
        """Have the container's new conditions reported at the end of the step."""
        self.changes.containers[container] = None

    def note_overwrite(self, pod: Pod, overwrite: Overwrite) -> None:
        self.changes.overwrites.append(overwrite)
        self.touch(pod)

    def set_waiting(self, container: Container, obstacle: Obstacle | None) -> None:
        """Say what keeps the container from its size, or with None that it has its size."""
        if obstacle:
            self.waiting[container] = obstacle
        else:
            self.waiting.pop(container, None)
        self.review(container)

    def outdate_spec(self, container: Container) -> None:
        """Have the container's cpuset set on its cgroup now, and in its spec by the next reply."""
        self.set_spec_state(container, SpecState.OUTDATED)

    def set_spec_state(self, container: Container, state: SpecState) -> None:
        container.spec_state = state
        if state is SpecState.OUTDATED:
            self.outdated[container] = None
        else:
            self.outdated.pop(container, None)
        self.touch(container.pod)

    def report(
        self,
        kind: Kind,
        reason: str,
        subject: ContainerRef | str,
        message: str = "",
        cpus: CpuSet = EMPTY,
        why: tuple[str, ...] = (),
        repeats: int = 0,
    ) -> None:
        event = Event(self.probe.wall_time(), kind, reason, subject, message, cpus, why, repeats)
        self.changes.events.append(event)

    def assign(
        self,
        pod: Pod,
        claim: Claim,
        container: Container | None,
        grant: Grant,
        pending: Pending | None = None,
    ) -> None:
        """Set a claim's container, CPUs and memory, and keep the totals. Nothing else does."""
        self.touch(pod)
        had_cpus = pod.cpus
        if claim.container:
            self.taken -= claim.cpus
            self.resized &= self.taken
            pod.cpus &= self.taken
        elif self.holds.pop(claim, None):
            self.held -= claim.grant.cpus
        self._charge(pod, booked(claim), -1)
        claim.container, claim.grant, claim.pending = container, grant, pending
        self._charge(pod, booked(claim), +1)
        if claim.keep:
            claim.keep &= grant.cpus
        pod.claims[claim.name] = claim
        if container:
            cpus = claim.cpus
            self.taken |= cpus
            pod.cpus |= cpus
            claim.resized |= pending is not None and pending.grant.cpus != grant.cpus
            if claim.resized:
                self.resized |= cpus
            claim.broken = claim.from_last_boot = claim.planned = False
            claim.whole = None
            if cpus & self.held:
                self.take_from_holds(cpus, pod)
            if len(pod.claims) > 1:
                _override_sharers(pod, pod.claims.values() if cpus - had_cpus else [claim])
        elif grant.cpus:
            self.holds[claim] = pod
            self.held |= grant.cpus

    def drop(self, pod: Pod, claim: Claim) -> None:
        self.assign(pod, claim, None, NO_GRANT)
        del pod.claims[claim.name]

    def take_from_holds(self, cpus: CpuSet, taker: Pod | None = None) -> None:
        for hold, pod in list(self.holds.items()):
            if hold.grant.cpus & cpus:
                if pod is taker and not hold.broken:
                    hold.whole = WholeHold(hold.grant, hold.keep)
                hold.broken = True
                self.assign(pod, hold, None, hold.grant.with_cpus(hold.grant.cpus - cpus))

    def book_hugepages(self, pod: Pod, booking: Booking) -> None:
        self.used = adjusted(adjusted(self.used, pod.hugepages, -1), booking, +1)
        pod.hugepages = booking

    def _charge(self, pod: Pod, grant: Grant, sign: int) -> None:
        if grant.booking:
            pod.booked_memory += sign * grant.memory
            self.used = adjusted(self.used, grant.booking, sign)
        if grant.mems:
            self.memory_groups[grant.mems] += sign
            if not self.memory_groups[grant.mems]:
                del self.memory_groups[grant.mems]

    def trial(self, own: Pod | None = None) -> Books:
        """Return books with the same room, in which to try requests out.

        Their only pod is a copy of `own`, with its claims and no containers.
        """
        trial = Books(self.rules, self.probe, self.placer)
        trial.allowed = self.allowed
        trial.set_rules(self.rules, self.placer)
        trial.taken, trial.resized, trial.used = self.taken, self.resized, self.used
        trial.held, trial.memory_groups = self.held, self.memory_groups.copy()
        copies: dict[Pod, Pod] = {}
        for hold, pod in self.holds.items():
            if pod not in copies:
                copies[pod] = Pod(pod.spec, holds_until=pod.holds_until, firm=pod.firm)
            copies[pod].claims[hold.name] = twin = copy(hold)
            trial.holds[twin] = copies[pod]
        for uid, pod in self.expected.items():
            trial.expected[uid] = awaited = copies.get(pod) or Pod(pod.spec)
            awaited.claims = {n: copy(claim) for n, claim in pod.claims.items()} | awaited.claims
        if own and own.claims:
            mine = trial.pods[own.spec.uid] = copies.get(own) or Pod(own.spec)
            rest = {n: replace(c, container=copy(c.container)) for n, c in own.claims.items()}
            mine.claims = rest | mine.claims
            mine.within, mine.hugepages = own.within, own.hugepages
            mine.booked_memory = own.booked_memory
        return trial

    def emptied(self) -> Books:
        """Return books without pods, for a Synchronize to fill."""
        books = Books(self.rules, self.probe, self.placer)
        books.ended, books.choices = self.ended, self.choices
        return books


def _override_sharers(pod: Pod, claims: Iterable[Claim]) -> None:
    """Take over the cpusets of shared containers whose pod's cgroup allows exclusive CPUs."""
    for claim in claims:
        if claim.container and claim.shares and pod.cpus - claim.cpus:
            claim.container.override_spec()


def booked(claim: Claim) -> Grant:
    """Return the grant whose memory counts, which during a resize is the larger."""
    if claim.pending is None or not claim.pending.grant.booking:
        return claim.grant
    return max(claim.target, claim.grant, key=lambda grant: grant.memory)


def adjusted(used: Booking, booking: Booking, sign: int) -> dict[int, Resources]:
    total = dict(used)
    for node, amount in booking.items():
        before = total.get(node, NOTHING)
        total[node] = before + amount if sign > 0 else before - amount
    return total
