"""A host's interrupts, workqueues, RPS, idle limits and governors, in an ordinary directory.

As with cgroups, nothing happens when a file is written. What the kernel would make of the files is
worked out when it is asked for.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from itertools import count, filterfalse
from pathlib import Path

from nri_plugin.host.kernelfile import format_mask, parse_mask
from nri_plugin.simulation.files import remove_tree, write_files
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

GOVERNORS = ("performance", "powersave", "schedutil")
_FIRST_MSI = 24
_WRITE_TIMEOUT_S = 10.0
_CPU = "sys/devices/system/cpu"
_WORKQUEUE = "sys/devices/virtual/workqueue"
_SETTINGS = (
    "proc/irq/default_smp_affinity",
    "proc/irq/*/smp_affinity_list",
    f"{_WORKQUEUE}/cpumask",
    "sys/class/net/*/queues/*/rps_cpus",
    f"{_CPU}/cpu*/power/pm_qos_resume_latency_us",
    f"{_CPU}/cpufreq/*/scaling_governor",
)


class KernelSettings:
    """The settings of a host that has just booted. It has no devices, and no cpufreq driver."""

    def __init__(self, root: Path, machine: Machine) -> None:
        self._root, self._machine = root, machine
        self._effective: dict[int, int] = {}
        self.reset()

    def reset(self) -> None:
        """Return to the kernel's own values, as at a boot. Interrupts have to be added again."""
        root, machine = self._root, self._machine
        for number in list(self._effective):
            self.remove_interrupt(number)
        for path in root.glob("sys/class/net/*/queues/*"):
            write_files(path, rps_cpus=self.mask(EMPTY))
        for path in root.glob(f"{_CPU}/cpufreq/*"):
            write_files(path, scaling_governor=GOVERNORS[-1])
        self._unbound = machine.online
        write_files(root / "proc/irq", default_smp_affinity=self.mask(machine.online))
        self.write(f"{_WORKQUEUE}/cpumask_requested", self.mask(machine.online))
        self.write(f"{_WORKQUEUE}/cpumask", self.mask(machine.online))
        self.isolate(EMPTY)
        for cpu in machine.cpus:
            write_files(root / f"{_CPU}/cpu{cpu}/power", pm_qos_resume_latency_us=0)

    def mask(self, cpus: CpuSet) -> str:
        return format_mask(cpus, like=format_mask(CpuSet.of(self._machine.cpus)))

    def read(self, name: str) -> str:
        """Return a file's line. An empty file is being written, which the kernel's never show."""
        deadline = time.monotonic() + _WRITE_TIMEOUT_S
        while not (text := (self._root / name).read_text()) and time.monotonic() < deadline:
            time.sleep(0.001)
        return text.strip()

    def write(self, name: str, value: object) -> None:
        path = self._root / name
        write_files(path.parent, {path.name: value})

    def snapshot(self) -> dict[str, str]:
        """Return every setting, by its path."""
        paths = (path for pattern in _SETTINGS for path in self._root.glob(pattern))
        return {name: self.read(name) for name in (str(p.relative_to(self._root)) for p in paths)}

    def add_interrupt(
        self,
        name: str,
        cpus: CpuSet = EMPTY,
        *,
        node: int = -1,
        managed: bool = False,
        device: str = "",
    ) -> int:
        """Add one with the lowest free number. `cpus` is its driver's choice, if that makes one."""
        number = next(filterfalse(self._effective.__contains__, count(_FIRST_MSI)))
        default = parse_mask(self.read("proc/irq/default_smp_affinity"))
        cpus = cpus or default & self._machine.cpus_by_node.get(node, EMPTY) or default
        self._effective[number] = cpus.lowest
        write_files(self._root / f"sys/kernel/irq/{number}", actions=name)
        draft = self._root / ".new-interrupt"
        write_files(draft, smp_affinity_list=cpus, effective_affinity_list=cpus.lowest, node=node)
        (draft / "smp_affinity_list").chmod(0o444 if managed else 0o644)
        draft.rename(self._root / f"proc/irq/{number}")
        if device:
            write_files(self._pci(device, node) / "msi_irqs", {str(number): "msix"})
        return number

    def remove_interrupt(self, number: int) -> None:
        del self._effective[number]
        for directory in (f"proc/irq/{number}", f"sys/kernel/irq/{number}"):
            remove_tree(self._root / directory, self._root / ".removed-interrupt")
        for path in self._root.glob(f"sys/devices/pci*/*/msi_irqs/{number}"):
            path.unlink()

    def allowed(self, number: int) -> CpuSet:
        return CpuSet.parse(self.read(f"proc/irq/{number}/smp_affinity_list"))

    def allow(self, number: int, cpus: CpuSet) -> None:
        """Set an interrupt's CPUs, as an operator or a driver does."""
        self.write(f"proc/irq/{number}/smp_affinity_list", cpus)

    def fires_on(self) -> CpuSet:
        """Return the CPUs on which interrupts fire. As on x86, one moves only when it has to."""
        for number, cpu in self._effective.items():
            if cpu not in (allowed := self.allowed(number)):
                self._effective[number] = allowed.lowest
                self.write(f"proc/irq/{number}/effective_affinity_list", allowed.lowest)
        return CpuSet.of(self._effective.values())

    def unbound_cpus(self) -> CpuSet:
        """Return the CPUs of the unbound workqueues. A mask that is written is taken as it is."""
        if (cpus := parse_mask(self.read(f"{_WORKQUEUE}/cpumask"))) != self._unbound:
            self._unbound = cpus
            self.write(f"{_WORKQUEUE}/cpumask_requested", self.mask(cpus))
        return cpus

    def isolate(self, cpus: CpuSet) -> None:
        """Do to the workqueues what the kernel does when these become all the isolated CPUs."""
        self.unbound_cpus()
        requested = parse_mask(self.read(f"{_WORKQUEUE}/cpumask_requested"))
        self._unbound = requested - cpus or requested
        self.write(f"{_WORKQUEUE}/cpumask_isolated", self.mask(cpus))
        self.write(f"{_WORKQUEUE}/cpumask", self.mask(self._unbound))

    def add_nic(self, name: str, address: str, rps: Sequence[CpuSet], node: int = -1) -> list[int]:
        """Add a NIC with a queue for each RPS mask, and return the queues' interrupts."""
        hardware = self._pci(address, node)
        for queue, cpus in enumerate(rps):
            write_files(hardware / f"net/{name}/queues/rx-{queue}", rps_cpus=self.mask(cpus))
        _link(hardware / f"net/{name}/device", hardware)
        _link(self._root / "sys/class/net" / name, hardware / "net" / name)
        return [
            self.add_interrupt(f"{name}-rx-{queue}", node=node, device=address)
            for queue in range(len(rps))
        ]

    def rps(self, name: str, queue: int) -> CpuSet:
        return parse_mask(self.read(f"sys/class/net/{name}/queues/rx-{queue}/rps_cpus"))

    def latency(self, cpu: int) -> str:
        return self.read(f"{_CPU}/cpu{cpu}/power/pm_qos_resume_latency_us")

    def add_cpufreq(self, policies: Sequence[CpuSet]) -> None:
        """Give each set of CPUs one frequency, and so one governor."""
        for cpus in policies:
            directory = self._root / f"{_CPU}/cpufreq/policy{cpus.lowest}"
            write_files(
                directory,
                related_cpus=" ".join(map(str, cpus)),
                scaling_available_governors=" ".join(GOVERNORS),
                scaling_governor=GOVERNORS[-1],
            )
            for cpu in cpus:
                _link(self._root / f"{_CPU}/cpu{cpu}/cpufreq", directory)

    def governor(self, cpu: int) -> str:
        return self.read(f"{_CPU}/cpu{cpu}/cpufreq/scaling_governor")

    def _pci(self, address: str, node: int) -> Path:
        directory = self._root / "sys/devices/pci0000:00" / address
        if not directory.exists():
            write_files(directory, numa_node=node)
            _link(self._root / "sys/bus/pci/devices" / address, directory)
        return directory


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))
