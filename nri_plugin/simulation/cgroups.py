"""cgroup v2 as kubelet and runc lay it out, in an ordinary directory.

Nothing happens here when a file is written, so what the kernel would make of the files is worked
out when it is asked for. For the same reason only the cgroups above `kubepods`, which the daemon
never writes, have `cpuset.*.effective` files, and every cgroup has the cpuset controller at once.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path

from nri_plugin.allocation.cgroup_paths import lineage
from nri_plugin.allocation.workload import DEFAULT_PERIOD_US, Qos
from nri_plugin.manifests.cri import MAX_SHARES, MIN_SHARES
from nri_plugin.placement.quantity import format_bytes
from nri_plugin.placement.resources import hugepage_name
from nri_plugin.simulation.files import remove_tree, write_files
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet
from nri_plugin.topology.machine import Machine

MAX_WEIGHT = 10000

_WRITE_TIMEOUT_S = 2.0
_CONTROLLERS = "cpuset cpu io memory hugetlb pids"
_POPULATED = {"cgroup.events": "populated 1\nfrozen 0"}
_UNPOPULATED = {"cgroup.events": "populated 0\nfrozen 0"}
_NEW_CGROUP = {
    "cgroup.controllers": _CONTROLLERS,
    "cgroup.subtree_control": _CONTROLLERS,
    **_UNPOPULATED,
    "cgroup.threads": "",
    "cpu.max": f"max {DEFAULT_PERIOD_US}",
    "cpu.weight": "100",
    "cpuset.cpus": "",
    "cpuset.mems": "",
}
_PARTITION_FILES = {"cpuset.cpus.exclusive": "", "cpuset.cpus.partition": "member"}
_QOS_NAMES = {Qos.GUARANTEED: [], Qos.BURSTABLE: ["burstable"], Qos.BEST_EFFORT: ["besteffort"]}


class Driver(StrEnum):
    SYSTEMD = "systemd"
    CGROUPFS = "cgroupfs"


def kernel_page_size(page_bytes: int) -> str:
    """Name a page size as the kernel does: `2MB` for 2097152."""
    return format_bytes(page_bytes).replace("i", "B")


class CgroupTree:
    """Cgroups are named by their path below the root, such as `kubepods/burstable`."""

    def __init__(
        self,
        host_root: Path,
        machine: Machine,
        driver: Driver,
        partitions: bool,
        cgroup_root: str = "",
    ) -> None:
        self.root = host_root / "sys/fs/cgroup"
        self.driver = driver
        self.online = machine.online
        self.memory_nodes = NodeSet.of(n.id for n in machine.numa.values() if n.memory_bytes)
        self.page_sizes = sorted({size for n in machine.numa.values() for size in n.hugepages})
        self.files_of_new_pod: Callable[[str], Mapping[str, object]] = lambda cgroup: {}
        """Returns what the init system, if there is one, writes when it makes a pod's cgroup."""
        self.from_runtime: dict[str, dict[str, str]] = {}
        """The unit properties that runc has given to each container's scope."""
        self._proc = host_root / "proc"
        self._trash = host_root / ".removed"
        self._partitions = partitions
        self._new_files = _NEW_CGROUP | (_PARTITION_FILES if partitions else {})
        self._kubepods = [*filter(None, cgroup_root.split("/")), "kubepods"]
        self._above_kubepods = lineage(self.qos_cgroup(Qos.GUARANTEED))[:-1]
        self._thread_ids = itertools.count(1000)
        self._threads: dict[str, list[int]] = {}
        """For each container's or sandbox's cgroup."""
        self._populated_below: dict[str, int] = {}
        self._periods: dict[str, int] = {}
        self._last_read: dict[str, dict[str, str]] = {}
        self._cut_short: set[tuple[Path, int]] = set()
        write_files(
            self.root,
            {
                "cgroup.controllers": _CONTROLLERS,
                "cgroup.subtree_control": _CONTROLLERS,
                "cpuset.mems.effective": self.memory_nodes,
            },
        )
        for cgroup in self._above_kubepods:
            self._make(cgroup, {"cpuset.mems.effective": self.memory_nodes})
        self.reset()

    def reset(self) -> None:
        """End every process, and leave `kubepods` as kubelet makes it after a boot."""
        for cgroup in [*self._threads, *self._periods, self.qos_cgroup(Qos.GUARANTEED)]:
            self.remove(cgroup)
        for qos in _QOS_NAMES:
            self._make(self.qos_cgroup(qos))

    def qos_cgroup(self, qos: Qos) -> str:
        return self._path([*self._kubepods, *_QOS_NAMES[qos]])

    def pod_cgroup(self, qos: Qos, uid: str) -> str:
        return self._path([*self._kubepods, *_QOS_NAMES[qos], f"pod{uid}"])

    def scope(self, pod_cgroup: str, prefix: str, container_id: str) -> tuple[str, str]:
        """Return a container's cgroup, and the runtime's name for it (`cgroups_path`)."""
        cgroup = f"{pod_cgroup}/{prefix}{container_id}"
        if self.driver is Driver.CGROUPFS:
            return cgroup, f"/{cgroup}"
        return f"{cgroup}.scope", f"{pod_cgroup.rpartition('/')[2]}:{prefix[:-1]}:{container_id}"

    def make_pod(self, cgroup: str, scalars: Mapping[str, int]) -> None:
        hugetlb = {
            f"hugetlb.{kernel_page_size(size)}.max": scalars.get(hugepage_name(size), 0)
            for size in self.page_sizes
        }
        self._make(cgroup, {**hugetlb, **self.files_of_new_pod(cgroup)})

    def make_unit(self, cgroup: str) -> None:
        """Make the cgroup of one of the host's own slices or services."""
        self._make(cgroup)

    def make_scope(self, scope: str) -> None:
        """Make a container's cgroup, and leave it empty."""
        self._make(scope, {"cgroup.subtree_control": ""})
        self._threads[scope] = []

    def start_process_below(self, scope: str, child: str) -> int:
        """Make a container's cgroup as crun does, with its process in `child`."""
        self._make(scope)
        self._threads[scope] = []
        return self.start_process(child)

    def start_process(self, scope: str) -> int:
        """Make a container's cgroup, with one process in it, and return the pid."""
        self._make(scope, {"cgroup.subtree_control": "", **_POPULATED})
        self._threads[scope] = []
        self._count_populated(scope, +1)
        return self.start_thread(scope, self.online)

    def start_thread(self, scope: str, affinity: CpuSet) -> int:
        thread = next(self._thread_ids)
        self._threads[scope].append(thread)
        write_files(self._proc / str(thread), status=f"Cpus_allowed_list:\t{affinity}")
        self._list_threads(scope)
        return thread

    def stop_thread(self, scope: str, thread: int) -> None:
        self._threads[scope].remove(thread)
        self._list_threads(scope)
        remove_tree(self._proc / str(thread), self._trash)

    def remove(self, cgroup: str) -> None:
        remove_tree(self.root / cgroup, self._trash)
        self._periods.pop(cgroup, None)
        self.from_runtime.pop(cgroup, None)
        self._last_read.pop(cgroup, None)
        if threads := self._threads.pop(cgroup, None):
            for thread in threads:
                remove_tree(self._proc / str(thread), self._trash)
            self._count_populated(cgroup, -1)

    def set_online(self, online: CpuSet) -> None:
        self.online = online
        write_files(self.root, {"cpuset.cpus.effective": online})
        for cgroup in self._above_kubepods:
            self.write(cgroup, "cpuset.cpus.effective", self.effective_cpus(cgroup))

    def confine_cgroup_root(self, cpus: CpuSet) -> None:
        """Put a cpuset on kubelet's `cgroupRoot`, which must not be the root itself."""
        self.write(self._above_kubepods[-1], "cpuset.cpus", cpus)
        self.set_online(self.online)

    def set_shares(self, cgroup: str, shares: int) -> None:
        """Write `cpu.weight` by the formula of kubelet, and of runc before 1.3.2."""
        weight = 1 + (shares - MIN_SHARES) * (MAX_WEIGHT - 1) // (MAX_SHARES - MIN_SHARES)
        self.write(cgroup, "cpu.weight", weight)

    def set_quota(self, cgroup: str, quota: int, period: int = 0) -> None:
        """Write `cpu.max` as kubelet and runc do. A period of 0 keeps their last one."""
        period = self._periods[cgroup] = period or self._periods.get(cgroup, DEFAULT_PERIOD_US)
        self.write(cgroup, "cpu.max", f"{quota if quota > 0 else 'max'} {period}")

    def set_quota_per_second(self, cgroup: str, microseconds: int | None) -> None:
        """Write `cpu.max` as systemd does. Without a quota, it writes its default period."""
        if microseconds is None:
            self.write(cgroup, "cpu.max", f"max {DEFAULT_PERIOD_US}")
        else:
            period = self._periods.get(cgroup, DEFAULT_PERIOD_US)
            self.set_quota(cgroup, microseconds * period // 1_000_000)

    def write(self, cgroup: str, name: str, content: object) -> None:
        write_files(self.root / cgroup, {name: content})
        self._last_read.setdefault(cgroup, {})[name] = f"{content}\n"

    def read(self, cgroup: str, name: str) -> str:
        """Return the file's first line, or nothing if there is no such file.

        Every value ends in a newline, so a file of no bytes is being written. If its writer
        never finishes, the last value seen stands, as the old one would in the kernel.
        """
        path = self.root / cgroup / name
        try:
            text = path.read_text() or self._await_write(path)
        except FileNotFoundError:
            return ""
        known = self._last_read.setdefault(cgroup, {})
        known[name] = text or known.get(name) or self._new_files.get(name, "")
        return known[name].partition("\n")[0].strip()

    def quota(self, cgroup: str) -> int | None:
        """Return the cgroup's own limit, in microseconds a period."""
        quota = self.read(cgroup, "cpu.max").partition(" ")[0]
        return None if quota in ("max", "") else int(quota)

    def effective_cpus(self, cgroup: str) -> CpuSet:
        """Return the CPUs that the cgroup's processes may run on, by the kernel's rules.

        A partition has its CPUs whatever the cpusets above it say, and nobody else has them.
        """
        levels, available = lineage(cgroup), self.online
        candidates = [*self._populated_below, *self._threads] if self._partitions else []
        partitions = {each: cpus for each in candidates if (cpus := self._partition(each))}
        for depth, level in enumerate(lineage(cgroup), start=1):
            if level in partitions:
                levels, available = lineage(cgroup)[depth:], partitions.pop(level)
        taken = CpuSet.union(partitions.values())
        return self._inherited(levels, "cpuset.cpus", available - taken)

    def effective_mems(self, cgroup: str) -> NodeSet:
        return self._inherited(lineage(cgroup), "cpuset.mems", self.memory_nodes)

    def _inherited(self, levels: list[str], name: str, effective: CpuSet) -> CpuSet:
        for level in levels:
            # A set that is empty, offline or wholly outside the parent's stands for the parent's.
            effective = (CpuSet.parse(self.read(level, name)) & effective) or effective
        return effective

    def _partition(self, cgroup: str) -> CpuSet:
        if self.read(cgroup, "cpuset.cpus.partition") not in ("root", "isolated"):
            return EMPTY
        cpus = self.online
        for level in lineage(cgroup):
            cpus &= CpuSet.parse(self.read(level, "cpuset.cpus.exclusive"))
        return cpus

    def _await_write(self, path: Path) -> str:
        """Return what is being written to an emptied file, or nothing if the write never comes."""
        emptied = path, path.stat().st_mtime_ns
        deadline = time.monotonic() + _WRITE_TIMEOUT_S
        while not (text := path.read_text()) and emptied not in self._cut_short:
            if time.monotonic() > deadline:
                self._cut_short.add(emptied)
            time.sleep(0.001)
        return text

    def _make(self, cgroup: str, more: Mapping[str, object] | None = None) -> None:
        """Make a cgroup, which appears with all of its files at once."""
        draft = self._trash.with_name(".new")
        write_files(draft, {**self._new_files, **(more or {})})
        draft.rename(self.root / cgroup)
        self._last_read.pop(cgroup, None)

    def _path(self, names: list[str]) -> str:
        if self.driver is Driver.CGROUPFS:
            return "/".join(names)
        units = itertools.accumulate((name.replace("-", "_") for name in names), "{}-{}".format)
        return "/".join(f"{unit}.slice" for unit in units)

    def _list_threads(self, scope: str) -> None:
        self.write(scope, "cgroup.threads", "\n".join(map(str, self._threads[scope])))

    def _count_populated(self, scope: str, change: int) -> None:
        for level in lineage(scope)[:-1]:
            before = self._populated_below.pop(level, 0)
            if before + change:
                self._populated_below[level] = before + change
            if not (before and before + change):
                write_files(self.root / level, _UNPOPULATED if before else _POPULATED)
