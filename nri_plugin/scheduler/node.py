"""One node as the scheduler sees it: what it has published, and the pods on their way to it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import repeat, takewhile
from typing import NamedTuple, TypeVar

from nri_plugin.allocation.choice import Choice, Share, read_choice
from nri_plugin.allocation.published import PublishedNode, Unreadable
from nri_plugin.placement.alignment import best_blocks
from nri_plugin.scheduler.demand import Demand, Fit, Misfit
from nri_plugin.scheduler.looseness import TIGHT, Looseness
from nri_plugin.topology.cpuset import EMPTY, LIMIT

SILENT = Misfit(
    "NotPublished", "the node publishes no topology; it needs publishTopology: true", lasting=True
)
UNTOUCHED = Fit(Choice({}, Share(EMPTY, {}, ())))
"""The fit of a pod that takes nothing from the room."""

MODES = ("active", "standby", "disconnected", "unreadable")

_NOT_ACTIVE = {
    "standby": Misfit("Standby", "kubelet's static policy is in charge", lasting=True),
    "disconnected": Misfit("Disconnected", "the daemon has lost its runtime", lasting=True),
}
_ANSWERS_KEPT = 16

_Key = TypeVar("_Key")
_Answer = TypeVar("_Answer")


class Arrival(NamedTuple):
    """A pod that is bound to a node, or for which room is reserved there."""

    demand: Demand
    choice: str
    """As its annotation has it, or will."""
    deleting: bool = False


class Prospect(NamedTuple):
    """What a node's free CPUs promise for one container. The lowest is the best."""

    looseness: Looseness
    """No fit there is tighter."""
    gap: int
    """The CPUs that it would leave free in its NUMA node or L3."""
    free: int


_HOPELESS = Prospect(Looseness(unmet_wishes=LIMIT), 0, 0)


class Node:
    """Works out a node's room when it is asked for, and remembers what fits until that changes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.published: PublishedNode | Misfit = SILENT
        self.arrivals: dict[str, Arrival] = {}
        """By uid, oldest first. Those that the node has counted itself are passed over."""
        self.gone: set[str] = set()
        """Pods that have left the API, and that the node still counts."""
        self.revision = 0
        """Rises at each change, except a reservation, which leaves earlier ones as they are."""
        self._room: PublishedNode | Misfit | None = None
        self._fits: dict[Demand, Fit | Misfit] = {}
        self._prospects: dict[int, Prospect] = {}

    def publish(self, published: PublishedNode | Misfit) -> None:
        self.published = published
        self.gone = set(filter(self._is_counted, self.gone))
        self._outdate()

    def arrive(self, uid: str, arrival: Arrival) -> bool:
        """Note a pod that is bound here. Return whether the room may have changed."""
        before, self.arrivals[uid] = self.arrivals.get(uid), arrival
        if changed := before != arrival and not self._is_counted(uid):
            self._outdate()
        return changed

    def reserve(self, uid: str, arrival: Arrival, fit: Fit) -> None:
        """Take a fit out of the room. It must have been planned in the room as it is."""
        room, self.arrivals[uid] = self.room, arrival
        if isinstance(room, PublishedNode):
            self._set_room(room.with_pod(uid, fit.choice.share))

    def leave(self, uid: str) -> None:
        """Forget a pod. What the node has counted for it stays taken until the node says so."""
        if self._is_counted(uid):
            self.gone.add(uid)
        if self.arrivals.pop(uid, None) and uid not in self.gone:
            self._outdate()

    @property
    def mode(self) -> str:
        """One of MODES, or `unpublished`."""
        if isinstance(self.published, PublishedNode):
            return self.published.mode
        return "unpublished" if self.published is SILENT else "unreadable"

    @property
    def room(self) -> PublishedNode | Misfit:
        """The node once all that is on its way has started, or why it takes no exclusive pod."""
        return self._room or self._set_room(self._replay())

    @property
    def leaving(self) -> set[str]:
        return self.gone | {uid for uid, each in self.arrivals.items() if each.deleting}

    def knows(self, demand: Demand) -> bool:
        """Whether `fit` can answer without planning."""
        return demand in self._fits

    def fit(self, demand: Demand) -> Fit | Misfit:
        room = self.room
        if (found := self._fits.get(demand)) is None:
            found = _fit_in(room, demand)
            _remember(self._fits, demand, found)
        return found

    def prospect(self, count: int) -> Prospect:
        """Judge the node for a container of `count` CPUs, without planning it."""
        if (found := self._prospects.get(count)) is None:
            found = _prospect(self.room, count)
            _remember(self._prospects, count, found)
        return found

    def coming_prospect(self, count: int) -> Prospect:
        """Judge it as it will be, once it has published the end of the pods that are `gone`."""
        return _prospect(self._room_without(self.gone), count)

    def fits_after(
        self, leaving: Collection[str], demands: Iterable[Demand], taken: Fit = UNTOUCHED
    ) -> list[bool]:
        """Say whether each demand in turn would fit, without `leaving` and beside `taken`."""
        room = self._room_without(leaving)
        if isinstance(room, PublishedNode):
            room = room.with_pod("", taken.choice.share)
        return list(_fit_in_turn(room, demands))

    def how_many_fit(self, demand: Demand, most: int) -> int:
        return sum(takewhile(bool, _fit_in_turn(self.room, repeat(demand, most))))

    def _room_without(self, uids: Collection[str]) -> PublishedNode | Misfit:
        if isinstance(room := self.room, PublishedNode):
            with suppress(Unreadable):
                return room.without_pods(uids)
        return room

    def _replay(self) -> PublishedNode | Misfit:
        room = self.published
        if isinstance(room, Misfit):
            return room
        if room.mode != "active":
            return _NOT_ACTIVE.get(room.mode, _NOT_ACTIVE["disconnected"])
        coming = [
            (uid, each.demand, read_choice(each.choice, uid, each.demand.shape))
            for uid, each in self.arrivals.items()
            if each.demand.exclusive or room.rules.policy.static_memory
            if not (each.deleting or room.counts(uid))
        ]
        # The node keeps pods without a choice off the others' CPUs.
        for uid, demand, choice in sorted(coming, key=lambda each: each[2] is None):
            room = demand.counted(room, uid, choice)
        return room

    def _is_counted(self, uid: str) -> bool:
        return isinstance(self.published, PublishedNode) and self.published.counts(uid)

    def _set_room(self, room: PublishedNode | Misfit) -> PublishedNode | Misfit:
        self._room, self._fits, self._prospects = room, {}, {}
        return room

    def _outdate(self) -> None:
        self._room, self._fits, self._prospects = None, {}, {}
        self.revision += 1


def _fit_in(room: PublishedNode | Misfit, demand: Demand) -> Fit | Misfit:
    """Plan a pod in a room. One without exclusive CPUs can go where nothing is known."""
    if isinstance(room, Misfit):
        return room if demand.exclusive else UNTOUCHED
    if demand.exclusive or demand.spec.annotations or room.rules.policy.static_memory:
        return demand.fit(room)
    return UNTOUCHED


def _fit_in_turn(room: PublishedNode | Misfit, demands: Iterable[Demand]) -> Iterator[bool]:
    """Say of each demand whether it fits, in the room that those before it have left."""
    for demand in demands:
        fit = _fit_in(room, demand)
        yield isinstance(fit, Fit)
        if isinstance(fit, Fit) and isinstance(room, PublishedNode):
            room = room.with_pod("", fit.choice.share)


def _prospect(room: PublishedNode | Misfit, count: int) -> Prospect:
    if isinstance(room, Misfit) or len(room.free) < count:
        return _HOPELESS
    machine, free = room.rules.machine, room.free
    (nodes, in_node), (l3s, in_l3) = (
        best_blocks(machine, free, count, boundary) for boundary in ("numa_node", "l3")
    )
    looseness = Looseness(
        numa_nodes=max(nodes.spans - nodes.needs, 0), l3s=max(l3s.spans - l3s.needs, 0)
    )
    return Prospect(looseness if count else TIGHT, min(in_node, in_l3), len(free))


def _remember(answers: dict[_Key, _Answer], key: _Key, answer: _Answer) -> None:
    if len(answers) >= _ANSWERS_KEPT:
        del answers[next(iter(answers))]
    answers[key] = answer
