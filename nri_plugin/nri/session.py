"""The connection to the runtime: register, answer its calls, and come back when it ends."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from google.protobuf.message import DecodeError

from nri_plugin.errors import Trouble
from nri_plugin.nri import framing
from nri_plugin.nri.dispatch import NAME, CallError, Code, Dispatcher, Service
from nri_plugin.protos import nri_pb2, ttrpc_pb2

INDEX = "10"

_RETRY_S = 0.1
_LONGEST_RETRY_S = 5.0
_MAX_UNSENT = 16 << 20

log = logging.getLogger(__name__)

Observer = Callable[[str, float], None]
"""Is told the name of each answered call, and the seconds it took."""


class Session:
    """Keeps one connection to the runtime open, with back-off while that keeps failing."""

    def __init__(self, socket: Path, service: Service, observe: Observer) -> None:
        self._socket, self._service, self._observe = socket, service, observe
        self._connection: _Connection | None = None

    async def run(self) -> None:
        loop, absent, failures = asyncio.get_running_loop(), Trouble(), 0
        while True:
            try:
                _, connection = await loop.create_unix_connection(
                    lambda: _Connection(self._service, self._observe), str(self._socket)
                )
            except OSError as error:
                if absent.begins(complaint := error.strerror or str(error)):
                    hint = "is containerd running, with NRI enabled?"
                    log.warning(
                        "waiting for the runtime at %s (%s): %s", self._socket, complaint, hint
                    )
                await asyncio.sleep(_RETRY_S)
                continue
            self._connection = connection
            absent.ends()
            try:
                log.warning("disconnected from the runtime: %s", await connection.ended)
            finally:
                connection.hang_up("shutting down")
                self._service.disconnected()
            # Containers start unpinned while we are away, so wait only if it keeps failing.
            failures = 0 if connection.dispatcher.synchronized else failures + 1
            await asyncio.sleep(
                min(_RETRY_S * 2 ** min(failures, 8), _LONGEST_RETRY_S) if failures else 0.01
            )

    def reconnect(self, why: str) -> None:
        """Hang up, which is the only safe way to get a fresh Synchronize."""
        if self._connection:
            self._connection.hang_up(why)

    def idle_for(self, seconds: float) -> bool:
        connection = self._connection
        if connection is None or connection.tasks:
            return False
        return time.perf_counter() - connection.last_call >= seconds


class _Connection(asyncio.BufferedProtocol):
    """Registers with the runtime, and answers each of its calls in a task."""

    def __init__(self, service: Service, observe: Observer) -> None:
        self.dispatcher, self._observe = Dispatcher(service), observe
        self._buffer = memoryview(bytearray(64 << 10))
        self._decoder = framing.Decoder()
        self.tasks: set[asyncio.Task[None]] = set()
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.last_call = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT)
        payload = nri_pb2.RegisterPluginRequest(plugin_name=NAME, plugin_idx=INDEX)
        request = ttrpc_pb2.Request(
            service=framing.RUNTIME_SERVICE,
            method="RegisterPlugin",
            payload=payload.SerializeToString(),
        )
        body = request.SerializeToString()
        self._transport.write(framing.encode(framing.RUNTIME_CHANNEL, 1, framing.REQUEST, body))

    def connection_lost(self, exc: Exception | None) -> None:
        self.hang_up(str(exc) if exc else "it closed the connection")

    def pause_writing(self) -> None:
        self.hang_up("it does not read our replies")

    def hang_up(self, why: str) -> None:
        if not self.ended.done():
            self.ended.set_result(why)
        self._transport.abort()
        for task in self.tasks:
            task.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.last_call = time.perf_counter()
        try:
            for channel, stream, kind, body in self._decoder.feed(self._buffer[:nbytes]):
                if channel == framing.PLUGIN_CHANNEL and kind == framing.REQUEST:
                    self._start_answer(stream, ttrpc_pb2.Request.FromString(body))
                elif channel == framing.RUNTIME_CHANNEL and kind == framing.RESPONSE:
                    status = ttrpc_pb2.Response.FromString(body).status
                    if status.code:
                        self.hang_up(f"it refused our registration: {status.message!r}")
        except (framing.FramingError, DecodeError) as error:
            self.hang_up(f"it broke the protocol: {error}")

    def _start_answer(self, stream: int, request: ttrpc_pb2.Request) -> None:
        # Tasks start in the order in which they are made, so the books see calls in order.
        task = asyncio.create_task(self._answer(stream, request, self.last_call))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _answer(self, stream: int, request: ttrpc_pb2.Request, began: float) -> None:
        name = "unknown"
        try:
            if request.service != framing.PLUGIN_SERVICE:
                raise CallError(Code.UNIMPLEMENTED, f"unknown service {request.service[:100]!r}")
            name, answer = self.dispatcher.route(request.method, request.payload)
            response = ttrpc_pb2.Response(payload=await answer())
        except Exception as error:
            response = ttrpc_pb2.Response(status=_status_of(name, error))
        body = response.SerializeToString()
        self._transport.write(
            framing.encode(framing.PLUGIN_CHANNEL, stream, framing.RESPONSE, body)
        )
        self._observe(name, time.perf_counter() - began)


def _status_of(name: str, error: Exception) -> ttrpc_pb2.Status:
    if isinstance(error, CallError):
        code, message = error.code, str(error)
    elif isinstance(error, DecodeError):
        code, message = Code.INVALID_ARGUMENT, f"{NAME}: cannot decode the request: {error}"
    else:
        log.error("%s failed", name, exc_info=error)
        code, message = Code.INTERNAL, f"{NAME}: internal error: {error!r}"
    return ttrpc_pb2.Status(code=code, message=message)
