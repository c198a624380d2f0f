"""What `nri-cpuset/near` names: a network interface or a PCI address."""

from __future__ import annotations

import asyncio
import logging
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from nri_plugin.allocation.near import Ports, hint_of, normalized, pci_address, pci_bus
from nri_plugin.config.paths import HostPaths
from nri_plugin.devices.device_nodes import Devices
from nri_plugin.errors import suggest
from nri_plugin.host.kernelfile import names_in
from nri_plugin.placement.request import Locality, Reason, Refusal
from nri_plugin.topology.cpuset import NodeSet

log = logging.getLogger(__name__)

_NETLINK_SECONDS = 30.0
_DOUBT_SECONDS = 0.5
_FRESH_SECONDS = 10.0
_THREADS = 2

T = TypeVar("T")


class Missing(NamedTuple):
    """A name that the host does not have, and those of its kind that it has."""

    kind: str
    name: str
    choices: list[str]

    def refusal(self) -> Refusal:
        # A node has hundreds of PCI devices, and this ends up in the pod's events.
        hint = textwrap.shorten(suggest(self.name, self.choices), 200) if self.choices else ""
        return Refusal(
            Reason.ANNOTATION,
            f"nri-cpuset/near names {self.name!r}, but this node has no such {self.kind}{hint}",
            "name an interface of the host, or a PCI address such as 0000:3b:00.0",
        )


class _Port(NamedTuple):
    entry: Path
    nodes: NodeSet


def _is_our_network(listing: Path) -> bool:
    """Whether a `class/net` is that of this process's network namespace, as with `hostNetwork`."""
    try:
        return listing.samefile("/sys/class/net")  # Each namespace has a sysfs of its own.
    except OSError:
        return False


class Interfaces:
    """Finds the NUMA nodes of what `near` names.

    sysfs answers at once. On a real node, netlink is asked about what sysfs does not show.
    """

    def __init__(self, host: HostPaths) -> None:
        self._devices = Devices(host)
        self._net = self._devices.sys / "class/net"
        self._has_netlink = _is_our_network(self._net)
        self._links: dict[str, list[str]] = {}
        self._links_fresh_until = 0.0
        self._last_names: list[str] = []
        self._threads = asyncio.Semaphore(_THREADS)
        """Keeps a flood of names from taking the threads that other lookups need."""
        self._dump: asyncio.Task[None] | None = None

    async def locate(self, text: str) -> tuple[Locality, ...] | Missing:
        """Make the hint for one name, or none if it has no node, or say that it is missing."""
        name = normalized(text)
        ports = await self._find(name)
        return ports if isinstance(ports, Missing) else hint_of(name, [p.nodes for p in ports])

    async def survey(self) -> Ports:
        """List every PCI bus and interface for which sysfs shows a NUMA node."""
        return await self._in_thread(self._survey)

    def _survey(self) -> Ports:
        # All of a bus is behind one host bridge, so any of its devices tells its node.
        buses = {pci_bus(address): address for address in sorted(names_in(self._devices.pci))}
        found = {bus: [self._devices.node_of(self._devices.pci / at)] for bus, at in buses.items()}
        found |= {name: [p.nodes for p in self._ports([name])] for name in sorted(self._names())}
        return {name: sorted(ports, key=str) for name, ports in found.items() if any(ports)}

    async def ports(self, text: str) -> list[Path]:
        """List the sysfs entries of the hardware that one name stands for."""
        ports = await self._find(normalized(text))
        return [] if isinstance(ports, Missing) else [port.entry for port in ports]

    async def _find(self, name: str) -> list[_Port] | Missing:
        if pci_address(name):
            return await self._in_thread(self._pci_ports, name)
        return await self._interface_ports(name)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        async with self._threads:
            return await asyncio.to_thread(work, *arguments)

    def _pci_ports(self, address: str) -> list[_Port] | Missing:
        if (nodes := self._devices.node_of_pci(address)) is None:
            return Missing("PCI device", address, names_in(self._devices.pci))
        return [_Port(self._devices.pci / address, nodes)]

    async def _interface_ports(self, name: str) -> list[_Port] | Missing:
        names = await self._in_thread(self._names)
        if name in names and (ports := await self._in_thread(self._ports, [name])):
            return ports
        if self._has_netlink:
            await self._refresh_links(name, exists=name in names)
        if name not in names and name not in self._links:
            return Missing("network interface", name, names)
        return await self._in_thread(self._ports, self._links.get(name, ()))

    async def _refresh_links(self, name: str, exists: bool) -> None:
        """Ask netlink, unless it has just been asked. Each time costs a process."""
        if self._dump is None or self._dump.done():
            recent = time.monotonic() < self._links_fresh_until
            if recent and (name in self._links or not exists):
                return
            self._links_fresh_until = time.monotonic() + _FRESH_SECONDS
            self._dump = asyncio.create_task(self._read_links())
        # A misspelling must be refused in time. If the name is real, the retry finds it.
        await asyncio.wait([self._dump], timeout=None if exists else _DOUBT_SECONDS)

    def _names(self) -> list[str]:
        names = [name for name in names_in(self._net) if name != "bonding_masters"]
        # Lookups that wait for netlink share one list.
        if names != self._last_names:
            self._last_names = names
        return self._last_names

    def _ports(self, names: Iterable[str]) -> list[_Port]:
        """List each physical port at or below these interfaces."""
        ports, seen, pending = [], set(), list(names)
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            entries = names_in(entry) if (entry := self._devices.inside(self._net / name)) else []
            if "device" in entries:
                ports.append(_Port(self._net / name, self._devices.node_of(self._net / name)))
            pending += [each[6:] for each in entries if each.startswith("lower_")]
        return ports

    async def _read_links(self) -> None:
        try:
            child = await asyncio.to_thread(
                subprocess.run,
                [sys.executable, "-P", "-m", "nri_plugin.devices.netlink"],
                capture_output=True,
                check=True,
                timeout=_NETLINK_SECONDS,
            )
            self._links = msgspec.json.decode(child.stdout, type=dict[str, list[str]])
        except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
            log.warning("cannot list network links, so only sysfs resolves `near`: %s", error)
