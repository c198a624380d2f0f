"""A machine's sys/ and proc/, written into an ordinary directory."""

from __future__ import annotations

import shutil
import uuid
from functools import cached_property
from pathlib import Path

from nri_plugin.manifests.cri import DEFAULT_CFS, Cfs
from nri_plugin.simulation.cgroups import CgroupTree, Driver
from nri_plugin.simulation.files import write_files
from nri_plugin.simulation.kernel_settings import KernelSettings
from nri_plugin.topology.cpuset import CpuSet, NodeSet
from nri_plugin.topology.machine import Machine, NumaNode


class HostTree:
    """What `hostRoot` points at. Without a `StandInSystemd`, the daemon writes cgroup files."""

    def __init__(
        self,
        root: Path,
        machine: Machine,
        driver: Driver = Driver.SYSTEMD,
        partitions: bool = False,
        cfs: Cfs = DEFAULT_CFS,
        cgroup_root: str = "",
    ) -> None:
        self.root = root
        self.machine = machine
        self.online = machine.online
        self.cfs = cfs
        self.cgroups = CgroupTree(root, machine, driver, partitions, cgroup_root)
        self._cpu_dir = root / "sys/devices/system/cpu"
        self._node_dir = root / "sys/devices/system/node"
        possible = f"0-{max(machine.cpus)}"
        write_files(self._cpu_dir, possible=possible, present=possible, isolated=machine.isolated)
        write_files(
            self._node_dir,
            online=NodeSet.of(machine.numa),
            possible=NodeSet.of(machine.numa),
            has_cpu=NodeSet.of(machine.cpus_by_node),
            has_memory=self.cgroups.memory_nodes,
            # A node without CPUs stands for a GPU, whose memory is online only as movable.
            has_normal_memory=self.cgroups.memory_nodes & machine.nodes_of(machine.online),
        )
        for node in machine.numa.values():
            self._write_node(node)
        self._write_cpus(machine.online)
        total_kib = sum(node.memory_bytes for node in machine.numa.values()) >> 10
        write_files(root / "proc", meminfo=f"MemTotal:       {total_kib} kB")
        write_files(root / "proc/sys/kernel", osrelease="6.18.0")
        self._write_boot_id()
        kubelet = ["kind: KubeletConfiguration", f"cgroupDriver: {driver}"]
        if cfs != DEFAULT_CFS:
            kubelet.append(f"cpuCFSQuota: {str(cfs.enabled).lower()}")
            kubelet.append(f"cpuCFSQuotaPeriod: {cfs.period_us / 1000:g}ms")
        if cgroup_root:
            kubelet.append(f"cgroupRoot: {cgroup_root}")
        write_files(root / "var/lib/kubelet", {"config.yaml": "\n".join(kubelet)})

    @cached_property
    def settings(self) -> KernelSettings:
        """Interrupts, workqueues and the like. Their files are there from its first use on."""
        return KernelSettings(self.root, self.machine)

    def reboot(self) -> None:
        """End every process, and start again with a new boot id and all CPUs and pages."""
        self.cgroups.reset()
        if "settings" in vars(self):
            self.settings.reset()
        self.bring_online(self.machine.online)
        for node in self.machine.numa.values():
            for page_bytes, pages in node.hugepages.items():
                self.set_free_hugepages(node.id, page_bytes, pages)
        self._write_boot_id()

    def set_free_hugepages(self, node: int, page_bytes: int, pages: int) -> None:
        write_files(self._hugepages_dir(node, page_bytes), free_hugepages=pages)

    def take_offline(self, cpus: CpuSet) -> None:
        self.online -= cpus
        self._write_cpus(self.online)
        for cpu in cpus:
            write_files(self._cpu_dir / f"cpu{cpu}", online=0)
            for name in ("topology", "cache"):
                shutil.rmtree(self._cpu_dir / f"cpu{cpu}" / name, ignore_errors=True)

    def bring_online(self, cpus: CpuSet) -> None:
        self.online |= cpus & self.machine.online
        self._write_cpus(self.online)

    def _write_boot_id(self) -> None:
        write_files(self.root / "proc/sys/kernel/random", boot_id=uuid.uuid4())

    def _hugepages_dir(self, node: int, page_bytes: int) -> Path:
        return self._node_dir / f"node{node}/hugepages/hugepages-{page_bytes >> 10}kB"

    def _write_cpus(self, online: CpuSet) -> None:
        machine = self.machine
        for cpu in map(machine.cpus.__getitem__, online):
            directory = self._cpu_dir / f"cpu{cpu.id}"
            siblings = machine.cores[cpu.core] & online
            write_files(directory, online=1)
            write_files(
                directory / "topology",
                core_id=cpu.core,
                core_cpus_list=siblings,
                thread_siblings_list=siblings,
                physical_package_id=cpu.socket,
                package_cpus_list=machine.sockets[cpu.socket] & online,
            )
            write_files(
                directory / "cache/index3",
                id=cpu.l3,
                level=3,
                type="Unified",
                size="32768K",  # Made up. We never read it, but nri-plugins will not start without.
                shared_cpu_list=machine.l3s[cpu.l3] & online,
            )
        for node in machine.numa:
            cpulist = machine.cpus_of(NodeSet.of([node])) & online
            write_files(self._node_dir / f"node{node}", cpulist=cpulist)
        if machine.slow:
            write_files(self.root / "sys/devices/cpu_atom", cpus=machine.slow & online)
            write_files(self.root / "sys/devices/cpu_core", cpus=online - machine.slow)
        self.cgroups.set_online(online)
        # Last, so that a reader who sees the new list finds everything else in step with it.
        write_files(self._cpu_dir, online=online)

    def _write_node(self, node: NumaNode) -> None:
        directory = self._node_dir / f"node{node.id}"
        write_files(
            directory,
            distance=" ".join(str(node.distances[other]) for other in self.machine.numa),
            meminfo="\n".join(
                f"Node {node.id} {name}: {node.memory_bytes >> 10:15} kB"
                for name in ("MemTotal", "MemFree")
            ),
        )
        for size, pages in node.hugepages.items():
            write_files(
                self._hugepages_dir(node.id, size), nr_hugepages=pages, free_hugepages=pages
            )
        for cpu in self.machine.cpus_by_node.get(node.id, ()):
            (self._cpu_dir / f"cpu{cpu}").mkdir(exist_ok=True)
            (self._cpu_dir / f"cpu{cpu}/node{node.id}").symlink_to(f"../../node/node{node.id}")
