"""The way to the Kubernetes API server. lightkube is loaded at the first use, in a thread."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec

from nri_plugin.config.kubeconfig import read_login, service_account_login
from nri_plugin.config.schema import Config
from nri_plugin.engine.health import ApiHealth
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.node_name import node_name
from nri_plugin.pacing import paced

if TYPE_CHECKING:
    from lightkube import AsyncClient

    from nri_plugin.kube.connection import Connection

PAGE = 10
WATCH_S = 25
"""A watch is renewed after one to two times this, before a load balancer cuts it for being idle.

That is also how a silent server is found out.
"""
LONGEST_PAUSE_S = 30.0

_CREDENTIALS = "reading the credentials"
_CREDENTIALS_POLL_S = 1.0
_GONE = 410
_ABOUT_THE_OBJECT = (404, 409, 422)
_STEADY_S = 10.0
_TROUBLE_LASTS_S = 3 * LONGEST_PAUSE_S
"""Whatever still fails has been tried again by then."""

_T = TypeVar("_T")

log = logging.getLogger(__name__)


class ApiFailure(Exception):
    """A request that failed. `status` is its HTTP code, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Resource(Generic[_T]):
    """A kind of object to watch, and what to keep of each."""

    path: str
    """Such as `/api/v1/pods`."""
    read: Callable[[msgspec.Raw], _T | None]
    """Turns an object's JSON into what is kept. None, or a DecodeError, leaves the object out."""
    optional: bool = False
    """Whether a server may lack it. Its list is then empty."""
    page: int = 0
    """How many objects a list asks for at once, if not PAGE."""

    @property
    def watching(self) -> str:
        """The name of its watch among the troubles."""
        return f"watching {self.path.rpartition('/')[2]}"


def back_off(first: float = 0.5, longest: float = LONGEST_PAUSE_S) -> Iterator[float]:
    """Yield the seconds to pause before each retry. They double, and differ from node to node."""
    while True:
        yield random.uniform(first / 2, first)
        first = min(2 * first, longest)


class Api:
    """Lends out a client with the present credentials, and keeps account of what fails."""

    def __init__(self, config: Config, health: ApiHealth | None = None) -> None:
        self.node_name = config.node_name
        """If the config has none, it is known once `ready` returns."""
        self.health = health or ApiHealth()
        self._config = config
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._lapses: dict[str, asyncio.TimerHandle] = {}

    async def ready(self) -> None:
        """Wait until there are credentials. The server is not asked."""
        await self._connect()

    @asynccontextmanager
    async def client(
        self, doing: str = "writing", *, harmless: tuple[int, ...] = _ABOUT_THE_OBJECT
    ) -> AsyncIterator[AsyncClient]:
        """Wait for credentials, and yield a client. A request that fails raises ApiFailure.

        The failure is a trouble under the name `doing`, until a block of that name succeeds.
        One with a `harmless` status is none: by default, one that concerns only its object.
        """
        async with self._using(doing, harmless) as connection:
            yield connection.client

    async def request(self, doing: str, method: str, path: str, body: object = None) -> bytes:
        """Make a request that lightkube has no call for, as `client` would. A PATCH is a merge."""
        async with self._using(doing, harmless=_ABOUT_THE_OBJECT) as connection:
            return await connection.send(method, path, body)

    async def watch(
        self,
        resource: Resource[_T],
        field_selector: str,
        on_list: Callable[[dict[str, _T]], None],
        on_change: Callable[[str, _T | None], None],
    ) -> None:
        """Follow the objects for good, by uid.

        `on_list` gets all of them, at first and after each gap. `on_change` gets one that has
        changed, or None for one that is gone.
        """
        harmless = (_GONE, 404) if resource.optional else (_GONE,)
        version, pauses = "", back_off()
        while True:
            began = time.monotonic()
            try:
                async with self._using(resource.watching, harmless) as connection:
                    if not version:
                        version, found = await list_objects(connection, resource, field_selector)
                        on_list(found)
                        del found
                    seconds = random.randint(WATCH_S, 2 * WATCH_S)
                    query: dict[str, str | int] = {
                        "watch": "true",
                        "allowWatchBookmarks": "true",
                        "fieldSelector": field_selector,
                        "resourceVersion": version,
                        "timeoutSeconds": seconds,
                    }
                    async with connection.lines(resource.path, query, seconds) as lines:
                        self.succeeded(resource.watching)
                        async for line in lines:
                            version = _apply(line, resource, on_change)
                            await asyncio.sleep(0)
            except ApiFailure as failure:
                # A list is also the only cure for a server that was restored from a backup.
                version = ""
                if failure.status == 404 and resource.optional:
                    on_list({})
            if time.monotonic() - began > _STEADY_S:
                pauses = back_off()
                if version:
                    continue
            await asyncio.sleep(next(pauses))

    def cannot_watch(self, resource: Resource[_T]) -> bool:
        """Say whether it is known that no news of `resource` will come for now."""
        return not self.health.troubles.keys().isdisjoint((_CREDENTIALS, resource.watching))

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and not connection.users:
            await connection.close()

    @asynccontextmanager
    async def _using(self, doing: str, harmless: tuple[int, ...]) -> AsyncIterator[Connection]:
        connection = await self._connect()
        from nri_plugin.kube.connection import FAILURES, explain

        connection.users += 1
        try:
            yield connection
        except (ApiFailure, *FAILURES) as error:
            failure = error if isinstance(error, ApiFailure) else ApiFailure(*explain(error))
            if failure.status in harmless:
                self.succeeded(doing)
            else:
                self.failed(doing, str(failure))
            # A certificate that TLS rejects can look like any other broken connection.
            if failure.status in (0, 401, 403) and connection is self._connection:
                self._connection = None
            raise failure from None
        else:
            self.succeeded(doing)
        finally:
            connection.users -= 1
            if not connection.users and connection is not self._connection:
                await connection.close()

    async def _connect(self) -> Connection:
        async with self._connecting:
            while not self._connection:
                try:
                    self._connection = await asyncio.to_thread(self._load)
                except (UserError, OSError) as error:
                    self.failed(_CREDENTIALS, str(error))
                    await asyncio.sleep(_CREDENTIALS_POLL_S)
            self.succeeded(_CREDENTIALS)
            return self._connection

    def _load(self) -> Connection:
        config = self._config
        path = config.kubeconfig
        login = read_login(config.host, path) if isinstance(path, Path) else service_account_login()
        # Only now: before TLS bootstrap, kubelet's flags may not be written either.
        self.node_name = self.node_name or node_name(config)
        from nri_plugin.kube.connection import Connection

        return Connection(login)

    def failed(self, doing: str, why: str) -> None:
        """Count a failure, and keep it as a trouble for as long as it goes on."""
        self.health.failures += 1
        why = " ".join(why[:400].split())
        if self.health.troubles.get(doing) != why:
            log.warning("Kubernetes API, %s: %r; trying again", doing, why)
        self.health.troubles[doing] = why
        if lapse := self._lapses.get(doing):
            lapse.cancel()
        self._lapses[doing] = asyncio.get_running_loop().call_later(
            _TROUBLE_LASTS_S, self.health.troubles.pop, doing, None
        )

    def succeeded(self, doing: str) -> None:
        """End the trouble of this name, if there is one."""
        if self.health.troubles.pop(doing, None) is not None:
            self._lapses.pop(doing).cancel()
            log.info("Kubernetes API, %s: it works now", doing)


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(name="continue", default="")


class _Object(msgspec.Struct):
    metadata: _Metadata


class _Page(_Object):
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


async def list_objects(
    connection: Connection, resource: Resource[_T], field_selector: str
) -> tuple[str, dict[str, _T]]:
    """Return the list's resource version, and what is kept of each object, by uid."""
    found: dict[str, _T] = {}
    query: dict[str, str | int] = {"fieldSelector": field_selector, "limit": resource.page or PAGE}
    while True:
        page = msgspec.json.decode(await connection.get(resource.path, query), type=_Page)
        async for item in paced(page.items or ()):
            if (kept := _read(resource, item)) is not None:
                found[msgspec.json.decode(item, type=_Object).metadata.uid] = kept
        if not page.metadata.next_page:
            return page.metadata.resource_version, found
        query["continue"] = page.metadata.next_page


def _apply(line: bytes, resource: Resource[_T], on_change: Callable[[str, _T | None], None]) -> str:
    """Pass on one event of a watch, and return the resource version that it brings us to."""
    event = msgspec.json.decode(line, type=_Event)
    if event.type == "ERROR":
        status = msgspec.json.decode(event.object, type=_Status)
        raise ApiFailure(status.code, f"{status.code}: {status.message}")
    metadata = msgspec.json.decode(event.object, type=_Object).metadata
    if event.type != "BOOKMARK":
        on_change(metadata.uid, None if event.type == "DELETED" else _read(resource, event.object))
    return metadata.resource_version


def _read(resource: Resource[_T], item: msgspec.Raw) -> _T | None:
    try:
        return resource.read(item)
    except msgspec.DecodeError:
        return None
