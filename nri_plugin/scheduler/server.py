"""The extender's HTTP side. Only `nri-cpuset scheduler` imports it, and so uvicorn."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from nri_plugin.errors import UserError
from nri_plugin.scheduler.extender import Extender
from nri_plugin.scheduler.protocol import BindArgs, FilterArgs, PreemptArgs

MAX_REQUEST_BYTES = 16 << 20
_KEEP_ALIVE_S = 120
"""Longer than Go's 90 s, so that we never close a connection as kube-scheduler sends on it."""

Address = tuple[str, int]
_Args = TypeVar("_Args")

log = logging.getLogger(__name__)


async def serve(extender: Extender, address: Address, metrics_address: Address | None) -> None:
    """Answer until SIGTERM. Only `address` has the verbs, since they need no credentials."""
    verbs = [
        _verb(extender, "filter", FilterArgs, extender.filter),
        _verb(extender, "preempt", PreemptArgs, extender.preempt),
        _verb(extender, "bind", BindArgs, extender.bind),
    ]
    served = [(_listen(metrics_address), _probes(extender))] if metrics_address else []
    served.append((_listen(address), verbs + _probes(extender)))
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(extender.run())
        await asyncio.gather(*(_server(routes).serve([socket]) for socket, routes in served))
        following.cancel()


def _verb(
    extender: Extender, name: str, kind: type[_Args], answer: Callable[[_Args], Awaitable[object]]
) -> Route:
    decoder, seconds = msgspec.json.Decoder(kind), extender.metrics.seconds.labels(name)

    async def endpoint(request: Request) -> Response:
        body = await request.body()
        with seconds.time():
            try:
                result = await answer(decoder.decode(body))
            except (msgspec.DecodeError, RecursionError, UserError) as error:
                log.warning("cannot answer %s: %s", name, error)
                return PlainTextResponse(f"cannot answer {name}: {error}\n", 400)
        return Response(msgspec.json.encode(result), media_type="application/json")

    return Route(f"/{name}", endpoint, methods=["POST"])


def _probes(extender: Extender) -> list[Route]:
    async def metrics(_: Request) -> Response:
        text = generate_latest(extender.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        why = extender.why_not_ready()
        return PlainTextResponse(f"{why or 'ok'}\n", 503 if why else 200)

    return [Route(f"/{each.__name__}", each) for each in (metrics, healthz, readyz)]


def _listen(address: Address) -> socket.socket:
    """Open a port. `::` stands for every address of either family."""
    host, port = address
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        why = str(error.strerror).partition(" (")[0]
        raise UserError(f"cannot listen on port {port} of {host}: {why}") from error
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its head.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    log.info("listening on port %d of %s", listening.getsockname()[1], host)
    return listening


def _server(routes: list[Route]) -> uvicorn.Server:
    config = uvicorn.Config(
        Starlette(routes=routes, max_body_size=MAX_REQUEST_BYTES),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)
