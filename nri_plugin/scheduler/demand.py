"""What a pod asks of a node's planner, and how well a node can meet that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from nri_plugin.allocation.annotation_index import is_ours, ours
from nri_plugin.allocation.annotations import OF_HOST
from nri_plugin.allocation.choice import Choice
from nri_plugin.allocation.forecast import counting, empty_node, forecast
from nri_plugin.allocation.published import PublishedNode
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.workload import PodSpec, Qos
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.manifests.shape import shape_of, total_of
from nri_plugin.placement.request import Reason
from nri_plugin.scheduler.looseness import TIGHT, Looseness, looseness_of
from nri_plugin.topology.cpuset import EMPTY
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

_ROOMY_CPUS = 512
_REASONS_IN_FULL = 2
_LONGEST_REASON = 300


class Fit(NamedTuple):
    choice: Choice
    looseness: Looseness = TIGHT


class Misfit(NamedTuple):
    reason: str
    message: str
    lasting: bool = False
    """Whether it would be the same with fewer pods on the node."""

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class Demand:
    """A pod without its name. Replicas share one, and with it the answers that nodes remember."""

    def __init__(self, manifest: PodManifest) -> None:
        annotations, total = ours(manifest.annotations), total_of(manifest)
        self.shape = shape_of(manifest)
        self.spec = PodSpec(
            "", manifest.namespace, "", qos=manifest.qos, annotations=annotations, total=total
        )

    @cached_property
    def _alone(self) -> Fit | Misfit:
        """Its fit on a large, empty node that allows every annotation. That shows what it wants."""
        return self.fit(_roomy_node())

    @cached_property
    def exclusive(self) -> bool:
        """Whether it wants exclusive CPUs, or anything else that only our daemon can judge."""
        return isinstance(self._alone, Misfit) or bool(self._alone.choice.share.cpus)

    @cached_property
    def largest(self) -> int:
        """The most exclusive CPUs that one of its long-running containers wants, if known."""
        grants = self._alone.choice.grants if isinstance(self._alone, Fit) else {}
        lasting = (each.name for each in self.shape.containers if each.role is not Role.INIT)
        return max((len(grants[name].cpus) for name in lasting if name in grants), default=0)

    def fit(self, room: PublishedNode, preferred: Choice | None = None) -> Fit | Misfit:
        """Plan it with the node's own planner."""
        try:
            found = forecast(room, self.spec, self.shape, preferred)
        except Exception as error:  # One node's nonsense must not stop the scheduling of all.
            return Misfit(Reason.INTERNAL, f"planning failed with {error!r}", lasting=True)
        if refusal := found.refusal:
            lasting = refusal.reason in (Reason.ANNOTATION, Reason.NOT_EXCLUSIVE)
            return Misfit(refusal.reason, str(refusal).removeprefix(f"{refusal.reason}: "), lasting)
        return Fit(found.choice, looseness_of(found.plan, room.rules))

    def counted(self, room: PublishedNode, uid: str, choice: Choice | None) -> PublishedNode:
        """Return the room once a pod of this demand, which is bound there, has started."""
        try:
            return counting(room, replace(self.spec, uid=uid), self.shape, choice)
        except Exception:  # As in `fit`, which reports it.
            return room


def demand_of(manifest: PodManifest) -> Demand | None:
    """Return None for a pod that no node would refuse, or set anything aside for."""
    matters = manifest.qos is Qos.GUARANTEED or any(map(is_ours, manifest.annotations))
    return Demand(manifest) if matters else None


def worded(misfits: Mapping[str, Misfit]) -> dict[str, str]:
    """Word each node's reason. Every distinct one is listed, so most get only their kind."""
    in_full: dict[str, list[Misfit]] = {}
    texts = {}
    for name, misfit in misfits.items():
        told = in_full.setdefault(misfit.reason, [])
        if misfit not in told and len(told) < _REASONS_IN_FULL:
            told.append(misfit)
        texts[name] = str(misfit)[:_LONGEST_REASON] if misfit in told else misfit.reason
    return texts


@cache
def _roomy_node() -> PublishedNode:
    cpus = (Cpu(number, number, 0, 0, 0) for number in range(_ROOMY_CPUS))
    machine = Machine("", cpus, [NumaNode(0, distances={0: 10})])
    return empty_node(Rules(machine, EMPTY, allowed_annotations=dict.fromkeys(OF_HOST, ("*",))))
