"""The clients for one set of credentials. Importing this loads lightkube, so do it in a thread."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import anyio._backends._asyncio  # noqa: F401  The first request would import it, on the loop.
import httpx2
import msgspec
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config import client_adapter
from lightkube.config.models import Cluster, User

from nri_plugin.config.kubeconfig import Login
from nri_plugin.errors import UserError
from nri_plugin.kube import FIELD_MANAGER

TIMEOUT_S = 10.0
FAILURES = (httpx2.HTTPError, ConfigError, OSError, msgspec.DecodeError)
"""What a request raises when the fault is not in our code."""


class Connection:
    """Holds lightkube's client, and a plain one with the same credentials for lists and watches.

    lightkube's own watch never times out, takes no bookmarks, and decodes every field.
    """

    def __init__(self, login: Login) -> None:
        for file in login.files:
            if not file.exists():
                raise UserError(f"cannot read {file}: it does not exist")
        try:
            cluster, user = (
                msgspec.convert(login.cluster, Cluster),
                msgspec.convert(login.user, User),
            )
            config = KubeConfig.from_one(cluster=cluster, user=user).get()
            assert config
            tls = client_adapter.verify_cluster(cluster, user, config.abs_file, trust_env=False)
            # From Python 3.13, the default refuses an authority that lacks extensions which
            # kubelet does not ask for. The chain and the server's name are still verified.
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
            timeout, transport = httpx2.Timeout(TIMEOUT_S), httpx2.AsyncHTTPTransport(verify=tls)
            self.client = AsyncClient(
                config,
                timeout=timeout,
                field_manager=FIELD_MANAGER,
                trust_env=False,
                transport=transport,
            )
            self._http = httpx2.AsyncClient(
                base_url=cluster.server,
                auth=client_adapter.user_auth(user),
                timeout=timeout,
                transport=transport,
                trust_env=False,
            )
        except (*FAILURES, ValueError, TypeError, httpx2.InvalidURL) as error:
            raise UserError(f"the credentials cannot be used: {error}") from error
        self.users = 0

    async def get(self, path: str, query: Mapping[str, str | int]) -> bytes:
        async with asyncio.timeout(3 * TIMEOUT_S):
            response = await self._http.get(path, params=query)
        await _check(response)
        return response.content

    async def send(self, method: str, path: str, body: object) -> bytes:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        # The server names a field's manager after the user agent.
        headers = {"Content-Type": kind, "User-Agent": FIELD_MANAGER}
        content = None if body is None else msgspec.json.encode(body)
        async with asyncio.timeout(3 * TIMEOUT_S):
            response = await self._http.request(method, path, content=content, headers=headers)
        await _check(response)
        return response.content

    @asynccontextmanager
    async def lines(
        self, path: str, query: Mapping[str, str | int], seconds: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Open a stream that the server should end within `seconds`, and yield its lines."""
        timeout = httpx2.Timeout(TIMEOUT_S, read=None)
        async with (
            asyncio.timeout(TIMEOUT_S) as limit,
            self._http.stream("GET", path, params=query, timeout=timeout) as response,
        ):
            await _check(response)
            limit.reschedule(asyncio.get_running_loop().time() + seconds + TIMEOUT_S)
            yield _lines(response)

    async def close(self) -> None:
        await self._http.aclose()  # The two share their transport.


def explain(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status of one of FAILURES, or 0, and what went wrong."""
    if isinstance(error, ApiError):
        status = error.response.status_code if error.response else error.status.code or 0
        if status == 404 and not (error.status.details and error.status.details.name):
            return status, "404: the server does not know this kind; is its definition installed?"
        return status, f"{status}: {error.status.message}"
    if isinstance(error, TimeoutError | httpx2.TimeoutException):
        return 0, "the server did not answer in time"
    if isinstance(error, httpx2.LocalProtocolError):
        return 0, "the token has a character that HTTP does not allow"  # The message quotes it.
    return 0, str(error) or f"the connection failed ({type(error).__name__})"


async def _check(response: httpx2.Response) -> None:
    if not response.is_success:
        await response.aread()
        raise ApiError(response.request, response)


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    # `aiter_lines` also splits at Unicode's line ends, which a pod's text may hold.
    pending = bytearray()
    async for chunk in response.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = bytes(pending + end)
            pending.clear()
            yield line
        pending += rest
