"""What `nri-cpuset/near` names: a network interface or a PCI address."""

from __future__ import annotations

import asyncio
import logging
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import msgspec

from nri_plugin.config.paths import HostPaths
from nri_plugin.devices.device_nodes import Devices
from nri_plugin.errors import suggest
from nri_plugin.host.kernelfile import names_in
from nri_plugin.placement.request import Locality, Reason, Refusal
from nri_plugin.topology.cpuset import NodeSet

log = logging.getLogger(__name__)

_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]")
_LONGEST_NAME = 127  # Of an alternative name.
_NETLINK_SECONDS = 30.0
_DOUBT_SECONDS = 0.5


class Interfaces:
    """Finds the NUMA nodes of what `near` names.

    sysfs answers at once. On a real node, netlink is asked about what sysfs does not show.
    """

    def __init__(self, host: HostPaths) -> None:
        self._devices = Devices(host)
        self._net = self._devices.sys / "class/net"
        self._pci = self._devices.sys / "bus/pci/devices"
        self._has_netlink = host.root == Path("/")
        self._links: dict[str, list[str]] = {}
        self._dump: asyncio.Task[None] | None = None

    async def locate(self, text: str) -> tuple[Locality, ...]:
        """Make the hint for one name, or none if it has no node. Raises Refusal if unknown."""
        name = text.strip()[: _LONGEST_NAME + 1]
        if address := _PCI_ADDRESS.fullmatch(name.lower()):
            name = address[0] if address[1] else f"0000:{address[0]}"
            nodes = await asyncio.to_thread(self._pci_node, name)
        else:
            nodes = await self._interface_nodes(name)
        return (Locality(name, nodes),) if nodes else ()

    def _pci_node(self, address: str) -> NodeSet:
        if not self._devices.inside(self._pci / address):
            raise _missing("PCI device", address, names_in(self._pci))
        return self._devices.node_of(self._pci / address)

    async def _interface_nodes(self, name: str) -> NodeSet:
        names = await asyncio.to_thread(self._names)
        if name in names:
            nodes = await asyncio.to_thread(self._port_nodes, [name])
            if nodes is not None:
                return nodes
        if self._has_netlink:
            if self._dump is None or self._dump.done():
                self._dump = asyncio.create_task(self._read_links())
            # A misspelling must be refused in time. If the name is real, the retry finds it.
            await asyncio.wait([self._dump], timeout=None if name in names else _DOUBT_SECONDS)
        if name not in names and name not in self._links:
            raise await asyncio.to_thread(_missing, "network interface", name, names)
        return await asyncio.to_thread(self._port_nodes, self._links.get(name, ())) or NodeSet()

    def _names(self) -> list[str]:
        return [name for name in names_in(self._net) if name != "bonding_masters"]

    def _port_nodes(self, names: Iterable[str]) -> NodeSet | None:
        """Find the nodes of the physical ports at or below these interfaces. None if no port."""
        ports, seen, pending = [], set(), list(names)
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            entries = names_in(entry) if (entry := self._devices.inside(self._net / name)) else []
            if "device" in entries:
                ports.append(self._devices.node_of(self._net / name))
            pending += [each[6:] for each in entries if each.startswith("lower_")]
        return NodeSet.union(ports) if ports else None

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


def _missing(kind: str, name: str, choices: list[str]) -> Refusal:
    # A node has hundreds of PCI devices, and this ends up in the pod's events.
    hint = textwrap.shorten(suggest(name, choices), 200) if choices else ""
    return Refusal(
        Reason.ANNOTATION,
        f"nri-cpuset/near names {name!r}, but this node has no such {kind}{hint}",
        "name an interface of the host, or a PCI address such as 0000:3b:00.0",
    )
