"""The PodResources API over gRPC, with messages as bytes. No other module imports gRPC."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

import grpc

from nri_plugin.kube.podresources import KubeletError

_SERVICE = "v1.PodResourcesLister"
_MAX_REQUEST_BYTES = 1 << 16
_CHANNEL_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 16 << 20),
    # A pool shared between channels would remember the old socket, and back off from the new one.
    ("grpc.use_local_subchannel_pool", 1),
)


def grpc_address(socket: Path) -> str:
    return "unix:" + quote(str(socket))


def service(answer: Callable[..., object]) -> grpc.GenericRpcHandler:
    """Return the API, served by `answer(method, request, context)`."""
    return grpc.method_handlers_generic_handler(
        _SERVICE,
        {
            method: grpc.unary_unary_rpc_method_handler(partial(answer, method))
            for method in ("List", "Get", "GetAllocatableResources")
        },
    )


class GrpcSocket:
    """A Unix socket on which the API is called, or served."""

    def __init__(self, path: Path) -> None:
        self._path = path

    async def call(self, method: str, request: bytes, timeout: float) -> bytes:
        # Calls are rare, and a channel for each never outlives the kubelet it was made for.
        async with grpc.aio.insecure_channel(grpc_address(self._path), _CHANNEL_OPTIONS) as line:
            send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            send = line.unary_unary(f"/{_SERVICE}/{method}")
            try:
                return await send(request, timeout=timeout)
            except grpc.aio.AioRpcError as error:
                raise KubeletError(error.code().name, error.details() or "") from None

    async def serve(
        self, answer: Callable[[str, bytes], Awaitable[bytes]], most_calls: int
    ) -> None:
        """Serve until cancelled. `answer` fails a call by raising KubeletError."""

        async def answer_or_abort(
            method: str, request: bytes, context: grpc.aio.ServicerContext[bytes, bytes]
        ) -> bytes:
            try:
                return await answer(method, request)
            except KubeletError as error:
                await context.abort(grpc.StatusCode[error.code], error.details)

        server = grpc.aio.server(
            handlers=[service(answer_or_abort)],
            options=[("grpc.max_receive_message_length", _MAX_REQUEST_BYTES)],
            maximum_concurrent_rpcs=most_calls,
        )
        server.add_insecure_port(grpc_address(self._path))
        try:
            self._path.chmod(0o600)
            await server.start()
            await asyncio.Event().wait()
        finally:
            await server.stop(None)
