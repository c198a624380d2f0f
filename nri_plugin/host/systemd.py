"""Sets properties of systemd's units, over D-Bus.

systemd rewrites a unit's cgroup files from its properties at every reload, and whenever kubelet
or runc sets any other property. Only a property lasts.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from jeepney import (
    AuthenticationError,
    DBusAddress,
    DBusErrorResponse,
    MessageType,
    new_method_call,
)
from jeepney.io.asyncio import DBusRouter, open_dbus_router
from jeepney.io.common import RouterClosed

from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.config.paths import HostPaths
from nri_plugin.topology.cpuset import CpuSet

Properties = list[tuple[str, tuple[str, object]]]

_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
_INFINITY = 2**64 - 1
_CALLS_AT_ONCE = 64
"""The bus allows a connection 128 unanswered calls."""
_GIVE_UP_S = 30
_PODS = re.compile(r"kubepods-|^(cri-containerd|crio)-")
_SET = re.compile(r"^AllowedCPUs=[0-9]", re.MULTILINE)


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
    return found


def allowed_cpus(cpus: CpuSet) -> tuple[str, tuple[str, object]]:
    return "AllowedCPUs", _bitmask(cpus)


def _bitmask(numbers: CpuSet) -> tuple[str, bytes]:
    return "ay", numbers.mask.to_bytes((numbers.mask.bit_length() + 7) // 8, "little")


class Systemd:
    """A connection to systemd, opened when it is first needed and again after a failure."""

    def __init__(self, host: HostPaths) -> None:
        self._run = host.ours("/run/systemd")
        self._running = (self._run / "system").is_dir()
        self._bus = host.ours("/run/dbus/system_bus_socket")
        self._connection = AsyncExitStack()
        self._router: DBusRouter | None = None

    def manages(self, cgroup: str) -> bool:
        return self._running and cgroup.endswith((".slice", ".scope"))

    async def set(self, changes: Sequence[tuple[str, Properties]]) -> dict[str, str]:
        """Set these cgroups' properties, in order. Return the errors of those that failed."""
        errors: dict[str, str] = {}
        try:
            for at in range(0, len(changes), _CALLS_AT_ONCE):
                async with asyncio.timeout(_GIVE_UP_S):
                    errors |= await self._set(changes[at : at + _CALLS_AT_ONCE])
        except (OSError, EOFError, RouterClosed, AuthenticationError, DBusErrorResponse) as error:
            await self.close()
            raise Unreachable(f"{self._bus}: {error!r}") from error
        return errors

    async def _set(self, changes: Sequence[tuple[str, Properties]]) -> dict[str, str]:
        if self._router is None:
            opening = open_dbus_router(f"unix:path={self._bus}")
            self._router = await self._connection.enter_async_context(opening)
        calls = [
            new_method_call(
                _MANAGER, "SetUnitProperties", "sba(sv)", (cgroup.rpartition("/")[2], True, values)
            )
            for cgroup, values in changes
        ]
        replies = await asyncio.gather(*map(self._router.send_and_get_reply, calls))
        errors = {}
        for (cgroup, _), reply in zip(changes, replies, strict=True):
            if reply.header.message_type is MessageType.error:
                error = DBusErrorResponse(reply)
                if not error.name.startswith("org.freedesktop.systemd1."):
                    raise error  # From the bus, not about this unit: systemd is re-executing, say.
                errors[cgroup] = str(error)
        return errors

    def remove_cleared_cpusets(self) -> None:
        """Remove the drop-ins that systemd has kept for pods' units whose cpuset was cleared."""
        for directory in ("transient", "system.control"):
            for drop_in in (self._run / directory).glob("*.d/50-AllowedCPUs.conf"):
                with suppress(OSError):
                    if _PODS.search(drop_in.parent.name) and not _SET.search(drop_in.read_text()):
                        drop_in.unlink()

    async def close(self) -> None:
        self._router = None
        with suppress(OSError, EOFError):
            await self._connection.aclose()
