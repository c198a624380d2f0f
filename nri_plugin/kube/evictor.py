"""Deletes pods that stay refused for lack of room, so that their controllers make new ones."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from nri_plugin.allocation.events import ContainerRef, Kind
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.state import Pod, StandingRefusal
from nri_plugin.allocation.whole_pod import plan_pod
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.mode import Mode
from nri_plugin.kube.agenda import Agenda
from nri_plugin.kube.api import Api, ApiFailure
from nri_plugin.kube.known_pod import KnownPod, is_static
from nri_plugin.kube.notes import MAX_MESSAGE, Note, Series
from nri_plugin.kube.pods import Pods
from nri_plugin.kube.writer import Writer
from nri_plugin.placement.refusals import is_lack_of_room

REPLACING = {("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("batch", "Job")}
"""The controllers whose next pod may go to another node, by API group and kind."""
SHORTEST_GAP_S, LONGEST_GAP_S = 5.0, 3600.0
"""Between two evictions for one owner. The gap starts at `evictRefusedAfter`, and doubles."""
PAUSE_S = 0.2
"""Between any two evictions."""
REASON = "EvictedForCPUs"

_EVICTING = "evicting pods"

log = logging.getLogger(__name__)


class BackOff:
    """Says how long each owner's next eviction has to wait. An owner left in peace is forgotten."""

    def __init__(self) -> None:
        self._latest: dict[str, _Eviction] = {}

    def wait(self, owner: str, now: float) -> float:
        latest = self._latest.get(owner)
        return max(latest.time + latest.gap - now, 0) if latest else 0

    def note(self, owner: str, now: float, after: float) -> None:
        longest = max(LONGEST_GAP_S, after)
        self._latest = {k: it for k, it in self._latest.items() if now - it.time < it.gap + longest}
        latest = self._latest.get(owner)
        gap = min(2 * latest.gap, longest) if latest else max(after, SHORTEST_GAP_S)
        self._latest[owner] = _Eviction(now, gap)


class _Eviction(NamedTuple):
    time: float
    gap: float


class _Due(NamedTuple):
    pod: Pod
    known: KnownPod
    refusal: StandingRefusal
    """Its oldest."""


class Evictor:
    """Acts on `evictRefusedAfter`. It judges a pod by the books, and by its object read afresh."""

    def __init__(self, engine: Engine, pods: Pods, api: Api, writer: Writer) -> None:
        self._engine, self._pods, self._api, self._writer = engine, pods, api, writer
        self._agenda, self._back_off = Agenda("evictions", self._consider), BackOff()
        self._owners: WeakKeyDictionary[Pod, str] = WeakKeyDictionary()
        """The owner of each pod that has been looked up, or "" if the pod may never be evicted."""
        engine.subscribe(self._note_step)

    async def run(self) -> None:
        await self._agenda.run()

    def _note_step(self, outcome: Outcome) -> None:
        # kubelet asks again and again, so a new setting or a late spec finds every pod.
        for event in outcome.events if self._engine.config.evict_refused_after else ():
            if event.kind is Kind.REFUSED and isinstance(event.subject, ContainerRef):
                self._agenda.add(event.subject.uid)

    async def _consider(self, uid: str) -> None:
        if not (due := self._due(uid)):
            return
        pod, known, _ = due
        # A list needs no right beyond those of the watch.
        selector = f"spec.nodeName={self._api.node_name},metadata.name={known.name}"
        pods = f"/api/v1/namespaces/{known.namespace}/pods"
        answer = await self._api.request(_EVICTING, "GET", f"{pods}?fieldSelector={selector}")
        found = msgspec.json.decode(answer, type=_Pods).items or []
        if not (fresh := next((each for each in found if each.metadata.uid == uid), None)):
            return
        owner = self._owners[pod] = fresh.owner if fresh.never_ran else ""
        if due := self._due(uid):
            await self._evict(due, fresh.metadata.resource_version, owner)

    def _due(self, uid: str) -> _Due | None:
        """Return the pod and its refusal if, as far as is known, it is to go now."""
        books, after = self._engine.books, self._engine.config.evict_refused_after
        pod, known = books.pods.get(uid), self._pods.known.get(uid)
        if not (after and pod and known and self._engine.mode is Mode.ACTIVE):
            return None
        if pod.claims or known.deleting or is_static(uid) or self._owners.get(pod) == "":
            return None
        refusals = list(pod.refused.values())
        obstacles = [each.obstacle for each in refusals]
        if not (obstacles and all(is_lack_of_room(it.reason, it.advice) for it in obstacles)):
            return None
        refusal, now = min(refusals, key=lambda each: each.since), books.probe.now()
        wait = max(refusal.since + after - now, self._back_off.wait(self._owners.get(pod, ""), now))
        if wait > 0:
            self._agenda.add(uid, wait)
            return None
        # Room may have come since kubelet last asked. Only a refusal knows of the pod's devices.
        just_refused = now - max(each.last for each in refusals) < 1
        if just_refused or plan_pod(books, pod.spec, known.shape, {}).refused:
            return _Due(pod, known, refusal)
        return None

    async def _evict(self, due: _Due, resource_version: str, owner: str) -> None:
        pod, known, refusal = due
        api, engine, uid = self._api, self._engine, pod.spec.uid
        waited = engine.books.probe.now() - refusal.since
        why = f"refused for {waited:.0f} s, past evictRefusedAfter: {refusal.obstacle.problem}"
        why = why[:MAX_MESSAGE]
        await self._writer.mark_disrupted(known, resource_version, REASON, why)
        path = f"/api/v1/namespaces/{known.namespace}/pods/{known.name}"
        if not self._due(uid):
            return
        await api.request(_EVICTING, "DELETE", path, {"preconditions": {"uid": uid}})
        self._back_off.note(owner, engine.books.probe.now(), engine.config.evict_refused_after)
        self._owners[pod] = ""
        api.health.evicted_pods += 1
        log.warning("evicted %r: %r", f"{known.namespace}/{known.name}", why)
        with suppress(ApiFailure):
            now = time.time()
            await self._writer.record(uid, known, Series(Note(REASON, True, why), now, now, 1))
        await asyncio.sleep(PAUSE_S)


class _Owner(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    uid: str
    controller: bool = False


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str
    namespace: str
    resource_version: str
    owner_references: tuple[_Owner, ...] = ()


class _Container(msgspec.Struct, rename="camel"):
    restart_count: int = 0
    state: dict[str, Any] = {}
    last_state: dict[str, Any] = {}


class _Status(msgspec.Struct, rename="camel"):
    phase: str = ""
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()
    ephemeral_container_statuses: tuple[_Container, ...] = ()


class _Pod(msgspec.Struct):
    metadata: _Metadata
    status: _Status

    @property
    def owner(self) -> str:
        """Its controller, if that will replace it."""
        for each in self.metadata.owner_references:
            if each.controller and (each.api_version.partition("/")[0], each.kind) in REPLACING:
                return f"{self.metadata.namespace}/{each.uid}"
        return ""

    @property
    def never_ran(self) -> bool:
        """Whether kubelet has never started a container of it. The books forget at a reboot."""
        status = self.status
        containers = (
            *status.init_container_statuses,
            *status.container_statuses,
            *status.ephemeral_container_statuses,
        )
        return status.phase == "Pending" and not any(
            each.restart_count or each.last_state or each.state.keys() - {"waiting"}
            for each in containers
        )


class _Pods(msgspec.Struct):
    items: list[_Pod] | None = None
