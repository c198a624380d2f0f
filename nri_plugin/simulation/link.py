"""The runtime's end of one plugin's connection."""

from __future__ import annotations

import itertools
import select
import socket
import struct
import time
from collections import deque
from typing import NamedTuple

from nri_plugin.nri import framing
from nri_plugin.protos import ttrpc_pb2 as ttrpc

UNIMPLEMENTED = 12
_MUX = struct.Struct(">II")


class Dropped(Exception):
    """The connection is over. The message says why."""


class Exchange(NamedTuple):
    """One call to the plugin."""

    method: str
    request: bytes
    response: ttrpc.Response
    seconds: float
    """From the first byte sent to the last one received, with no encoding or decoding in it."""


class Link:
    """The runtime's end of one connection to a plugin."""

    def __init__(self, connection: socket.socket, request_timeout: float) -> None:
        self._socket = connection
        self._request_timeout = request_timeout
        self._streams = itertools.count(1, 2)
        self._unread = bytearray()
        self._decoder = framing.Decoder()
        self._frames: deque[framing.Frame] = deque()
        self._received_at = 0.0

    def close(self) -> None:
        self._socket.close()

    @property
    def hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        return bool(poll.poll(0))

    def accept_registration(self, timeout: float) -> bytes:
        """Wait for RegisterPlugin, answer it, and return its request."""
        self._limit_waits(timeout)
        frame = self._next_frame()
        request = ttrpc.Request.FromString(frame.body)
        if (frame.channel, request.service, request.method) != (
            framing.RUNTIME_CHANNEL,
            framing.RUNTIME_SERVICE,
            "RegisterPlugin",
        ):
            raise Dropped(f"its first call was {request.method!r}, not RegisterPlugin")
        self._answer(frame, ttrpc.Response())
        self._limit_waits(self._request_timeout)
        return request.payload

    def call(self, method: str, request: bytes) -> Exchange:
        stream = next(self._streams)
        envelope = ttrpc.Request(
            service=framing.PLUGIN_SERVICE,
            method=method,
            payload=request,
            timeout_nano=int(self._request_timeout * 1e9),
        )
        wire = framing.encode(
            framing.PLUGIN_CHANNEL, stream, framing.REQUEST, envelope.SerializeToString()
        )
        sent_at = time.perf_counter()
        self._send(wire)
        while (frame := self._next_frame()).channel != framing.PLUGIN_CHANNEL:
            # A real runtime can deadlock on UpdateContainers, so a plugin must not count on it.
            self._answer(frame, ttrpc.Response(status=ttrpc.Status(code=UNIMPLEMENTED)))
        seconds = self._received_at - sent_at
        if seconds > self._request_timeout:
            raise Dropped("it did not answer in time")
        if (frame.stream, frame.kind) != (stream, framing.RESPONSE):
            raise Dropped(f"it answered request {stream} on stream {frame.stream}")
        return Exchange(method, request, ttrpc.Response.FromString(frame.body), seconds)

    def _limit_waits(self, seconds: float) -> None:
        # The kernel's own time limit adds no system call to a round trip. Python's would.
        limit = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, limit)

    def _answer(self, call: framing.Frame, response: ttrpc.Response) -> None:
        body = response.SerializeToString()
        self._send(framing.encode(call.channel, call.stream, framing.RESPONSE, body))

    def _send(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except BlockingIOError:
            raise Dropped("it did not answer in time") from None
        except ConnectionError:
            raise Dropped("it hung up") from None

    def _next_frame(self) -> framing.Frame:
        while not self._frames:
            self._fill(_MUX.size)
            _, length = _MUX.unpack_from(self._unread)
            if length > framing.MAX_SENT_PAYLOAD:
                raise Dropped(f"it sent a mux payload of {length} bytes")
            end = _MUX.size + length
            self._fill(end)
            try:
                self._frames += self._decoder.feed(bytes(self._unread[:end]))
            except framing.FramingError as error:
                raise Dropped(str(error)) from None
            del self._unread[:end]
        return self._frames.popleft()

    def _fill(self, size: int) -> None:
        while len(self._unread) < size:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                raise Dropped("it did not answer in time") from None
            except ConnectionError:
                data = b""
            self._received_at = time.perf_counter()
            if not data:
                raise Dropped("it hung up")
            self._unread += data
