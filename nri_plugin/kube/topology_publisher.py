"""Keeps the node's NodeResourceTopology in line with the books, unless another program has it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from nri_plugin.allocation.near import Ports
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.published import PREFIX
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.mode import Mode
from nri_plugin.kube import FIELD_MANAGER
from nri_plugin.kube.agenda import Agenda
from nri_plugin.kube.api import Api, ApiFailure, Resource
from nri_plugin.kube.choice_follower import ChoiceFollower
from nri_plugin.kube.fingerprint import pods_fingerprint
from nri_plugin.kube.pods import Pods
from nri_plugin.kube.topology_object import TOPOLOGIES, topology_object

SETTLE_S = 0.3
"""From a change to its write, so that a burst costs few."""
RECHECK_S = 10.0
"""How often to look for what no step tells of: a lost runtime, or a Burstable pod's huge pages."""
SURVEY_S = 60.0
"""How often the host's interfaces and PCI buses are listed."""

_PUBLISHING, _CLAIMING = "publishing the topology", "taking charge of the topology"
_CONTENT = ("attributes", "zones")
_KEY = ""


class _Manager(msgspec.Struct):
    manager: str = ""
    fields: dict[str, msgspec.Raw] = msgspec.field(name="fieldsV1", default_factory=dict)


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str
    resource_version: str
    managed_fields: tuple[_Manager, ...] = ()


class _Stored(msgspec.Struct):
    """The object as the server has it."""

    metadata: _Metadata
    attributes: list[dict[str, str]] = []
    zones: list[Any] = []

    @property
    def content(self) -> dict[str, Any]:
        return {"attributes": self.attributes, "zones": self.zones}

    @property
    def foreign_attributes(self) -> list[dict[str, str]]:
        return [each for each in self.attributes if not each["name"].startswith(PREFIX)]

    @property
    def rival(self) -> str:
        """The other program that writes it, if one does. Some leave our attributes in place."""
        for each in self.metadata.managed_fields:
            if each.manager != FIELD_MANAGER and any(f"f:{k}" in each.fields for k in _CONTENT):
                return repr(each.manager)
        return "another program" if self.foreign_attributes == self.attributes else ""


class _Node(msgspec.Struct):
    metadata: _Metadata


_read = msgspec.json.Decoder(_Stored).decode
_WATCHED = Resource(TOPOLOGIES, _read)


class TopologyPublisher:
    """Publishes the node's room. While it runs, the node follows the choices made from that."""

    def __init__(
        self, engine: Engine, pods: Pods, api: Api, survey: Callable[[], Awaitable[Ports]]
    ) -> None:
        self._engine, self._pods, self._api = engine, pods, api
        self._agenda = Agenda("the node's topology", self._publish)
        self._survey, self._surveyed = survey, -math.inf
        self._ports: Ports = {}
        self._listed = False
        self._stored: _Stored | None = None
        self._sent: dict[str, Any] | None = None
        self._era: tuple[object, ...] = ()
        self._choices = ChoiceFollower(engine, pods)
        engine.subscribe(self._note_step)
        pods.on_news(self._soon)

    async def run(self) -> None:
        selector = f"metadata.name={self._api.node_name}"
        self._set_running(True)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._agenda.run())
                await self._api.watch(_WATCHED, selector, self._note_list, self._note_change)
        finally:
            self._set_running(False)

    def _set_running(self, running: bool) -> None:
        self._listed = self._api.health.topology_published = False
        self._choices.turn(on=running)

    def _soon(self) -> None:
        self._agenda.add(_KEY, SETTLE_S)

    def _note_step(self, outcome: Outcome) -> None:
        engine, before = self._engine, self._era
        self._era = engine.mode, engine.books, engine.books.rules, engine.books.usable
        if outcome.records or outcome.events or outcome.ended or self._era != before:
            self._soon()

    def _note_list(self, found: dict[str, _Stored]) -> None:
        self._listed, self._stored = True, next(iter(found.values()), None)
        self._soon()

    def _note_change(self, _: str, stored: _Stored | None) -> None:
        self._stored = stored
        # A second daemon with our nodeName is answered only at the recheck, or the two would race.
        if not stored or stored.rival or stored.content == self._sent:
            self._soon()

    async def _publish(self, _: str) -> None:
        self._agenda.add(_KEY, RECHECK_S)
        if time.monotonic() > self._surveyed + SURVEY_S:
            self._ports, self._surveyed = await self._survey(), time.monotonic()
        engine, api, stored = self._engine, self._api, self._stored
        if not (self._listed and self._pods.synced) or engine.mode is Mode.STARTING:
            return
        if stored and stored.rival:
            api.health.topology_published = False
            api.failed(
                _CLAIMING,
                f"{stored.rival} writes this node's NodeResourceTopology; turn publishTopology "
                "off, or stop that publisher and delete the object",
            )
            await _take_back_attributes(api, stored)
            return
        api.succeeded(_CLAIMING)
        fingerprint = pods_fingerprint(self._pods.past_pending())
        body = topology_object(engine.books, engine.mode, api.node_name, fingerprint, self._ports)
        content = {key: body[key] for key in _CONTENT}
        if not stored or stored.content != content:
            self._sent = content
            try:
                written = await (_patch(api, stored, content) if stored else self._create(body))
            except ApiFailure:
                api.health.topology_published = False
                raise
            api.health.topology_writes += 1
            if self._stored is stored:  # The watch may be slow to show it.
                self._stored = _read(written)
        api.health.topology_published = True

    async def _create(self, body: dict[str, Any]) -> bytes:
        """Create the object as its Node's dependent, so that it goes when that does."""
        api, name = self._api, self._api.node_name
        node = await api.request(_PUBLISHING, "GET", f"/api/v1/nodes/{name}")
        uid = msgspec.json.decode(node, type=_Node).metadata.uid
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
        body["metadata"]["ownerReferences"] = [owner]
        return await api.request(_PUBLISHING, "POST", TOPOLOGIES, body)


async def withdraw(api: Api) -> None:
    """Remove what we have published, so that nobody plans by it. Raises ApiFailure."""
    path = f"{TOPOLOGIES}/{api.node_name}"
    try:
        stored = _read(await api.request(_PUBLISHING, "GET", path))
        if stored.rival:
            await _take_back_attributes(api, stored)
        else:
            version = {"resourceVersion": stored.metadata.resource_version}
            await api.request(_PUBLISHING, "DELETE", path, {"preconditions": version})
    except ApiFailure as failure:
        if failure.status != 404:
            raise


async def _take_back_attributes(api: Api, stored: _Stored) -> None:
    if stored.foreign_attributes != stored.attributes:
        await _patch(api, stored, {"attributes": stored.foreign_attributes})


async def _patch(api: Api, stored: _Stored, content: dict[str, Any]) -> bytes:
    """Change the object, unless somebody else has since we saw it."""
    version = {"metadata": {"resourceVersion": stored.metadata.resource_version}}
    return await api.request(
        _PUBLISHING, "PATCH", f"{TOPOLOGIES}/{api.node_name}", version | content
    )
