"""The host's numbered interrupts, and the CPUs on which each may fire and does."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from nri_plugin.config.paths import HostPaths
from nri_plugin.host.kernelfile import names_in, read_text
from nri_plugin.topology.cpuset import CpuSet


class Interrupt(NamedTuple):
    number: int
    name: str
    """Its handlers, such as `nvme0q3`. Empty if it has none, and so never fires."""
    allowed: CpuSet
    effective: CpuSet
    """Where it fires. After a move, this may lag `allowed` until it next does."""
    managed: bool
    """Only the kernel can move it. An older kernel shows that only by refusing a write."""

    def __str__(self) -> str:
        return f"{self.number} ({self.name})" if self.name else str(self.number)


class Interrupts:
    """Reads `/proc/irq` and `/sys/kernel/irq`. An interrupt can go away at any moment."""

    def __init__(self, host: HostPaths) -> None:
        self._host = host
        self._directory = str(host.ours("/proc/irq"))
        self._described = str(host.ours("/sys/kernel/irq"))

    def numbers(self) -> list[int]:
        return _numbers_in(self._directory)

    def all(self) -> list[Interrupt]:
        return [each for each in map(self.read, self.numbers()) if each]

    def read(self, number: int) -> Interrupt | None:
        if (text := read_text(self._affinity_file(number))) is None:
            return None
        allowed, managed = CpuSet.parse_or_empty(text), self.is_managed(number)
        # Not every architecture tells.
        listed = read_text(f"{self._directory}/{number}/effective_affinity_list")
        effective = allowed if listed is None else CpuSet.parse_or_empty(listed)
        name = read_text(f"{self._described}/{number}/actions") or ""
        return Interrupt(number, "" if name == "(null)" else name, allowed, effective, managed)

    def is_managed(self, number: int) -> bool:
        try:
            return not os.stat(self._affinity_file(number)).st_mode & stat.S_IWUSR
        except OSError:
            return False

    def _affinity_file(self, number: int) -> str:
        return f"{self._directory}/{number}/smp_affinity_list"

    def numa_node(self, number: int) -> int | None:
        """Return the NUMA node of the interrupt's device, if it has one."""
        text = read_text(f"{self._directory}/{number}/node") or ""
        return int(text) if text.isdecimal() else None

    def of_device(self, address: str) -> list[int]:
        """List a PCI device's MSI interrupts. A legacy line is left out, since others share it."""
        return _numbers_in(str(self._host.ours(f"/sys/bus/pci/devices/{address}/msi_irqs")))


def _numbers_in(directory: str) -> list[int]:
    return sorted(int(name) for name in names_in(directory) if name.isdecimal())
