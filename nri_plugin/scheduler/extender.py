"""Joins the fleet to the cluster: follows the API, answers kube-scheduler, binds and wakes pods."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote

from nri_plugin.allocation.choice import CHOICE_ANNOTATION
from nri_plugin.errors import UserError
from nri_plugin.kube.api import Api, ApiFailure
from nri_plugin.pacing import paced
from nri_plugin.scheduler.demand import Misfit, worded
from nri_plugin.scheduler.fleet import PUBLISHING_S, Declined, Fleet
from nri_plugin.scheduler.metrics import Metrics
from nri_plugin.scheduler.objects import (
    DEMANDING_PODS,
    MARK,
    NODE_TOPOLOGIES,
    UNFINISHED,
    ClusterPod,
    Topology,
    read_cluster_pod,
)
from nri_plugin.scheduler.protocol import (
    BindArgs,
    BindResult,
    FilterArgs,
    FilterResult,
    PreemptArgs,
    PreemptResult,
)

WAKE_ANNOTATION = "scheduler.nri-cpuset/room-seen"

_BINDS_AT_ONCE = 8
_OPEN_OFFER_S = 0.25
_WAKE_EVERY_S = 0.2
_LOOK_AGAIN_S = 0.02
_RETRY_S = 2.0
_TIDY_EVERY_S = 600.0


class Extender:
    """Answers kube-scheduler. It runs on one loop and the fleet never waits, so needs no lock."""

    def __init__(self, api: Api) -> None:
        self._api, self._fleet = api, Fleet(time.monotonic)
        self.metrics = Metrics(self._fleet, lambda: not self.why_not_ready())
        self._unlisted = {DEMANDING_PODS.path, NODE_TOPOLOGIES.path}
        self._binding = asyncio.Semaphore(_BINDS_AT_ONCE)
        self._open_offers: dict[str, asyncio.Event] = {}
        self._paid_off = 0.0

    async def run(self) -> None:
        def pods_listed(pods: dict[str, ClusterPod]) -> None:
            fleet.set_pods(pods)
            self._unlisted.discard(DEMANDING_PODS.path)

        def topologies_listed(topologies: dict[str, Topology]) -> None:
            fleet.set_topologies(topologies)
            self._unlisted.discard(NODE_TOPOLOGIES.path)

        api, fleet = self._api, self._fleet
        await asyncio.gather(
            api.watch(DEMANDING_PODS, UNFINISHED, pods_listed, fleet.set_pod),
            api.watch(NODE_TOPOLOGIES, "", topologies_listed, fleet.set_topology),
            self._wake_pods(),
            self._tidy(),
        )

    def why_not_ready(self) -> str:
        """Say why the fleet may be out of date, or nothing if it is not."""
        if self._api.cannot_watch(DEMANDING_PODS) or self._api.cannot_watch(NODE_TOPOLOGIES):
            return "; ".join(f"{doing}: {why}" for doing, why in self._api.health.troubles.items())
        return "it is still listing the pods and the topologies" if self._unlisted else ""

    async def filter(self, args: FilterArgs) -> FilterResult:
        if args.node_names is None:
            raise UserError("kube-scheduler's config must have nodeCacheCapable: true")
        pod = read_cluster_pod(args.pod)
        try:
            await self._catch_up(pod)
            await self._let_nodes_publish(pod, args.node_names)
            nodes, misfits = self._fleet.offer(pod, args.node_names)
        except Declined as declined:
            self._count("filter", "error")
            return FilterResult(error=f"{MARK}{declined}")
        if not nodes:
            self._count("filter", "unschedulable")
            return _unschedulable(misfits)
        if self._fleet.is_open(pod.uid):
            self._open_offers[pod.uid] = asyncio.Event()
        self._count("filter", "passed" if nodes is args.node_names else "placed")
        return FilterResult(nodes)

    async def preempt(self, args: PreemptArgs) -> PreemptResult:
        pod = read_cluster_pod(args.pod)
        try:
            await self._catch_up(pod)
        except Declined:
            self._count("preempt", "error")
            return PreemptResult({})
        victims = {name: [one.uid for one in each.pods] for name, each in args.victims.items()}
        worth = self._fleet.worth_preempting(pod, victims)
        self._count("preempt", "allowed" if worth else "vetoed")
        return PreemptResult({name: args.victims[name] for name in worth})

    async def bind(self, args: BindArgs) -> BindResult:
        if open_offer := self._open_offers.pop(args.uid, None):
            open_offer.set()
        try:
            choice = self._fleet.confirm(args.uid, args.node)
        except Declined as declined:
            self._count("bind", "declined")
            return BindResult(f"{MARK}{declined}")
        # The server puts these annotations on the pod together with its node.
        annotations = {CHOICE_ANNOTATION: choice} if choice else None
        binding = {
            "metadata": {"name": args.name, "uid": args.uid, "annotations": annotations},
            "target": {"kind": "Node", "name": args.node},
        }
        try:
            async with self._binding:
                await self._api.request("binding pods", "POST", f"{_path(args)}/binding", binding)
        except ApiFailure as failure:
            # Without an answer it may be bound all the same. The watch or its next try will tell.
            if 400 <= failure.status < 500:
                self._fleet.withdraw(args.uid)
            self._count("bind", "error")
            return BindResult(f"{MARK}{failure}")
        self._count("bind", "bound")
        return BindResult()

    async def _catch_up(self, pod: ClusterPod) -> None:
        """Wait until the fleet can answer for this pod, or raise Declined."""
        if pod.demand is None:
            return
        if why := self.why_not_ready():
            raise Declined(f"the extender is not ready: {why}")
        # The pod before this one was offered several nodes, and its bind says which it took.
        for uid, bound in list(self._open_offers.items()):
            with suppress(TimeoutError):
                await asyncio.wait_for(bound.wait(), _OPEN_OFFER_S)
            self._open_offers.pop(uid, None)

    async def _let_nodes_publish(self, pod: ClusterPod, names: list[str]) -> None:
        """Wait for the gap that a deleted pod leaves, if that suits this one best.

        Its replacement often comes before its node has published the gap, and would break up a
        larger one. All pods wait behind this one, so at most half of the time is spent here.
        """
        began = time.monotonic()
        # Each second of waiting is paid off in two, and PUBLISHING_S may be owed at a time.
        owed = max(self._paid_off - began, 0)
        end, now = began + PUBLISHING_S - owed / 2, began
        while now < end and self._fleet.expects_better(pod, names):
            await asyncio.sleep(_LOOK_AGAIN_S)
            now = time.monotonic()
        self._paid_off = began + owed + 2 * (now - began)

    async def _wake_pods(self) -> None:
        """Touch the waiting pods that now fit: a topology's change does not requeue them."""
        fleet = self._fleet
        while True:
            await asyncio.sleep(_WAKE_EVERY_S)
            if self.why_not_ready() or not (changed := fleet.take_changes()):
                continue
            waiting = [fleet.pods[uid] for uid in fleet.waiting if uid in fleet.pods]
            try:
                async for pod in paced(sorted(waiting, key=lambda pod: -pod.priority)):
                    await self._wake_if_it_fits(pod, changed)
            except ApiFailure:
                fleet.mark_changed(changed)
                await asyncio.sleep(_RETRY_S)

    async def _wake_if_it_fits(self, pod: ClusterPod, changed: set[str]) -> None:
        fleet = self._fleet
        asked = fleet.waiting.get(pod.uid, frozenset())
        async for name in paced(changed if asked is None else changed & asked):
            if pod.uid in fleet.waiting and fleet.fits(pod, name):
                del fleet.waiting[pod.uid]
                try:
                    await self._touch(pod)
                except ApiFailure:
                    fleet.waiting.setdefault(pod.uid, asked)
                    raise
                return

    async def _touch(self, pod: ClusterPod) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        patch = {"metadata": {"uid": pod.uid, "annotations": {WAKE_ANNOTATION: now}}}
        try:
            await self._api.request("waking pods", "PATCH", f"{_path(pod)}/status", patch)
            self.metrics.wakeups.inc()
        except ApiFailure as failure:
            # What concerns only this pod, such as a webhook's veto, must not hold up the others.
            if failure.status not in (400, 403, 404, 409, 422):
                raise

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_EVERY_S)
            self._fleet.tidy()

    def _count(self, verb: str, result: str) -> None:
        self.metrics.answers.labels(verb, result).inc()


def _path(pod: ClusterPod | BindArgs) -> str:
    return f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}"


def _unschedulable(misfits: Mapping[str, Misfit]) -> FilterResult:
    result = FilterResult()
    for name, why in worded(misfits).items():
        lasting = misfits[name].lasting
        failed = result.failed_and_unresolvable_nodes if lasting else result.failed_nodes
        failed[name] = MARK + why
    return result
