"""The NUMA nodes of devices, from sysfs."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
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

    def inside(self, link: Path) -> Path | None:
        """Return where a link leads, unless that is nowhere or out of this sysfs."""
        target = Path(os.path.realpath(link))
        return target if target.is_relative_to(self.sys) and os.path.isdir(target) else None

    def node_of(self, entry: Path) -> NodeSet:
        """Return the node of the hardware behind a sysfs entry. Empty if it has none."""
        directory = self.inside(entry / "device") or self.inside(entry)
        # virtio devices, partitions and mediated devices leave it to a parent to say.
        while directory and directory != self.sys:
            if (node := read_text(f"{directory}/numa_node")) is not None:
                return NodeSet.parse_or_empty(node)  # The kernel writes -1 for no affinity.
            directory = directory.parent
        return EMPTY

    def localities(self, devices: Sequence[Device]) -> tuple[Locality, ...]:
        """Make one hint for each driver that a container has device nodes of."""
        drivers: dict[tuple[str, int], dict[str, NodeSet]] = {}
        for device in devices:
            if device.kind in _KINDS and (nodes := self._nodes_of(device)):
                drivers.setdefault((device.kind, device.major), {})[device.path] = nodes
        found = tuple(
            Locality(_describe(list(paths)), NodeSet.union(paths.values()))
            for paths in drivers.values()
        )
        scattered = len(NodeSet.union(each.nodes for each in found)) > 1
        return () if scattered and self._are_all(devices) else found

    def _nodes_of(self, device: Device) -> NodeSet:
        entry = self.sys / "dev" / _KINDS[device.kind] / f"{device.major}:{device.minor}"
        # sysfs knows a group's number even if the container has it under another name.
        if group := _VFIO_GROUP.fullmatch(str(self.inside(entry) or device.path)):
            members = self.sys / "kernel/iommu_groups" / group[1] / "devices"
            return NodeSet.union(self.node_of(members / name) for name in names_in(members))
        return self.node_of(entry)

    def _are_all(self, devices: Sequence[Device]) -> bool:
        """Whether these are all of the host's devices, which says nothing about any of them."""
        listed = {(each.kind, f"{each.major}:{each.minor}") for each in devices}
        present = {
            (kind, number)
            for kind, directory in _KINDS.items()
            for number in names_in(self.sys / "dev" / directory)
        }
        return bool(present) and present <= listed


def _describe(paths: list[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
