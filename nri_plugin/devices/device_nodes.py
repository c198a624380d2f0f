"""The NUMA nodes of devices, from sysfs and from NVIDIA's driver."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from nri_plugin.allocation.workload import Device
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.kernelfile import names_in, read_text
from nri_plugin.placement.request import Locality
from nri_plugin.topology.cpuset import EMPTY, NodeSet

_KINDS = {"c": "char", "b": "block"}
_VFIO_GROUP = re.compile(r".*/vfio/(?:noiommu-)?([0-9]+)")
_MEMORY_MAJOR = 1
_MEM, _NULL, _KMSG = 1, 3, 11
_NVIDIA_MAJOR = 195
_NVIDIA_MINOR = re.compile(r"^Device Minor:\s*([0-9]{1,3})$", re.MULTILINE)
_LONGEST_PATH = 100

MOST_DEVICES = 1024
"""Of one container's device nodes, how many are followed to their hardware."""


def is_privileged(devices: Sequence[Device]) -> bool:
    """Whether these are the device nodes of a privileged container.

    NRI has no such flag, but only a copy of the host's /dev has null beside mem or kmsg.
    """
    minors = {each.minor for each in devices if each.major == _MEMORY_MAJOR and each.kind == "c"}
    return _NULL in minors and (_MEM in minors or _KMSG in minors)


class Devices:
    """Reads the NUMA nodes of hardware from the host's sysfs."""

    def __init__(self, host: HostPaths) -> None:
        self.sys = Path(os.path.realpath(host.ours("/sys")))
        self.pci = self.sys / "bus/pci/devices"
        self._nvidia = host.ours("/proc/driver/nvidia/gpus")

    def inside(self, link: Path) -> Path | None:
        """Return where a link leads, unless that is nowhere or out of this sysfs."""
        target = Path(os.path.realpath(link))
        return target if target.is_relative_to(self.sys) and os.path.isdir(target) else None

    def directory_of(self, entry: Path) -> Path | None:
        """Return the directory of the hardware behind a sysfs entry, or else the entry's own."""
        return self.inside(entry / "device") or self.inside(entry)

    def node_of(self, entry: Path) -> NodeSet:
        """Return the node of the hardware behind a sysfs entry. Empty if it has none."""
        return self._hardware(entry)[1]

    def node_of_pci(self, address: str) -> NodeSet | None:
        """Return the node of a PCI device, or None if the host has no such device."""
        return self.node_of(self.pci / address) if self.inside(self.pci / address) else None

    def localities(self, devices: Sequence[Device]) -> tuple[Locality, ...]:
        """Make one hint for each driver that a container has device nodes of."""
        present = {
            (kind, number)
            for kind, directory in _KINDS.items()
            for number in names_in(self.sys / "dev" / directory)
        }
        listed = {(each.kind, f"{each.major}:{each.minor}"): each for each in devices}
        gpus = self._nvidia_gpus(devices)
        traceable = (
            device
            for number, device in listed.items()
            if number in present or _is_nvidia(device) or _VFIO_GROUP.fullmatch(device.path)
        )
        found = tuple(self._by_driver(islice(traceable, MOST_DEVICES), gpus))
        # A list of all that the host has says nothing about any of them.
        scattered = len(NodeSet.union(each.nodes for each in found)) > 1
        return () if scattered and present and present <= listed.keys() else found

    def entries(self, devices: Sequence[Device]) -> list[Path]:
        """List the sysfs entries behind device nodes. A privileged container owns none."""
        gpus = self._nvidia_gpus(devices)
        own = () if is_privileged(devices) else devices[:MOST_DEVICES]
        return [entry for device in own for entry in self._entries(device, gpus)]

    def _by_driver(self, devices: Iterable[Device], gpus: Mapping[int, str]) -> Iterator[Locality]:
        drivers: dict[tuple[str, int], tuple[list[str], dict[Path, NodeSet]]] = {}
        for device in devices:
            behind = map(self._hardware, self._entries(device, gpus))
            if placed := {directory: nodes for directory, nodes in behind if nodes}:
                paths, hardware = drivers.setdefault((device.kind, device.major), ([], {}))
                paths.append(device.path)
                hardware.update(placed)  # An adapter with several device nodes counts once.
        for paths, hardware in drivers.values():
            yield Locality.of(_describe(paths), hardware.values(), inferred=True)

    def _entries(self, device: Device, gpus: Mapping[int, str]) -> list[Path]:
        """List the sysfs entries that a device node stands for."""
        if device.kind not in _KINDS:
            return []
        if _is_nvidia(device) and device.minor in gpus:
            return [self.pci / gpus[device.minor]]
        entry = self.sys / "dev" / _KINDS[device.kind] / f"{device.major}:{device.minor}"
        # sysfs knows a group's number even if the container has it under another name.
        if group := _VFIO_GROUP.fullmatch(str(self.inside(entry) or device.path)):
            members = self.sys / "kernel/iommu_groups" / group[1] / "devices"
            return [members / name for name in names_in(members)]
        return [entry]

    def _hardware(self, entry: Path) -> tuple[Path, NodeSet]:
        """Find the directory that gives the node of a sysfs entry, and that node."""
        directory = self.directory_of(entry)
        # virtio devices, partitions and mediated devices leave it to a parent to say.
        while directory and directory != self.sys:
            if (node := read_text(f"{directory}/numa_node")) is not None:
                # The kernel writes -1 for no affinity.
                return directory, NodeSet.parse_or_empty(node)
            directory = directory.parent
        return entry, EMPTY

    def _nvidia_gpus(self, devices: Sequence[Device]) -> dict[int, str]:
        """Map minor numbers to PCI addresses. NVIDIA's driver puts nothing in /sys/dev."""
        if not any(map(_is_nvidia, devices)):
            return {}
        return {
            int(minor[1]): address
            for address in names_in(self._nvidia)
            if (
                minor := _NVIDIA_MINOR.search(
                    read_text(f"{self._nvidia}/{address}/information") or ""
                )
            )
        }


def _is_nvidia(device: Device) -> bool:
    return device.kind == "c" and device.major == _NVIDIA_MAJOR


def _describe(paths: list[str]) -> str:
    first = paths[0][:_LONGEST_PATH]
    return first if len(paths) == 1 else f"{first} and {len(paths) - 1} more"
