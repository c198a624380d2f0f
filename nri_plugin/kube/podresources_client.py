"""The connection to kubelet's PodResources socket. gRPC is loaded only once that exists."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING

from nri_plugin.kube.podresources import SOCKET, KubeletError

if TYPE_CHECKING:
    from nri_plugin.kube.grpc_socket import GrpcSocket

_POLL_SECONDS = 1.0


async def open_socket(path: Path) -> GrpcSocket:
    """Return a gRPC socket. gRPC is imported in a thread, since that can take seconds."""

    def load() -> GrpcSocket:
        from nri_plugin.kube.grpc_socket import GrpcSocket

        return GrpcSocket(path)

    return await asyncio.to_thread(load)


class PodResourcesClient:
    """Calls the kubelet whose `--root-dir` is `root`."""

    def __init__(self, root: Path) -> None:
        self.socket = root / SOCKET
        self._seen = False
        self._grpc: GrpcSocket | None = None

    def seen(self) -> bool:
        """Whether the socket has ever been there. It goes away while kubelet restarts."""
        self._seen = self._seen or os.access(self.socket, os.F_OK)
        return self._seen

    async def appeared(self) -> GrpcSocket:
        """Wait until there is a socket, and gRPC is loaded."""
        while not self.seen():
            await asyncio.sleep(_POLL_SECONDS)
        self._grpc = self._grpc or await open_socket(self.socket)
        return self._grpc

    async def call(self, method: str, request: bytes, timeout: float) -> bytes:
        """Return kubelet's reply, or raise KubeletError."""
        if not self.seen():
            raise KubeletError("UNAVAILABLE", f"{self.socket} does not exist")
        return await (await self.appeared()).call(method, request, timeout)
