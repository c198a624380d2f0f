"""The cgroup v2 tree, as files. Paths are relative to its root.

Any cgroup can vanish at any moment, so a read of one that is not there gives None.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from cgroupspy.controllers import Controller
from cgroupspy.interfaces import BaseFileInterface
from cgroupspy.nodes import Node

from nri_plugin.allocation.cgroup_paths import parent
from nri_plugin.allocation.runtimes import SUB_CGROUP
from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.allocation.workload import DEFAULT_PERIOD_US
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.kernelfile import read_text, write_text
from nri_plugin.topology.cpuset import EMPTY, CpuSet

DEFAULT_WEIGHT = 100

_NO_LIMIT_BYTES = 1 << 62
# The self-check reads the same few lists hundreds of times a round.
_parse = lru_cache(maxsize=32)(CpuSet.parse_or_empty)


class _CpuList(BaseFileInterface):  # type: ignore[misc]
    def sanitize_get(self, value: str | None) -> CpuSet | None:
        return None if value is None else _parse(value)


class _CpuMax(BaseFileInterface):  # type: ignore[misc]
    def sanitize_get(self, value: str | None) -> tuple[int, int] | None:
        if not value:
            return None
        quota, _, period = value.partition(" ")
        return (
            int(quota) if quota.isdecimal() else UNLIMITED,
            int(period) if period.isdecimal() else DEFAULT_PERIOD_US,
        )

    def sanitize_set(self, value: tuple[int, int]) -> str:
        quota, period = value
        return f"{'max' if quota == UNLIMITED else quota} {period}"


class Cgroup(Controller):  # type: ignore[misc]
    """One cgroup's files. cgroupspy's own controllers know only those of cgroup v1."""

    cpus: CpuSet | None = _CpuList("cpuset.cpus")
    mems: CpuSet | None = _CpuList("cpuset.mems")
    effective: CpuSet | None = _CpuList("cpuset.cpus.effective")
    exclusive: CpuSet | None = _CpuList("cpuset.cpus.exclusive")
    partition: str | None = BaseFileInterface("cpuset.cpus.partition")
    quota: tuple[int, int] | None = _CpuMax("cpu.max")
    weight: str | None = BaseFileInterface("cpu.weight")
    events: str | None = BaseFileInterface("cgroup.events")
    subtree_control: str | None = BaseFileInterface("cgroup.subtree_control")

    def __init__(self, mount: str, path: str) -> None:
        super().__init__(Node(f"{mount}/{path}"))
        self._mount, self._path = mount, path

    def filepath(self, filename: bytes) -> bytes:
        return b"%b/%b" % (self.node.name, filename)

    def get_property(self, filename: bytes) -> str | None:
        """Read a file, or return None where cgroupspy would raise."""
        return read_text(self.filepath(filename))

    def set_property(self, filename: bytes, value: object) -> None:
        missing = filename == b"cpuset.cpus" and not os.access(self.filepath(filename), os.F_OK)
        if missing and os.path.isdir(self.node.name):
            self._parent.enable_cpuset()
        # Without the newline, an empty value would be no write at all.
        super().set_property(filename, f"{value}\n")

    def enable_cpuset(self) -> None:
        """Give its children cpuset files, which the QoS cgroups lack until a container has run."""
        if "cpuset" not in (self.subtree_control or ""):
            if self._path:
                self._parent.enable_cpuset()
            self.subtree_control = "+cpuset"

    @property
    def _parent(self) -> Cgroup:
        return _cgroup_at(self._mount, parent(self._path))


_cgroup_at = lru_cache(maxsize=512)(Cgroup)


class Cgroups:
    """The whole tree."""

    def __init__(self, host: HostPaths) -> None:
        self.host = host
        self.mount = str(host.ours("/sys/fs/cgroup"))

    def __getitem__(self, path: str) -> Cgroup:
        return _cgroup_at(self.mount, path)

    def exists(self, path: str) -> bool:
        return os.access(f"{self.mount}/{path}", os.F_OK)

    def children(self, path: str) -> list[str]:
        return list(self.each_child(path))

    def each_child(self, path: str) -> Iterator[str]:
        """Yield the children as they are read, since there can be any number."""
        with suppress(OSError), os.scandir(f"{self.mount}/{path}") as entries:
            yield from (f"{path}/{entry.name}" for entry in entries if entry.is_dir())

    def with_sub_cgroup(self, path: str) -> list[str]:
        """List the cgroup, and the child in which crun repeats a container's settings if any."""
        child = f"{path}/{SUB_CGROUP}"
        return [path, child] if path.endswith(".scope") and self.exists(child) else [path]

    def threads(self, cgroup: str, deadline: float) -> Iterator[int]:
        """Yield the threads in and below a cgroup, as far as they can be listed by the deadline.

        The oldest and the newest come first, which are the likeliest to be pinned.
        """
        threads: list[int] = []
        unread = [cgroup] if cgroup else []
        while unread and time.monotonic() < deadline:
            path = unread.pop()
            unread += self.children(path)
            with suppress(OSError), open(f"{self.mount}/{path}/cgroup.threads", "rb", 0) as file:
                threads += map(int, filter(bytes.isdigit, file.read().split()))
        # A thread outside our pid namespace is listed as 0, which to a system call means ourselves.
        threads = sorted(filter(None, threads))
        for at in range(len(threads)):
            yield threads[-1 - at // 2 if at % 2 else at // 2]

    def effective_cpus(self, path: str) -> CpuSet:
        """Return the CPUs on which the kernel lets the cgroup's processes run."""
        cgroup = self[path]
        if (effective := cgroup.effective) is not None or not path:
            return effective or EMPTY
        # A cpuset that is absent, empty, offline or wholly outside the parent's stands for that.
        above = self.effective_cpus(parent(path))
        return (cgroup.cpus or EMPTY) & above or above

    def weight_of(self, path: str) -> int:
        text = self[path].weight or ""
        return int(text) if text.isdecimal() else DEFAULT_WEIGHT

    def is_empty(self, path: str) -> bool:
        return "populated 0" in (self[path].events or "")

    def hugepage_limit(self, path: str, page_bytes: int) -> int:
        """Return the limit in bytes, or 0 where there is none."""
        shift, unit = next(
            each for each in ((30, "G"), (20, "M"), (10, "K")) if page_bytes >> each[0]
        )
        text = read_text(f"{self.mount}/{path}/hugetlb.{page_bytes >> shift}{unit}B.max") or ""
        return int(text) if text.isdecimal() and int(text) < _NO_LIMIT_BYTES else 0

    def write_cpus(self, path: str, cpus: CpuSet) -> None:
        """Change a cpuset that the cgroup has already, at the least cost. Raises OSError."""
        write_text(f"{self.mount}/{path}/cpuset.cpus", str(cpus))

    def has_cpus(self, path: str, cpus: CpuSet) -> bool:
        """Whether the cgroup's own cpuset is this one, at the least cost."""
        return read_text(f"{self.mount}/{path}/cpuset.cpus") == str(cpus)

    def write(self, path: str, setting: Setting) -> None:
        """Write a setting to the cgroup's files, and to crun's copies of them. Raises OSError."""
        for cgroup in map(self.__getitem__, self.with_sub_cgroup(path)):
            if setting.cpus:
                cgroup.cpus = setting.cpus
            if setting.mems:
                cgroup.mems = setting.mems
            if setting.quota:
                cgroup.quota = setting.quota, setting.period
        if setting.weight:
            self[path].weight = str(setting.weight)
