"""Routes one connection's calls to the handlers, whichever way the runtime sends them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple, Protocol

from nri_plugin.allocation.workload import ContainerSpec, PodSpec
from nri_plugin.nri import messages
from nri_plugin.nri.listing import MAX_BYTES, Listing
from nri_plugin.protos import nri_pb2

NAME = "nri-cpuset"

EventMessage = nri_pb2.Event | nri_pb2.StateChangeEvent

_WITH_METHODS = frozenset(messages.EVENTS.values())


class Code(IntEnum):
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13


class CallError(Exception):
    """Fails one call. kubelet shows the message on the pod."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Service(Protocol):
    """What answers the runtime. Each reply is an encoded message."""

    def configure(self, request: nri_pb2.ConfigureRequest) -> None: ...

    async def synchronize(
        self, sandboxes: dict[str, PodSpec], containers: list[ContainerSpec]
    ) -> bytes: ...

    async def handle(self, name: str, event: EventMessage) -> bytes:
        """Answer one of `messages.EVENTS`."""

    def disconnected(self) -> None: ...


class Route(NamedTuple):
    name: str
    """The event's name, also where it came inside a `StateChange`."""
    answer: Callable[[], Awaitable[bytes]]


class Dispatcher:
    """Decodes calls, and puts together a Synchronize that comes in parts."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._listing = Listing()
        self.synchronized = False
        """Whether the last part of a Synchronize has been answered."""

    def route(self, method: str, payload: bytes) -> Route:
        """Raises CallError for an unknown method, and DecodeError for a garbled request."""
        if method in _WITH_METHODS:
            event = nri_pb2.Event.FromString(payload)
            return Route(method, partial(self._service.handle, method, event))
        if method == "StateChange":
            change = nri_pb2.StateChangeEvent.FromString(payload)
            if name := messages.EVENTS.get(change.event):
                return Route(name, partial(self._service.handle, name, change))
        elif method == "Synchronize":
            return Route(method, partial(self._synchronize, payload))
        elif method == "Configure":
            return Route(method, partial(self._configure, payload))
        elif method not in ("PostCreateContainer", "Shutdown"):
            raise CallError(Code.UNIMPLEMENTED, f"unknown method {method[:100]!r}")
        return Route(method, _nothing)

    async def _configure(self, payload: bytes) -> bytes:
        self._service.configure(nri_pb2.ConfigureRequest.FromString(payload))
        return messages.SUBSCRIPTION

    async def _synchronize(self, payload: bytes) -> bytes:
        if self._listing.size + len(payload) > MAX_BYTES:
            raise CallError(Code.RESOURCE_EXHAUSTED, f"{NAME}: Synchronize is larger than 1 GiB")
        if not self._listing.add(payload):
            return messages.MORE
        listing, self._listing = self._listing, Listing()
        reply = await self._service.synchronize(listing.sandboxes, listing.containers())
        self.synchronized = True
        return reply


async def _nothing() -> bytes:
    return b""
