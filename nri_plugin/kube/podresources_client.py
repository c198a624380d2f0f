"""The connection to kubelet's PodResources socket. gRPC is loaded only once that exists."""

from __future__ import annotations

import asyncio
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    import grpc

SOCKET = "pod-resources/kubelet.sock"

_SERVICE = "v1.PodResourcesLister"
_POLL_SECONDS = 1.0
_CHANNEL_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 16 << 20),
    # A pool shared between channels would remember the old socket, and back off from the new one.
    ("grpc.use_local_subchannel_pool", 1),
)


class KubeletError(Exception):
    """A call that failed. `code` is the name of its gRPC status."""

    def __init__(self, code: str, details: str) -> None:
        super().__init__(f"{code}: {details}")
        self.code = code
        self.details = details


def grpc_address(socket: Path) -> str:
    return "unix:" + quote(str(socket))


def service(answer: Callable[..., object]) -> grpc.GenericRpcHandler:
    """The API, served by `answer(method, request, context)`. Messages stay bytes."""
    import grpc

    return grpc.method_handlers_generic_handler(
        _SERVICE,
        {
            method: grpc.unary_unary_rpc_method_handler(functools.partial(answer, method))
            for method in ("List", "Get", "GetAllocatableResources")
        },
    )


@functools.cache
def _import_grpc() -> None:
    # The GIL is held while a library is linked, page faults included. Reading it first
    # moves the wait for the disk to where the loop can run.
    spec = importlib.util.find_spec("grpc")
    if spec and spec.origin:
        for library in Path(spec.origin).parent.glob("_cython/*.so"):
            with library.open("rb") as file:
                while file.read(1 << 16):
                    pass
    importlib.import_module("grpc.aio")


class PodResourcesClient:
    def __init__(self, root: Path) -> None:
        self.socket = root / SOCKET
        self._seen = False
        self._loading: asyncio.Future[None] | None = None

    def seen(self) -> bool:
        """Whether the socket has ever been there. It goes away while kubelet restarts."""
        self._seen = self._seen or os.access(self.socket, os.F_OK)
        return self._seen

    async def appeared(self) -> None:
        """Wait until there is a socket, and gRPC is loaded."""
        while not self.seen():
            await asyncio.sleep(_POLL_SECONDS)
        if self._loading is None:
            self._loading = asyncio.get_running_loop().run_in_executor(None, _import_grpc)
        await asyncio.shield(self._loading)

    async def call(self, method: str, request: bytes, timeout: float) -> bytes:
        if not self.seen():
            raise KubeletError("UNAVAILABLE", f"{self.socket} does not exist")
        await self.appeared()
        import grpc

        # Calls are rare, and a channel for each never outlives the kubelet it was made for.
        async with grpc.aio.insecure_channel(grpc_address(self.socket), _CHANNEL_OPTIONS) as line:
            send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            send = line.unary_unary(f"/{_SERVICE}/{method}")
            try:
                return await send(request, timeout=timeout)
            except grpc.aio.AioRpcError as error:
                raise KubeletError(error.code().name, error.details() or "") from None
