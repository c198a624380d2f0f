"""containerd's NRI socket: it admits a plugin at any time, and delivers events to it."""

from __future__ import annotations

import re
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from nri_plugin.allocation.runtimes import CONTAINERD
from nri_plugin.nri.framing import MAX_BODY
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.simulation.link import UNIMPLEMENTED, Dropped, Exchange, Link

REGISTRATION_TIMEOUT_S = 5.0
REQUEST_TIMEOUT_S = 2.0


class NriEvent(IntEnum):
    """Named as the methods that carry them."""

    RunPodSandbox = 1
    StopPodSandbox = 2
    RemovePodSandbox = 3
    CreateContainer = 4
    PostCreateContainer = 5
    StartContainer = 6
    PostStartContainer = 7
    UpdateContainer = 8
    PostUpdateContainer = 9
    StopContainer = 10
    RemoveContainer = 11
    UpdatePodSandbox = 12
    PostUpdatePodSandbox = 13


_CRI_O_SPEAKS_AS = (2, 2, 0)
"""CRI-O 1.35 and 1.36 have the NRI of containerd 2.2."""
_ALWAYS_METHODS = {
    NriEvent.CreateContainer,
    NriEvent.UpdateContainer,
    NriEvent.StopContainer,
    NriEvent.UpdatePodSandbox,
}


class Call(NamedTuple):
    event: NriEvent
    message: nri.Event


class Refused(Exception):
    """A call to the runtime has failed, with the message that kubelet would show."""


class Contents(Protocol):
    def listing(self) -> tuple[list[nri.PodSandbox], list[nri.Container]]: ...
    def apply(self, update: nri.ContainerUpdate) -> None: ...


class PluginPort:
    """Serves one plugin. Its next connection replaces the last."""

    def __init__(self, path: Path, version: str, contents: Contents, name: str) -> None:
        self.path, self.name = path, name
        self.version = version
        self.release = tuple(map(int, re.findall(r"\d+", version)[:3]))
        """The release of containerd whose NRI it speaks."""
        if name != CONTAINERD.name:
            self.release = _CRI_O_SPEAKS_AS
        self.request_timeout = REQUEST_TIMEOUT_S
        """For connections made from now on."""
        self.synchronize_part_bytes = MAX_BODY - 1024
        self.observers: list[Callable[[str, Exchange], None]] = []
        """Called after each reply and before it takes effect, with the event's name."""
        self.sessions = 0
        """How often a plugin has been synchronized."""
        self.drops: deque[str] = deque(maxlen=100)
        """Why the latest connections ended."""
        self._contents = contents
        self._link: Link | None = None
        self._subscription = 0
        self._per_event_methods = False
        self._lock = threading.Lock()
        self._nobody_waiting = threading.Event()
        self._nobody_waiting.set()
        self.open()

    def open(self) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.path))
        self._listener.listen()
        self._acceptor = threading.Thread(target=self._accept, name="nri-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Go away as containerd does when it stops. `open` brings the socket back."""
        if self._acceptor.is_alive():
            self.path.unlink(missing_ok=True)
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._listener.close()
            self.disconnect()

    def disconnect(self) -> None:
        with self.turn():
            self._drop("the runtime hung up")

    @property
    def connected(self) -> bool:
        """Whether a plugin is synchronized, and its updates are applied."""
        with self.turn():
            if self._link and self._link.hung_up:
                self._drop("it hung up")
            return self._link is not None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep plugins from joining. One that is already waiting goes first. Does not nest."""
        self._nobody_waiting.wait()
        with self._lock:
            yield

    def send(self, call: Call) -> bytes:
        """Within a `turn`, return the reply. It is empty if the plugin is absent or too slow."""
        event, message = call
        if not self._link or not self._subscription >> (event - 1) & 1:
            return b""
        try:
            exchange = self._send(self._link, event, message)
        except (Dropped, DecodeError) as reason:
            self._drop(f"{event.name}: {reason}")
            return b""
        return self._reply(event.name, exchange)

    def _send(self, link: Link, event: NriEvent, message: nri.Event) -> Exchange:
        if event in _ALWAYS_METHODS:
            return link.call(event.name, message.SerializeToString())
        if self._per_event_methods:
            exchange = link.call(event.name, message.SerializeToString())
            if exchange.response.status.code != UNIMPLEMENTED:
                return exchange
            self._per_event_methods = False
        container = message.container if message.HasField("container") else None
        change = nri.StateChangeEvent(event=event, pod=message.pod, container=container)
        return link.call("StateChange", change.SerializeToString())

    def _reply(self, name: str, exchange: Exchange) -> bytes:
        for observer in self.observers:
            observer(name, exchange)
        if exchange.response.status.code:
            raise Refused(exchange.response.status.message)
        return exchange.response.payload

    def _drop(self, reason: str) -> None:
        if self._link:
            self._link.close()
            self._link = None
            self.drops.append(reason)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            link = Link(connection, self.request_timeout)
            try:
                self._register(link)
            except (Dropped, Refused, DecodeError) as reason:
                link.close()
                self.drops.append(f"joining: {reason}")
            finally:
                self._nobody_waiting.set()

    def _register(self, link: Link) -> None:
        plugin = nri.RegisterPluginRequest.FromString(
            link.accept_registration(REGISTRATION_TIMEOUT_S)
        )
        if not re.fullmatch(r"[0-9]{2}-[\w.+-]+", f"{plugin.plugin_idx}-{plugin.plugin_name}"):
            raise Dropped("its name or index is not valid")
        subscription = self._configure(link)
        self._nobody_waiting.clear()
        with self._lock:
            self._drop("it connected again")
            for update in self._synchronize(link).update:
                self._contents.apply(update)
            self._link, self._subscription = link, subscription
            self._per_event_methods = self.release >= (2, 3)
            self.sessions += 1

    def _configure(self, link: Link) -> int:
        request = nri.ConfigureRequest(runtime_name=self.name, runtime_version=self.version)
        if self.release >= (1, 7, 26):
            request.registration_timeout = int(REGISTRATION_TIMEOUT_S * 1000)
            request.request_timeout = int(self.request_timeout * 1000)
        reply = self._reply("Configure", link.call("Configure", request.SerializeToString()))
        events = nri.ConfigureResponse.FromString(reply).events
        known = 0x3FFF if self.release >= (2, 2) else 0x7FF
        if events & ~known:
            raise Dropped(f"it subscribed to unknown events ({events:#x})")
        return events or known

    def _synchronize(self, link: Link) -> nri.SynchronizeResponse:
        parts = self._parts()
        time_left = self.request_timeout  # One limit covers the whole series.
        for part in parts:
            part.more = part is not parts[-1]
            exchange = link.call("Synchronize", part.SerializeToString())
            reply = nri.SynchronizeResponse.FromString(self._reply("Synchronize", exchange))
            if part.more and (reply.update or not reply.more):
                raise Dropped("it took a part of Synchronize for the whole")
            time_left -= exchange.seconds
            if time_left < 0:
                raise Dropped("it did not answer in time")
        return reply

    def _parts(self) -> list[nri.SynchronizeRequest]:
        pods, containers = self._contents.listing()
        parts, size = [nri.SynchronizeRequest()], 0
        items: list[nri.PodSandbox | nri.Container] = [*pods, *containers]
        for item in items:
            needed = item.ByteSize() + 4  # With its tag and length.
            if size and size + needed > self.synchronize_part_bytes and self.release >= (1, 7, 26):
                parts.append(nri.SynchronizeRequest())
                size = 0
            size += needed
            if isinstance(item, nri.PodSandbox):
                parts[-1].pods.append(item)
            else:
                parts[-1].containers.append(item)
        return parts
