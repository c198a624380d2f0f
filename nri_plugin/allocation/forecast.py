"""What a node will do with a pod, worked out from afar by the node's own planner."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, cast

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.choice import Choice
from nri_plugin.allocation.eligibility import near_for, needs_hints
from nri_plugin.allocation.near import hints_among
from nri_plugin.allocation.probe import Probe
from nri_plugin.allocation.published import PublishedNode, Unreadable, read_node, write_node
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.shape import PodShape
from nri_plugin.allocation.state import NO_GRANT
from nri_plugin.allocation.whole_pod import PodPlan, plan_pod
from nri_plugin.allocation.workload import DeviceHints, PodSpec
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import NOTHING


class Forecast(NamedTuple):
    plan: PodPlan
    """What each container would get, and why."""
    choice: Choice
    """Empty if the pod is refused. `node.with_pod(uid, choice.share)` is the room after it."""

    @property
    def refusal(self) -> Refusal | None:
        refused = self.plan.refused
        if refused is None or refused.refusal is None:
            return None
        several = len(self.plan.containers) > 1
        return refused.refusal.noting(f"for container {refused.shape.name}" if several else "")


def forecast(
    node: PublishedNode, spec: PodSpec, shape: PodShape, preferred: Choice | None = None
) -> Forecast:
    """Plan a pod in a node's room. The answer does not depend on the pod's name or uid."""
    books = Books(node.rules, cast(Probe, _NoHost()), node.placer)
    books.allowed = node.usable
    books.set_rules(node.rules, node.placer)
    books.taken, books.resized, books.used = node.taken, node.resized, dict(node.used)
    books.memory_groups = Counter(node.groups)
    books.choices = {spec.uid: preferred} if preferred else {}
    plan = plan_pod(books, spec, shape, _hints(node, spec, shape))
    grants = {} if plan.refused else {each.shape.name: each.grant for each in plan.containers}
    return Forecast(plan, Choice.of(grants, shape))


def counting(
    node: PublishedNode, spec: PodSpec, shape: PodShape, choice: Choice | None
) -> PublishedNode:
    """Return the node with a pod that is bound to it in its room, unless it will be refused.

    Count the pods that have a choice first: the node keeps the others off their CPUs.
    """
    if node.counts(spec.uid):
        return node
    if not (choice and _is_free(node, choice)):
        choice = forecast(node, spec, shape, choice).choice
    return node.with_pod(spec.uid, choice.share) if choice.grants else node


def empty_node(rules: Rules) -> PublishedNode:
    """Return what a node with these rules publishes while it has no pods."""
    return read_node(write_node(Books(rules, cast(Probe, _NoHost())), "active"))


def _hints(node: PublishedNode, spec: PodSpec, shape: PodShape) -> dict[str, DeviceHints]:
    """Return the hints of `near`. Other devices are known only once kubelet has chosen them."""
    policy = node.rules.policy
    try:
        return {
            each.name: DeviceHints(hints_among(node.ports, names))
            for each in shape.containers
            if (names := near_for(policy, spec, each.name))
            if needs_hints(policy, spec, each.size, NO_GRANT)
        }
    except Unreadable:
        return {}


def _is_free(node: PublishedNode, choice: Choice) -> bool:
    capacity, used = node.rules.capacity, node.used
    return choice.share.cpus <= node.free and all(
        amount <= (capacity.get(numa, NOTHING) - used.get(numa, NOTHING)).amount(name)
        for numa, booked in choice.share.booking.items()
        for name, amount in booked.amounts().items()
    )


class _NoHost:
    """The part of a `Probe` that planning uses, for a pod that has no cgroups."""

    def now(self) -> float:
        return 0.0

    def wall_time(self) -> float:
        return 0.0

    def has_exited(self, container: object) -> bool:
        return False

    def quota_of(self, owner: object) -> int:
        return 0

    def pod_total(self, pod: object) -> range:
        return range(0)

    def free_hugepages(self, node: int) -> Mapping[str, int]:
        return {}  # The published room has counted those that nobody booked.
