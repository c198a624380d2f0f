"""All nodes, and what has been promised on them. It does no I/O, and is told the time.

A pod's way: `offer` reserves room, `confirm` gives the choice to bind it with, and the watch shows
it bound. It is then replayed on its node's room until the node publishes it. Only reservations are
in no object of the API, and a pod whose reservation is lost is simply offered again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nri_plugin.allocation.choice import read_choice, write_choice
from nri_plugin.allocation.published import PublishedNode
from nri_plugin.scheduler.demand import Demand, Fit, Misfit
from nri_plugin.scheduler.node import SILENT, Arrival, Node
from nri_plugin.scheduler.objects import ClusterPod, Topology
from nri_plugin.scheduler.ranking import offers

RESERVATION_S = 60.0
OFFER_S = 15 * 60.0
"""kube-scheduler waits up to 10 minutes for a pod's volumes before it binds."""
NOMINATION_S = 30.0
"""How long room stays kept for a pod after kube-scheduler has dropped its nomination."""
PLANNING_S = 2.0
PUBLISHING_S = 1.0
"""A node publishes a change within this time."""

_KEPT = Misfit("KeptForAnother", "its room is kept for a pod that has preempted others")
_LATE = Misfit("TooSlow", f"planning it on every node takes more than {PLANNING_S:g} s")


class Declined(Exception):
    """The pod must not be bound now. kube-scheduler will try it again from the start."""


class Answer(NamedTuple):
    nodes: list[str]
    misfits: Mapping[str, Misfit]
    """Empty if there are nodes."""


@dataclass(slots=True)
class _Offer:
    pod: ClusterPod
    made: float
    nodes: Collection[str] | None
    """None for any."""
    reserved: Node | None = None
    revision: int = 0
    confirmed: bool = False


class _Nomination(NamedTuple):
    pod: ClusterPod
    dropped: float | None = None


class Fleet:
    """Answers kube-scheduler's questions from the nodes' topologies and the cluster's pods."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.nodes: dict[str, Node] = _Nodes()
        self.pods: dict[str, ClusterPod] = {}
        """Those that have a demand."""
        self.waiting: dict[str, frozenset[str] | None] = {}
        """For each pod that we have turned away, the nodes that were asked about, if known."""
        self._clock = clock
        self._topologies: dict[str, str] = {}
        """The name of each, by its uid."""
        self._static_memory: set[str] = set()
        self._offers: dict[str, _Offer] = {}
        self._nominations: dict[str, _Nomination] = {}
        self._changed: set[str] = set()
        self._departures: dict[str, float] = {}
        """When a pod last left the API, for each node that had yet to publish that."""

    def set_topologies(self, topologies: Mapping[str, Topology]) -> None:
        for uid in (*(self._topologies.keys() - topologies.keys()), *topologies):
            self.set_topology(uid, topologies.get(uid))

    def set_topology(self, uid: str, topology: Topology | None) -> None:
        if topology:
            self._topologies[uid] = topology.name
        elif uid not in self._topologies:
            return
        name, published = topology or (self._topologies.pop(uid), SILENT)
        self.nodes[name].publish(published)
        self._changed.add(name)
        self._static_memory.discard(name)
        if isinstance(published, PublishedNode) and published.rules.policy.static_memory:
            self._static_memory.add(name)

    def set_pods(self, pods: Mapping[str, ClusterPod]) -> None:
        for uid in (*(self.pods.keys() - pods.keys()), *pods):
            self.set_pod(uid, pods.get(uid))

    def set_pod(self, uid: str, pod: ClusterPod | None) -> None:
        """Follow a pod that has a demand. None is for one that has ended."""
        before = self.pods.pop(uid, None)
        if not (pod and isinstance(pod.demand, Demand)):
            if before:
                self._settle(uid, "")
                if before.node:
                    self._leave(self.nodes[before.node], uid)
            return
        self.pods[uid] = pod
        if pod.node:
            self._settle(uid, pod.node)
            if self.nodes[pod.node].arrive(uid, Arrival(pod.demand, pod.choice, pod.deleting)):
                self._changed.add(pod.node)
            return
        if pod.nominated:
            self._nominate(uid, _Nomination(pod))
        elif (nomination := self._nominations.get(uid)) and nomination.dropped is None:
            self._nominations[uid] = nomination._replace(dropped=self._clock())
        if not before and (pod.turned_away or uid in self.waiting):
            # It could not be woken until now, and room may have appeared meanwhile.
            self._changed.update(self.waiting.setdefault(uid, None) or self.nodes)

    def expects_better(self, pod: ClusterPod, names: list[str]) -> bool:
        """Whether one of these nodes is about to publish the best place for the pod."""
        since, demand = self._clock() - PUBLISHING_S, pod.demand
        self._departures = {
            name: at
            for name, at in self._departures.items()
            if at > since and self.nodes[name].gone
        }
        if not (self._departures and isinstance(demand, Demand) and demand.largest):
            return False
        count, late = demand.largest, self._departures.keys() & names
        if not late:
            return False
        best = min(self.nodes[name].prospect(count) for name in names)
        return any(self.nodes[name].coming_prospect(count)[:2] < best[:2] for name in late)

    def offer(self, pod: ClusterPod, names: list[str]) -> Answer:
        """Return the nodes that a pod may be bound to. A single one has its room reserved."""
        if (known := self.pods.get(pod.uid)) and known.node:
            raise Declined(f"it is bound to {known.node} already")
        self.withdraw(pod.uid)
        self.waiting.pop(pod.uid, None)
        demand = pod.demand
        if isinstance(demand, Misfit):
            return Answer([], dict.fromkeys(names, demand))
        if demand is None or not (
            demand.exclusive or demand.spec.annotations or self._static_memory
        ):
            self._offers[pod.uid] = _Offer(pod, self._clock(), None)
            return Answer(names, {})
        nodes, judge = [self.nodes[name] for name in names], self._judge(pod)
        fits = offers(nodes, demand, judge, every=pod.has_preferences)
        if not fits:
            misfits = {node.name: fit for node in nodes if isinstance(fit := judge(node), Misfit)}
            if _LATE in misfits.values():
                raise Declined(f"{_LATE.message}; the next attempt goes on from here")
            self.waiting[pod.uid] = _shared(frozenset(misfits))
            return Answer([], misfits)
        offered = [node.name for node in fits]
        offer = self._offers[pod.uid] = _Offer(pod, self._clock(), offered)
        if len(fits) == 1:
            self._reserve(offer, *fits.popitem())
        return Answer(offered, {})

    def is_open(self, uid: str) -> bool:
        """Whether the pod will take room on one of several nodes, and has none reserved."""
        offer = self._offers.get(uid)
        return bool(offer and offer.nodes and not offer.reserved)

    def confirm(self, uid: str, name: str) -> str:
        """Return the choice with which to bind an offered pod to this node. Raises Declined."""
        offer = self._offers.get(uid)
        if offer is None or not (offer.nodes is None or name in offer.nodes):
            raise Declined(f"{name} was not offered to this pod, or the extender has restarted")
        if offer.nodes is None:
            del self._offers[uid]
            return ""
        node = self.nodes[name]
        if not (offer.reserved and offer.revision == node.revision):
            self._reserve(offer, node, self._fit_again(offer, node))
        offer.confirmed = True
        return node.arrivals[uid].choice

    def withdraw(self, uid: str) -> None:
        """Take back the offer to a pod that was not bound."""
        if offer := self._offers.pop(uid, None):
            self._release(offer)

    def worth_preempting(self, pod: ClusterPod, victims: Mapping[str, Collection[str]]) -> set[str]:
        """Return the nodes on which the pod would start, once these victims have gone."""
        demand = pod.demand
        if not isinstance(demand, Demand):
            return set() if demand else set(victims)
        deadline = self._clock() + PLANNING_S

        def helps(node: Node, leaving: Collection[str]) -> bool:
            if self._clock() > deadline:
                return False
            return node.fits_after(leaving, [*self._rivals(pod, node.name), demand])[-1]

        # kube-scheduler hears of a pod's end before its node publishes it, and would preempt again.
        asked = (self.nodes[name] for name in self.waiting.get(pod.uid) or ())
        if any(helps(n, n.gone) for n in asked if n.gone or isinstance(n.fit(demand), Fit)):
            return set()
        nodes = (self.nodes[name] for name in victims)
        return {node.name for node in nodes if helps(node, {*victims[node.name], *node.gone})}

    def take_changes(self) -> set[str]:
        """End what has expired. Return the nodes whose room may have grown since the last call."""
        now = self._clock()
        for uid, offer in list(self._offers.items()):
            if now - offer.made > OFFER_S:
                self.withdraw(uid)
            elif now - offer.made > RESERVATION_S and not offer.confirmed:
                self._release(offer)
        for uid, nomination in list(self._nominations.items()):
            if nomination.dropped is not None and now - nomination.dropped > NOMINATION_S:
                self._nominate(uid, None)
        changed, self._changed = self._changed, set()
        return changed

    def mark_changed(self, names: Iterable[str]) -> None:
        self._changed.update(names)

    def tidy(self) -> None:
        """Forget nodes of which nothing is known, and waiting pods that were never seen."""
        for name, node in list(self.nodes.items()):
            if node.published is SILENT and not node.arrivals:
                del self.nodes[name]
        self.waiting = {uid: asked for uid, asked in self.waiting.items() if uid in self.pods}

    def fits(self, pod: ClusterPod, name: str) -> bool:
        return isinstance(self._judge(pod)(self.nodes[name]), Fit)

    def _judge(self, pod: ClusterPod) -> Callable[[Node], Fit | Misfit]:
        demand, deadline = pod.demand, self._clock() + PLANNING_S
        assert isinstance(demand, Demand)
        contested = {each.pod.nominated for each in self._nominations.values()}

        def judge(node: Node) -> Fit | Misfit:
            if not node.knows(demand) and self._clock() > deadline:
                return _LATE
            fit = node.fit(demand)
            if isinstance(fit, Fit) and node.name in contested:
                rivals, leaving = self._rivals(pod, node.name), node.leaving
                if sum(node.fits_after(leaving, rivals, fit)) < sum(
                    node.fits_after(leaving, rivals)
                ):
                    return _KEPT
            return fit

        return judge

    def _rivals(self, pod: ClusterPod, name: str) -> list[Demand]:
        """List the pods that have preempted on this node, and that `pod` does not outrank."""
        return [
            other.demand
            for other, _ in self._nominations.values()
            if other.nominated == name and other.uid != pod.uid and other.priority >= pod.priority
            if isinstance(other.demand, Demand) and other.uid not in self.nodes[name].arrivals
        ]

    def _fit_again(self, offer: _Offer, node: Node) -> Fit:
        """Plan an offered pod in the room as it is now, where it was reserved if that is free."""
        pod, demand = offer.pod, offer.pod.demand
        assert isinstance(demand, Demand)
        earlier = node.arrivals.get(pod.uid)
        self._release(offer)
        choice = earlier and read_choice(earlier.choice, pod.uid, demand.shape)
        if choice and isinstance(node.room, PublishedNode):
            fit = demand.fit(node.room, choice)
        else:
            fit = self._judge(pod)(node)
        if isinstance(fit, Misfit):
            del self._offers[pod.uid]
            raise Declined(f"it no longer fits on {node.name}: {fit}")
        return fit

    def _reserve(self, offer: _Offer, node: Node, fit: Fit) -> None:
        uid, demand = offer.pod.uid, offer.pod.demand
        assert isinstance(demand, Demand)
        choice = write_choice(fit.choice, uid) if fit.choice.grants else ""
        node.reserve(uid, Arrival(demand, choice), fit)
        offer.reserved, offer.revision = node, node.revision

    def _release(self, offer: _Offer) -> None:
        node, offer.reserved = offer.reserved, None
        if node:
            self._leave(node, offer.pod.uid)

    def _leave(self, node: Node, uid: str) -> None:
        node.leave(uid)
        if uid in node.gone:
            self._departures[node.name] = self._clock()
        self._changed.add(node.name)

    def _settle(self, uid: str, home: str) -> None:
        """End a pod's wait, as it is bound to `home` or has ended."""
        self.waiting.pop(uid, None)
        self._nominate(uid, None)
        offer = self._offers.pop(uid, None)
        if offer and offer.reserved and offer.reserved.name != home:
            self._release(offer)

    def _nominate(self, uid: str, nomination: _Nomination | None) -> None:
        if before := self._nominations.pop(uid, None):
            self._changed.add(before.pod.nominated)
        if nomination:
            self._nominations[uid] = nomination


class _Nodes(dict[str, Node]):
    def __missing__(self, name: str) -> Node:
        return self.setdefault(name, Node(name))


@lru_cache(16)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """Return an equal set that is already in use, since replicas wait for the same nodes."""
    return names
