"""`/metrics` and `/healthz`."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from nri_plugin.engine.mode import Mode
from nri_plugin.errors import Trouble
from nri_plugin.monitoring.listener import Endpoint, Listener

MAX_REQUEST_BYTES = 8 << 10
RETRY_S = 2.0

_PLAIN = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"
_HEALTH = {
    Mode.ACTIVE: b"ok\n",
    Mode.STANDBY: b"ok, standing by\n",
    Mode.STARTING: b"not connected: waiting for the runtime\n",
    Mode.DISCONNECTED: b"not connected: the connection to the runtime was lost\n",
    Mode.STANDBY_DISCONNECTED: b"not connected: waiting for the runtime\n",
}

log = logging.getLogger(__name__)


class Web:
    """A small HTTP server, which keeps trying if its port is taken."""

    def __init__(self, mode: Callable[[], Mode], metrics: Callable[[], Awaitable[bytes]]) -> None:
        self._mode, self._metrics = mode, metrics
        self.tried = asyncio.Event()
        """Set once the first attempt to listen has ended."""

    async def run(self, host: str, port: int) -> None:
        listening = await self._listen(host, port)
        log.info("serving metrics on http://%s/metrics", _address(host, listening.getsockname()[1]))
        self.tried.set()
        await Listener(listening, Endpoint(b"\r\n\r\n", MAX_REQUEST_BYTES, self._answer)).run()

    async def _listen(self, host: str, port: int) -> socket.socket:
        family, trouble = socket.AF_INET6 if ":" in host else socket.AF_INET, Trouble()
        while True:
            try:
                # In a thread, since a name has to be resolved.
                return await asyncio.to_thread(socket.create_server, (host, port), family=family)
            except OSError as error:
                if trouble.begins(complaint := str(error.strerror).partition(" (")[0]):
                    where = _address(host, port)
                    log.error("cannot serve metrics on %s: %s; will keep trying", where, complaint)
            self.tried.set()
            await asyncio.sleep(RETRY_S)

    async def _answer(self, request: bytes, _: socket.socket) -> bytes:
        match request.partition(b"\r\n")[0].split(b" "):
            case [b"GET" | b"HEAD" as method, target, _]:
                head, body = await self._get(target.partition(b"?")[0])
                return head if method == b"HEAD" else head + body
            case [_, _, _]:
                return b"".join(_response(HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n"))
        return b"".join(_response(HTTPStatus.BAD_REQUEST, b"this is an HTTP server\n"))

    async def _get(self, path: bytes) -> tuple[bytes, bytes]:
        if path == b"/metrics":
            return _response(HTTPStatus.OK, await self._metrics(), _METRICS)
        if path != b"/healthz":
            return _response(HTTPStatus.NOT_FOUND, b"try /metrics or /healthz\n")
        mode = self._mode()
        return _response(
            HTTPStatus.OK if mode.connected else HTTPStatus.SERVICE_UNAVAILABLE, _HEALTH[mode]
        )


def _response(status: HTTPStatus, body: bytes, content_type: str = _PLAIN) -> tuple[bytes, bytes]:
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
    )
    return head.encode(), body


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
