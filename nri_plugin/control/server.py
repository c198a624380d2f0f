"""The control socket, on which the commands ask their questions. `client.py` is the other end."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

import msgspec

from nri_plugin.control.client import MAX_REQUEST_BYTES, SOCKET_NAME, socket_address
from nri_plugin.control.explain import explain
from nri_plugin.control.lookup import look_up, require_active
from nri_plugin.control.noise import circumstances
from nri_plugin.control.plan import plan
from nri_plugin.control.rows import Report
from nri_plugin.control.status import status
from nri_plugin.devices.locator import Locator
from nri_plugin.engine.engine import Engine
from nri_plugin.errors import UserError
from nri_plugin.monitoring.history import Query
from nri_plugin.monitoring.listener import Endpoint, Listener
from nri_plugin.monitoring.monitor import Monitor
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid

log = logging.getLogger(__name__)


class _Request(msgspec.Struct, tag_field="command", tag=str.lower):
    pass


class Status(_Request):
    machine: bool = False
    shared: bool = True
    """Whether to list shared containers that have no condition."""


class Events(_Request):
    query: Query


class Explain(_Request):
    subject: str


class Noise(_Request):
    subject: str


class Keep(_Request):
    subject: str
    cpus: str


class Plan(_Request):
    pods: list[msgspec.Raw]
    """Each is decoded in its own slice."""


class Room(_Request):
    """Asks for what the node would publish."""


Request = Room | Status | Events | Explain | Noise | Keep | Plan


def _listen(run_dir: Path) -> socket.socket:
    """Make the socket. We hold the lock on `run_dir`, so one that is there is a dead daemon's."""
    path, listening = run_dir / SOCKET_NAME, socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with socket_address(run_dir) as address:
            listening.bind(address)
        path.chmod(0o600)
        listening.listen()
    except OSError:
        listening.close()
        raise
    return listening


class Control:
    """Answers one request at a time, from root or the daemon's own user."""

    def __init__(self, engine: Engine, locator: Locator, monitor: Monitor) -> None:
        self._engine, self._locator, self._monitor = engine, locator, monitor
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        run_dir = self._engine.config.run_dir
        try:
            listening = _listen(run_dir)
        except OSError as error:
            log.error("no control socket in %s, so no `status` or `keep`: %s", run_dir, error)
            return
        try:
            await Listener(listening, Endpoint(b"\n", MAX_REQUEST_BYTES, self._answer)).run()
        finally:
            with suppress(OSError):
                (run_dir / SOCKET_NAME).unlink()

    async def _answer(self, request: bytes, connection: socket.socket) -> bytes:
        try:
            _check_peer(connection)
            async with self._turn:
                report = await self._serve(msgspec.json.decode(request, type=Request))
        except (UserError, Refusal) as error:
            report = {"error": str(error)}
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            report = {"error": f"the daemon cannot read the request (another version?): {error}"}
        except Exception as error:
            log.exception("a control request failed")
            report = {"error": f"the daemon failed with {error!r}; its log has more"}
        return msgspec.json.encode(report)

    async def _serve(self, request: Request) -> Report:
        engine, history = self._engine, self._monitor.history
        match request:
            case Status(machine=machine, shared=shared):
                report = status(engine.snapshot(), with_machine=machine, with_shared=shared)
                return report | {"history_failing": history.failing}
            case Events():
                await self._monitor.record_waiting()
                entries, cursor, complete = await history.find(request.query)
                return {"events": entries, "cursor": cursor, "complete": complete}
            case Explain():
                await self._monitor.record_waiting()
                return await explain(engine, self._locator, history, request.subject)
            case Noise():
                return circumstances(engine, request.subject)
            case Room():
                from nri_plugin.allocation.published import write_node

                require_active(engine.mode)
                return dict(write_node(engine.books, "active"))
            case Keep():
                return _keep(engine, request)
            case Plan():
                require_active(engine.mode)
                whole = engine.config.kubeconfig is not None
                return await plan(engine.books, self._locator, request.pods, whole=whole)


def _keep(engine: Engine, request: Keep) -> Report:
    require_active(engine.mode)
    container, _, _, not_found = look_up(engine.books, request.subject)
    try:
        cpus = CpuSet.parse(request.cpus)
    except ValueError as error:
        raise UserError(f"not a cpulist: {error}") from None
    if container is None:
        raise not_found
    engine.keep(container, cpus)
    return {"subject": request.subject, "keep": str(cpus), "cpus": str(container.grant.active)}


def _check_peer(connection: socket.socket) -> None:
    """Refuse other users, in case someone has widened the socket's mode."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] not in (0, os.geteuid()):
        raise UserError("permission denied: run this as root")
