"""cpuset partitions, by which the kernel keeps every other process off a container's CPUs.

A container's cgroup can be a partition only if each of its ancestors lists its CPUs in
`cpuset.cpus.exclusive`. So CPUs are added from the top down, and removed from the bottom up.
systemd knows nothing of these files, and leaves them alone.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from nri_plugin.allocation.cgroup_paths import parent
from nri_plugin.allocation.rules import Rules
from nri_plugin.config.schema import Config, HostIsolation
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import read_text
from nri_plugin.placement.policy import CpuOption, Policy
from nri_plugin.topology.cpuset import EMPTY, CpuSet

OLDEST_KERNEL = (6, 11)

log = logging.getLogger(__name__)


def partitions_supported(host_root: Path) -> bool:
    release = re.match(r"(\d+)\.(\d+)", read_text(f"{host_root}/proc/sys/kernel/osrelease") or "")
    if release:
        return (int(release[1]), int(release[2])) >= OLDEST_KERNEL
    return any((host_root / "sys/fs/cgroup").glob("*/cpuset.cpus.exclusive"))


def wanted_isolation(setting: HostIsolation, policy: Policy) -> HostIsolation:
    """A partition confines kubelet too, so `auto` makes them only where it has CPUs to itself."""
    if setting is not HostIsolation.AUTO:
        return setting
    strict = CpuOption.STRICT_RESERVATION in policy.options
    return HostIsolation.PARTITION if strict else HostIsolation.NONE


def isolation_level(config: Config, rules: Rules) -> HostIsolation:
    level = wanted_isolation(config.host_isolation, rules.policy)
    if level is not HostIsolation.NONE and not partitions_supported(config.host_root):
        log.warning(
            "host processes can run on exclusive CPUs: partitions need Linux %d.%d", *OLDEST_KERNEL
        )
        return HostIsolation.NONE
    return level


class Partitions:
    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self.level = HostIsolation.NONE
        self.kernel_isolated = EMPTY
        self._listed: dict[str, CpuSet] = {}
        """What each `cpuset.cpus.exclusive` says, ancestors' included."""
        self._made: dict[str, CpuSet] = {}
        self.failed: dict[str, str] = {}
        """Why the kernel would not have these. Only `repair` tries them again."""

    @property
    def in_use(self) -> bool:
        return self.level is not HostIsolation.NONE or bool(self._listed)

    def discover(self, roots: Iterable[str]) -> None:
        """Learn what an earlier run left, so that it is kept or cleared like our own."""
        self._listed, self._made = {}, {}
        for root in roots:
            if not self._cgroups[root].exclusive:
                continue
            pods = self._cgroups.children(root)
            containers = [child for pod in pods for child in self._cgroups.children(pod)]
            for path in (*_lineage(root), *pods, *containers):
                if cpus := self._cgroups[path].exclusive:
                    self._listed[path] = cpus
            self._made |= {path: self._listed[path] for path in containers if path in self._listed}

    def shrink(self, wanted: Mapping[str, CpuSet]) -> None:
        """Give up what is no longer wanted. Do this before anyone else is given those CPUs."""
        for path, cpus in list(self._made.items()):
            if not cpus & wanted.get(path, EMPTY):
                self._dissolve(path)
        totals = _with_ancestors(wanted)
        for path in sorted(self._listed, key=len, reverse=True):
            if not self._listed[path] <= totals.get(path, EMPTY):
                self._list(path, self._listed[path] & totals.get(path, EMPTY))
        self.failed = {path: why for path, why in self.failed.items() if path in wanted}

    def grow(self, wanted: Mapping[str, CpuSet]) -> None:
        """Take what is wanted. Do this once everyone else has left those CPUs."""
        for path, cpus in wanted.items():
            if self._made.get(path) != cpus and path not in self.failed:
                self._make(path, cpus)

    def is_intact(self, path: str, cpus: CpuSet) -> bool:
        cgroup = self._cgroups[path]
        return (
            cgroup.partition == self._kind(cpus)
            and cgroup.exclusive == cpus
            and cgroup.effective in (cpus, None)
        )

    def repair(self, path: str, cpus: CpuSet) -> bool:
        # On Linux 6.12, reviving an invalid partition in place puts it on all the other CPUs.
        self._dissolve(path)
        for ancestor in _lineage(parent(path)):
            self._listed[ancestor] = EMPTY
            siblings = (own for made, own in self._made.items() if made.startswith(f"{ancestor}/"))
            self._list(ancestor, CpuSet.union(siblings) | cpus)
        return self._make(path, cpus)

    def _kind(self, cpus: CpuSet) -> str:
        unbalanced = self.level is HostIsolation.ISOLATED or cpus & self.kernel_isolated
        return "isolated" if unbalanced else "root"

    def _make(self, path: str, cpus: CpuSet) -> bool:
        if not self._cgroups.exists(path):
            return False
        cgroup, error = self._cgroups[path], ""
        for each in _lineage(path):
            if not cpus <= (listed := self._listed.get(each, EMPTY)):
                error = error or self._list(each, listed | cpus)
        try:
            if not error and cgroup.partition != self._kind(cpus):
                cgroup.partition = self._kind(cpus)
        except OSError as failure:
            error = str(failure)
        if not error and self.is_intact(path, cpus):
            self._made[path] = cpus
            self.failed.pop(path, None)
            return True
        why = error or f"it reads {cgroup.partition!r}, on CPUs {cgroup.effective}"
        if self.failed.get(path) != why and self._cgroups.exists(path):
            log.warning("no partition for %s, so host processes can use %s: %s", path, cpus, why)
        self.failed[path] = why
        self._dissolve(path)  # Its plain cpuset still holds.
        return False

    def _dissolve(self, path: str) -> None:
        self._made.pop(path, None)
        with suppress(OSError):
            self._cgroups[path].partition = "member"
        self._list(path, EMPTY)

    def _list(self, path: str, cpus: CpuSet) -> str:
        """Return the kernel's objection, if it has one."""
        try:
            self._cgroups[path].exclusive = cpus
        except OSError as error:
            if self._cgroups.exists(path):
                return f"{path}: {error.strerror}"
            cpus = EMPTY
        self._listed.pop(path, None)
        if cpus:
            self._listed[path] = cpus
        return ""


def _lineage(path: str) -> list[str]:
    """From the top down to the cgroup itself."""
    return [*_lineage(parent(path)), path] if path else []


def _with_ancestors(wanted: Mapping[str, CpuSet]) -> dict[str, CpuSet]:
    totals: dict[str, CpuSet] = {}
    for path, cpus in wanted.items():
        for each in _lineage(path):
            totals[each] = totals.get(each, EMPTY) | cpus
    return totals
