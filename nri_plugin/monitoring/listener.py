"""One request and one answer a connection, with bounds on connections, size and time."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from nri_plugin.pacing import REST_S

MAX_CONNECTIONS = 16
MAX_UNSENT_BYTES = 16 << 20
"""Of all the answers that clients have yet to take. The newest is always kept."""
CLIENT_TIMEOUT_S = 5.0
"""For sending the request, and again for taking the answer."""

_CHUNK_BYTES = 64 << 10
_ACCEPT_RETRY_S = 0.5

log = logging.getLogger(__name__)


class Endpoint(NamedTuple):
    terminator: bytes
    max_bytes: int
    answer: Callable[[bytes, socket.socket], Awaitable[bytes]]


class Listener:
    """Accepts connections on a socket, and gives each request to the endpoint."""

    def __init__(self, listening: socket.socket, endpoint: Endpoint) -> None:
        self._listening, self._endpoint = listening, endpoint
        self._talks: set[asyncio.Task[None]] = set()
        self._idle: list[asyncio.Task[None]] = []
        """Those that wait for their client, longest first."""
        self._unsent: dict[socket.socket, tuple[int, asyncio.Timeout]] = {}
        """The size and the deadline of each answer that is on its way, oldest first."""

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._listening.setblocking(False)
        with self._listening:
            try:
                while True:
                    try:
                        connection, _ = await loop.sock_accept(self._listening)
                    except OSError:  # Out of descriptors, or the client has gone already.
                        await asyncio.sleep(_ACCEPT_RETRY_S)
                        continue
                    self._start_talk(connection)
                    await self._make_room()
            finally:
                for talk in self._talks:
                    talk.cancel()

    def _start_talk(self, connection: socket.socket) -> None:
        talk = asyncio.create_task(self._talk(connection))
        self._talks.add(talk)
        talk.add_done_callback(self._talks.discard)
        talk.add_done_callback(lambda _: connection.close())

    async def _make_room(self) -> None:
        """Drop the idlest clients until the limit holds. A flood waits in the kernel's backlog."""
        await asyncio.sleep(REST_S)
        while len(self._talks) > MAX_CONNECTIONS:
            if self._idle:
                self._idle[0].cancel()
            await asyncio.wait(self._talks, return_when=asyncio.FIRST_COMPLETED)

    async def _talk(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):  # TimeoutError is one.
                async with self._waiting_for_client():
                    request = await self._read(connection)
                await self._send(connection, await self._endpoint.answer(request, connection))
        except Exception:
            log.exception("cannot answer a client")

    async def _send(self, connection: socket.socket, answer: bytes) -> None:
        """Send an answer, and hang up on the slowest readers if theirs take too much room."""
        unsent = self._unsent
        while unsent and len(answer) + sum(size for size, _ in unsent.values()) > MAX_UNSENT_BYTES:
            _, deadline = unsent.pop(next(iter(unsent)))
            if not deadline.expired():
                deadline.reschedule(0)
        try:
            async with self._waiting_for_client() as deadline:
                unsent[connection] = len(answer), deadline
                await asyncio.get_running_loop().sock_sendall(connection, answer)
        finally:
            unsent.pop(connection, None)

    @asynccontextmanager
    async def _waiting_for_client(self) -> AsyncIterator[asyncio.Timeout]:
        talk = asyncio.current_task()
        assert talk
        self._idle.append(talk)
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_S) as deadline:
                yield deadline
        finally:
            self._idle.remove(talk)

    async def _read(self, connection: socket.socket) -> bytes:
        terminator, max_bytes, _ = self._endpoint
        received = bytearray()
        while len(received) <= max_bytes:
            more = await asyncio.get_running_loop().sock_recv(connection, _CHUNK_BYTES)
            if not more:
                break
            received += more
            if 0 <= (end := received.find(terminator)) <= max_bytes:
                return bytes(received[:end])
            # All the clients that drip bytes cost no more than one that works us hard.
            await asyncio.sleep(REST_S * (1 if len(more) == _CHUNK_BYTES else MAX_CONNECTIONS))
        raise ConnectionAbortedError
