"""This node's pods, kept up to date from the API server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from nri_plugin.allocation.shape import PodShape
from nri_plugin.kube.api import Api, Resource
from nri_plugin.kube.known_pod import KnownPod, Sighting, is_static, read_sighting

PODS = Resource("/api/v1/pods", read_sighting)

_MOST_GIVEN_UP = 1000
_RECENT_S = 15 * 60


class Pods:
    """Watches the node's pods, and answers for them by the uid that NRI shows.

    While the server is away, what it last said still holds.
    """

    def __init__(self, api: Api) -> None:
        self.synced = False
        """Whether the pods have been listed at least once."""
        self._api = api
        self._known: dict[str, KnownPod] = {}
        self._sightings: dict[str, Sighting] = {}
        """By the API's uid."""
        self._subscribers: list[Callable[[str], None]] = []
        self._listeners: list[Callable[[], None]] = []
        self._given_up: dict[str, None] = {}
        """The latest uids that are not worth a wait, oldest first."""
        self._lagging = False
        """A wait was in vain, and the server has said nothing since."""
        self._news = asyncio.Event()

    @property
    def known(self) -> Mapping[str, KnownPod]:
        return self._known

    def subscribe(self, callback: Callable[[str], None]) -> None:
        """Have `callback` told the uid of each pod that comes into `known`, changes, or goes."""
        self._subscribers.append(callback)

    def on_news(self, callback: Callable[[], None]) -> None:
        """Have `callback` called whenever the server has told of any pod, known or not."""
        self._listeners.append(callback)

    def past_pending(self) -> list[tuple[str, str]]:
        """List the namespace and name of every pod that is no longer pending, finished or not."""
        return [each.past_pending for each in self._sightings.values() if each.past_pending]

    async def run(self) -> None:
        await self._api.ready()
        selector = f"spec.nodeName={self._api.node_name}"
        await self._api.watch(PODS, selector, self._listed, self._changed)

    async def shape(self, uid: str, within: float) -> PodShape | None:
        """Return the pod's present shape, or None if it is not known within so many seconds."""
        # A mirror pod may be out of date, and anyone can make one.
        if is_static(uid):
            return None
        if within > 0 and uid not in self._sightings and uid not in self._given_up:
            await self._wait_for(uid, within)
        pod = self._known.get(uid)
        return pod.shape if pod else None

    async def _wait_for(self, uid: str, within: float) -> None:
        if not (self._lagging or self._api.cannot_watch(PODS)):
            with suppress(TimeoutError):
                async with asyncio.timeout(within):
                    while uid not in self._sightings:
                        await self._news.wait()
            self._lagging = uid not in self._sightings
        if uid not in self._sightings and uid not in self._given_up:
            self._count_late()
            self._give_up(uid)

    def _count_late(self) -> None:
        health = self._api.health
        health.late_pods += 1
        health.recently_late_pods += 1

        def forget() -> None:
            health.recently_late_pods -= 1

        asyncio.get_running_loop().call_later(_RECENT_S, forget)

    def _give_up(self, uid: str) -> None:
        self._given_up[uid] = None
        if len(self._given_up) > _MOST_GIVEN_UP:
            del self._given_up[next(iter(self._given_up))]

    def _listed(self, sightings: dict[str, Sighting]) -> None:
        before, self._sightings, self.synced = self._sightings, sightings, True
        self._update({each.uid for each in (*before.values(), *sightings.values())})

    def _changed(self, api_uid: str, sighting: Sighting | None) -> None:
        before = self._sightings.get(api_uid)
        if sighting:
            self._sightings[api_uid] = sighting
        elif self._sightings.pop(api_uid, None):
            self._give_up(api_uid)
        self._update({each.uid for each in (before, sighting) if each})

    def _update(self, uids: Iterable[str]) -> None:
        changed = [uid for uid in uids if self._refresh(uid)]
        self._lagging = False
        self._news.set()
        self._news.clear()
        for uid in changed:
            for callback in self._subscribers:
                callback(uid)
        for listener in self._listeners:
            listener()

    def _refresh(self, uid: str) -> bool:
        """Bring one entry of `known` up to date, and return whether it changed."""
        candidates = self._sightings.values() if is_static(uid) else [self._sightings.get(uid)]
        pod = next((each.pod for each in candidates if each and each.uid == uid), None)
        before = self._known.pop(uid, None)
        if pod:
            self._known[uid] = pod
        return pod != before
