"""How a node follows the scheduler's choices, in whatever order kubelet starts the pods.

The choice for a pod that has not been placed yet is a *promise*. A pod goes where it was promised,
and keeps off what others were promised. Both are only preferences: neither refuses a pod.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.choice import Choice
from nri_plugin.allocation.room import held_for_others
from nri_plugin.allocation.state import Grant
from nri_plugin.allocation.workload import DeviceHints
from nri_plugin.placement.alignment import alignment
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.resources import NOTHING, Booking
from nri_plugin.topology.cpuset import CpuSet, NodeSet
from nri_plugin.topology.machine import Machine


class Limit(NamedTuple):
    """The part of the room that one container is planned in."""

    cpus: CpuSet
    memory: Booking
    """The most that it may book on each NUMA node. Empty sets no limit."""


class Way(NamedTuple):
    """A room to plan a pod in, and its containers' limits by name."""

    books: Books
    limits: Mapping[str, Limit] = MappingProxyType({})

    def looseness(self, grants: Iterable[Grant]) -> tuple[int, bool, int, int]:
        """Rank a plan that was made this way. The lowest is taken.

        The scheduler counts on a pod's NUMA nodes, so it leaves them only for fewer.
        """
        machine = self.books.rules.machine
        nodes = l3s = cores = 0
        for grant in grants:
            spans = alignment(machine, grant.cpus)
            nodes += len(_nodes(machine, grant))
            l3s, cores = l3s + spans["l3"].spans, cores + spans["core"].spans
        return nodes, not self.limits, l3s, cores

    @contextmanager
    def limiting(self, trial: Books, name: str) -> Iterator[None]:
        """Hide from `trial` what lies outside this container's limit."""
        if (limit := self.limits.get(name)) is None:
            yield
            return
        grantable, hidden = trial.grantable, {}
        if limit.memory and trial.rules.policy.static_memory:
            for node, has in trial.rules.capacity.items():
                left = has - trial.used.get(node, NOTHING)
                hidden[node] = (left - limit.memory.get(node, NOTHING)).most(NOTHING)
        trial.grantable, trial.used = grantable & limit.cpus, adjusted(trial.used, hidden, +1)
        try:
            yield
        finally:
            trial.grantable, trial.used = grantable, adjusted(trial.used, hidden, -1)


def open_promises(books: Books) -> dict[str, Choice]:
    """Return, by uid, the choices for the pods that have nothing in the books yet."""
    return {
        uid: choice
        for uid, choice in books.choices.items()
        if not ((pod := books.pods.get(uid) or books.expected.get(uid)) and pod.claims)
    }


def preferred_ways(books: Books, uid: str, hints: Mapping[str, DeviceHints]) -> Iterator[list[Way]]:
    """Yield groups of ways to try, best first, before the pod is planned in the whole room."""
    others = open_promises(books)
    if not others:
        return
    own, machine = others.pop(uid, None), books.rules.machine
    spare = _without(books, uid, others.values())
    if own and not _beside_devices(machine, own, hints):
        own = None
    if own:
        exact = _limits(books, own)
        nearby = {
            name: limit._replace(cpus=machine.cpus_of(machine.nodes_of(limit.cpus)))
            for name, limit in exact.items()
        }
        wide = any(len(_nodes(machine, grant)) > 1 for grant in own.grants.values())
        yield [Way(spare, exact), Way(spare, nearby), *([Way(spare)] if wide else [])]
    if others:
        yield [Way(spare)]
        if own:
            yield [Way(_without(books, uid, ()), exact)]


def _without(books: Books, uid: str, promises: Iterable[Choice]) -> Books:
    """Return a copy of the room, less these promises and what is held for other pods."""
    pod = books.pods.get(uid)
    spare, nodes = books.trial(pod), NodeSet.of(books.rules.machine.numa)
    spare.grantable -= held_for_others(books, list(pod.claims.values()) if pod else ())
    for promise in promises:
        spare.taken |= promise.share.cpus
        spare.used = adjusted(spare.used, promise.share.booking, +1)
        spare.memory_groups.update(mems for mems in promise.share.groups if mems <= nodes)
    return spare


def _limits(books: Books, choice: Choice) -> dict[str, Limit]:
    if books.rules.policy.scope is Scope.POD:
        # The first container to be placed chooses the NUMA nodes for all.
        return dict.fromkeys(choice.grants, Limit(choice.share.cpus, choice.share.booking))
    return {name: Limit(grant.cpus, grant.booking) for name, grant in choice.grants.items()}


def _beside_devices(machine: Machine, choice: Choice, hints: Mapping[str, DeviceHints]) -> bool:
    """Whether the choice suits the pod's devices, which the scheduler may not have known."""
    return all(
        locality.nodes & _nodes(machine, grant)
        for name, grant in choice.grants.items()
        if name in hints
        for locality in hints[name].localities
    )


def _nodes(machine: Machine, grant: Grant) -> NodeSet:
    return machine.nodes_of(grant.cpus) | grant.mems
