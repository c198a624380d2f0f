"""Sets properties of systemd's units, over D-Bus.

systemd rewrites a unit's cgroup files from its properties at every reload, and whenever kubelet
or runc sets any other property. Only a property lasts. But setting one also renews the unit's
device filter, which drops what an OCI hook has added. So slices get properties, and scopes do not.
"""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from jeepney import (
    AuthenticationError,
    DBusAddress,
    DBusErrorResponse,
    HeaderFields,
    Message,
    MessageType,
    new_method_call,
)
from jeepney import Properties as DBusProperties
from jeepney.auth import BEGIN, Authenticator
from jeepney.io.asyncio import DBusConnection, open_dbus_connection

from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.config.paths import HostPaths
from nri_plugin.topology.cpuset import CpuSet

UNIT = "nri-cpuset.service"

Properties = list[tuple[str, tuple[str, object]]]

_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
_INFINITY = 2**64 - 1
_CALLS_AT_ONCE = 64
"""The bus allows a connection 128 unanswered calls."""
_GIVE_UP_S = 30
_DENIED = "org.freedesktop.DBus.Error.AccessDenied"
_FAILURES = (OSError, EOFError, AuthenticationError, DBusErrorResponse)

log = logging.getLogger(__name__)


class Unreachable(Exception):
    """systemd could not be asked, or did not answer."""


def properties(setting: Setting) -> Properties:
    found: Properties = []
    if setting.cpus:
        found.append(allowed_cpus(setting.cpus))
    if setting.mems:
        found.append(("AllowedMemoryNodes", _bitmask(setting.mems)))
    if setting.quota:
        limit = _INFINITY if setting.quota == UNLIMITED else setting.quota * 10**6 // setting.period
        found.append(("CPUQuotaPerSecUSec", ("t", limit)))
    if setting.weight:
        found.append(cpu_weight(setting.weight))
    return found


def cpu_weight(weight: int) -> tuple[str, tuple[str, object]]:
    """Return the property for a weight, or for 0 the one that unsets it."""
    return "CPUWeight", ("t", weight or _INFINITY)


def allowed_cpus(cpus: CpuSet) -> tuple[str, tuple[str, object]]:
    return "AllowedCPUs", _bitmask(cpus)


def _bitmask(numbers: CpuSet) -> tuple[str, bytes]:
    return "ay", numbers.mask.to_bytes((numbers.mask.bit_length() + 7) // 8, "little")


class Systemd:
    """A connection to systemd, opened when it is first needed and again after a failure."""

    def __init__(self, host: HostPaths) -> None:
        run = host.ours("/run/systemd")
        self.running = (run / "system").is_dir()
        self._bus = host.ours("/run/dbus/system_bus_socket")
        self._private = run / "private"
        self._bus_denies_us = False
        """AppArmor does that to a pod, and logs each attempt."""
        self._socket: Path | None = None
        """The one that answered last."""
        self._connection: DBusConnection | None = None
        self._in_use = asyncio.Lock()

    def manages(self, cgroup: str) -> bool:
        """Whether the cgroup's settings go to systemd as properties."""
        return self.running and (cgroup.endswith((".slice", ".service")) or cgroup == "init.scope")

    async def set(self, changes: Sequence[tuple[str, Properties]]) -> dict[str, str]:
        """Set these cgroups' properties, in order. Return the errors of those that failed."""
        errors: dict[str, str] = {}
        async with self._turn():
            for at in range(0, len(changes), _CALLS_AT_ONCE):
                async with asyncio.timeout(_GIVE_UP_S):
                    errors |= await self._set(changes[at : at + _CALLS_AT_ONCE])
        return errors

    async def version(self) -> int:
        """Return systemd's major version. Raises Unreachable."""
        (answer,) = await self._ask(DBusProperties(_MANAGER).get("Version"))
        number = re.search(r"[0-9]+", str(answer[1]))
        return int(number[0]) if number else 0

    async def is_stopping_for_good(self, unit: str) -> bool:
        """Whether systemd is stopping the unit, other than for a restart or a shutdown."""
        try:
            (listed,) = await self._ask(new_method_call(_MANAGER, "ListJobs"))
        except Unreachable:
            return False
        jobs = {name: kind for _, name, kind, *_ in listed}
        return jobs.get(unit) == "stop" and "shutdown.target" not in jobs

    async def _ask(self, call: Message) -> Any:
        """Make one call, and return the body of its reply. Raises Unreachable."""
        async with self._turn(), asyncio.timeout(_GIVE_UP_S):
            connection = self._connection = self._connection or await self._connect()
            serial = next(connection.outgoing_serial)
            await connection.send(call, serial=serial)
            reply = await connection.receive()
            while reply.header.fields.get(HeaderFields.reply_serial) != serial:
                reply = await connection.receive()
            if reply.header.message_type is MessageType.error:
                raise DBusErrorResponse(reply)
            return reply.body

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Have the connection to oneself, and turn any failure of it into Unreachable."""
        async with self._in_use:
            try:
                yield
            except _FAILURES as error:
                await self.close()
                raise Unreachable(f"{self._bus} or {self._private}: {error!r}") from error
            if self._socket == self._private:
                await self.close()  # There, systemd sends every signal of every unit, unasked.

    async def _connect(self) -> DBusConnection:
        """Connect by the system bus or, as kubelet and runc do without one, to systemd itself."""
        socket, connection = self._bus, await self._open_bus()
        if connection is None:
            socket, connection = self._private, await _open_peer(self._private)
        if socket != self._socket:
            self._socket = socket
            log.info("setting cgroups through systemd, at %s", socket)
        return connection

    async def _open_bus(self) -> DBusConnection | None:
        if self._bus_denies_us and self._private.exists():
            return None
        try:
            return await open_dbus_connection(f"unix:path={self._bus}")
        except (*_FAILURES, KeyError) as error:  # KeyError is for a hang-up at `Hello`.
            self._bus_denies_us = getattr(error, "name", "") == _DENIED
            return None

    async def _set(self, changes: Sequence[tuple[str, Properties]]) -> dict[str, str]:
        # Not by jeepney's router, which raises KeyError for a call that a hang-up cuts short.
        connection = self._connection = self._connection or await self._connect()
        unanswered, errors = {}, {}
        for cgroup, values in changes:
            serial, body = (
                next(connection.outgoing_serial),
                (cgroup.rpartition("/")[2], True, values),
            )
            unanswered[serial] = cgroup
            call = new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", body)
            await connection.send(call, serial=serial)
        while unanswered:
            reply = await connection.receive()
            cgroup = unanswered.pop(reply.header.fields.get(HeaderFields.reply_serial), "")
            if cgroup and reply.header.message_type is MessageType.error:
                error = DBusErrorResponse(reply)
                if not error.name.startswith("org.freedesktop.systemd1."):
                    raise error  # From the bus, not about this unit: systemd is re-executing, say.
                errors[cgroup] = str(error)
        return errors

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(OSError):
                await connection.close()


async def _open_peer(socket: Path) -> DBusConnection:
    """Open a connection with no bus behind it, and so without a `Hello`."""
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        # BEGIN goes first, as from systemd's own clients, so that no call arrives along with it.
        authenticator = Authenticator()
        writer.write(authenticator.data_to_send() + BEGIN)
        authenticator.feed(await reader.readuntil(b"\r\n"))
    except BaseException:
        writer.close()
        raise
    return DBusConnection(reader, writer)
