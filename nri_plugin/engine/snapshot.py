"""The node at one moment, as values that later steps do not change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.conditions import Condition, conditions
from nri_plugin.allocation.events import ContainerRef
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Container, Grant, Notice, StandingRefusal
from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import HostIsolation
from nri_plugin.engine.health import Health
from nri_plugin.engine.mode import Mode
from nri_plugin.placement.alignment import largest_free_blocks
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class ContainerView(NamedTuple):
    ref: ContainerRef
    qos: Qos
    millicpus: int
    conditions: tuple[Condition, ...]
    grant: Grant
    keep: CpuSet = EMPTY
    resizing_to: Grant | None = None
    notice: Notice | None = None

    @classmethod
    def of(cls, books: Books, container: Container) -> ContainerView:
        head = container.ref, container.pod.spec.qos, container.spec.size.millicpus
        found = conditions(books, container)
        if claim := container.claim:
            resizing_to = claim.pending and claim.pending.grant
            return cls(*head, found, claim.grant, claim.keep, resizing_to, claim.live_notice)
        return cls(*head, found, container.grant)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What `status`, the metrics and PodResources are made from."""

    time: float
    """Seconds since the epoch."""
    steady_time: float
    """The same moment on the books' clock, which a refusal's times are on."""
    mode: Mode
    health: Health
    isolation: HostIsolation
    """What keeps host processes off exclusive CPUs."""
    store_failing: bool
    rules: Rules
    taken: CpuSet
    pool: CpuSet
    free: CpuSet
    held: CpuSet
    containers: tuple[ContainerView, ...]
    holds: tuple[tuple[ContainerRef, CpuSet], ...]
    refusals: tuple[StandingRefusal, ...]

    def age(self, refusal: StandingRefusal) -> float:
        return self.steady_time - refusal.since

    @property
    def shared(self) -> list[ContainerView]:
        return [each for each in self.containers if not each.grant.cpus]

    @property
    def largest_free_blocks(self) -> dict[str, int]:
        """The most CPUs that one group has for an ordinary request, which gets no isolated ones."""
        return largest_free_blocks(self.rules.machine, self.free - self.rules.isolated)


def container_views(books: Books) -> tuple[ContainerView, ...]:
    """Describe every container. A pod's huge pages are shown as its largest container's."""
    views = {each: ContainerView.of(books, each) for each in books.containers.values()}
    for pod in books.pods.values():
        if pod.hugepages and pod.containers:
            bearer = max(pod.containers.values(), key=lambda each: len(each.grant.cpus))
            grant = bearer.grant._replace(booking=adjusted(bearer.grant.booking, pod.hugepages, +1))
            views[bearer] = views[bearer]._replace(grant=grant)
    return tuple(views.values())
