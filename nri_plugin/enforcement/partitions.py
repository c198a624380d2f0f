"""cpuset partitions, by which the kernel keeps every other process off a container's CPUs.

A container's cgroup can be a partition only if each of its ancestors lists its CPUs in
`cpuset.cpus.exclusive`. So CPUs are added from the top down, and removed from the bottom up.
systemd knows nothing of these files, and leaves them alone.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import lineage, parent
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.host_floor import host_cpus
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.settings import partitions
from nri_plugin.allocation.state import Container, Pod, Unmet
from nri_plugin.allocation.tuning import kept_by_host
from nri_plugin.allocation.workload import Phase
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import Config, HostIsolation
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernel import kernel_version
from nri_plugin.host.store import Stored
from nri_plugin.placement.policy import CpuOption, Policy
from nri_plugin.topology.cpuset import EMPTY, CpuSet

OLDEST_KERNEL = (6, 11)

log = logging.getLogger(__name__)


def partitions_supported(host_root: Path) -> bool:
    host = HostPaths(host_root)
    if version := kernel_version(host):
        return version >= OLDEST_KERNEL
    return any(host.ours("/sys/fs/cgroup").glob("*/cpuset.cpus.exclusive"))


def wanted_isolation(setting: HostIsolation, policy: Policy) -> HostIsolation:
    """Resolve `auto`. A partition confines kubelet too, so it needs CPUs that pods cannot use."""
    if setting is not HostIsolation.AUTO:
        return setting
    strict = CpuOption.STRICT_RESERVATION in policy.options
    return HostIsolation.PARTITION if strict else HostIsolation.NONE


def isolation_level(config: Config, rules: Rules) -> HostIsolation:
    """Return the isolation that is in force: the one wanted, if the kernel has partitions."""
    level = wanted_isolation(config.host_isolation, rules.policy)
    supported = not level.makes_partitions or partitions_supported(config.host_root)
    return level if supported else HostIsolation.NONE


class Partitions(Actuator):
    """The actuator that makes each started exclusive container's cgroup a partition."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._level = HostIsolation.NONE
        self._kernel_isolated = EMPTY
        self._wanted: dict[str, dict[str, CpuSet]] = {}
        """By pod, and then by cgroup."""
        self._unbalanced: dict[str, list[Container]] = {}
        """By pod, the containers that have `load-balancing: "false"`."""
        self._supported = False
        self._release_due = self._claim_due = False
        self._listed: dict[str, CpuSet] = {}
        """What each `cpuset.cpus.exclusive` says, ancestors' included."""
        self._made: dict[str, CpuSet] = {}
        self._failed: dict[str, str] = {}
        """Why the kernel would not have these. Only an audit tries them again."""

    def configure(self, config: Config, rules: Rules) -> None:
        self._level, self._kernel_isolated = isolation_level(config, rules), rules.isolated
        self._supported = partitions_supported(config.host_root)
        if self._level is not wanted_isolation(config.host_isolation, rules.policy):
            log.warning(
                "host processes can run on exclusive CPUs: partitions need Linux %d.%d",
                *OLDEST_KERNEL,
            )

    def start_over(self, books: Books) -> None:
        self._discover(books.roots)

    def follow(self, books: Books, outcome: Outcome) -> None:
        uids: Iterable[str] = outcome.records
        if uids and self._unbalanced:
            uids = {*uids, *self._unbalanced}  # Another pod's CPUs can decide what the host keeps.
        for uid in uids:
            pod, for_all = books.pods.get(uid), self._level.makes_partitions
            before, wanted = self._wanted.pop(uid, {}), {}
            self._unbalanced.pop(uid, None)
            if pod and (for_all or pod.spec.annotations):
                wanted = partitions(books, pod, for_all=for_all) if self._supported else {}
                asking = [c for c in pod.containers.values() if not c.pod_options.load_balancing]
                if asking:
                    self._unbalanced[uid] = asking
                if wanted and not for_all:
                    kept = host_cpus(books)
                    wanted = {path: cpus for path, cpus in wanted.items() if not cpus & kept}
            if wanted:
                self._wanted[uid] = wanted
            if wanted != before:
                self._release_due = self._claim_due = True

    def release(self) -> None:
        if not self._release_due:
            return
        self._release_due, wanted = False, self._all_wanted()
        for path, cpus in list(self._made.items()):
            if not cpus & wanted.get(path, EMPTY):
                self._dissolve(path)
        totals = _with_ancestors(wanted)
        for path in sorted(self._listed, key=len, reverse=True):
            if not self._listed[path] <= totals.get(path, EMPTY):
                self._list(path, self._listed[path] & totals.get(path, EMPTY))
        self._failed = {path: why for path, why in self._failed.items() if path in wanted}

    def claim(self) -> None:
        if not self._claim_due:
            return
        self._claim_due = False
        for path, cpus in self._all_wanted().items():
            if self._made.get(path) != cpus and path not in self._failed:
                self._make(path, cpus)

    def audit(self, books: Books, pod: Pod | None) -> Iterator[Drift]:
        # While a claim is due, others are still leaving the CPUs.
        if pod is None or self._claim_due or any(claim.pending for claim in pod.claims.values()):
            return
        for path, cpus in self._wanted.get(pod.spec.uid, {}).items():
            if not self._is_intact(path, cpus) and self._cgroups.exists(path):
                found = self._cgroups[path].partition
                if self._repair(path, cpus):
                    yield Drift(path, Cause.PARTITION, f"cpuset.cpus.partition was {found!r}")

    def unmet(self, books: Books) -> Iterator[tuple[str, Unmet]]:
        for container in (each for own in self._unbalanced.values() for each in own):
            if why := self._why_balanced(books, container):
                yield container.spec.id, Unmet("load-balancing", why)

    def _why_balanced(self, books: Books, container: Container) -> str:
        if not self._supported:
            return "partitions need Linux {}.{}".format(*OLDEST_KERNEL)
        if not self._level.makes_partitions and (kept := container.grant.cpus & host_cpus(books)):
            return kept_by_host(kept)
        if why := self._failed.get(container.spec.cgroup):
            return f"the kernel makes no partition: {why}"
        if container.spec.phase is Phase.RUNNING and not books.probe.has_seen_running(container):
            return "it runs outside its cgroup, which so cannot be a partition"
        return ""

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        self._discover(stored.roots)
        done = ["dissolved the cpuset partitions"] if self._listed else []
        self.release()
        return done

    def _all_wanted(self) -> dict[str, CpuSet]:
        return {path: cpus for own in self._wanted.values() for path, cpus in own.items()}

    def _discover(self, roots: Iterable[str]) -> None:
        """Learn what an earlier run left, so that it is kept or cleared like our own."""
        self._wanted, self._unbalanced, self._listed, self._made = {}, {}, {}, {}
        self._release_due = self._claim_due = True
        for root in roots:
            if not self._cgroups[root].exclusive:
                continue
            pods = self._cgroups.children(root)
            containers = [child for pod in pods for child in self._cgroups.children(pod)]
            for path in (*lineage(root), *pods, *containers):
                if cpus := self._cgroups[path].exclusive:
                    self._listed[path] = cpus
            self._made |= {path: self._listed[path] for path in containers if path in self._listed}

    def _is_intact(self, path: str, cpus: CpuSet) -> bool:
        cgroup = self._cgroups[path]
        return (
            cgroup.partition == self._kind(path, cpus)
            and cgroup.exclusive == cpus
            and cgroup.effective in (cpus, None)
        )

    def _repair(self, path: str, cpus: CpuSet) -> bool:
        # On Linux 6.12, reviving an invalid partition in place puts it on all the other CPUs.
        self._dissolve(path)
        for ancestor in lineage(parent(path)):
            self._listed[ancestor] = EMPTY
            siblings = (own for made, own in self._made.items() if made.startswith(f"{ancestor}/"))
            self._list(ancestor, CpuSet.union(siblings) | cpus)
        return self._make(path, cpus)

    def _kind(self, path: str, cpus: CpuSet) -> str:
        asked = any(each.spec.cgroup == path for own in self._unbalanced.values() for each in own)
        unbalanced = asked or self._level is HostIsolation.ISOLATED or cpus & self._kernel_isolated
        return "isolated" if unbalanced else "root"

    def _make(self, path: str, cpus: CpuSet) -> bool:
        if not self._cgroups.exists(path):
            return False
        cgroup, error = self._cgroups[path], ""
        for each in lineage(path):
            if not cpus <= (listed := self._listed.get(each, EMPTY)):
                error = error or self._list(each, listed | cpus)
        try:
            if not error and cgroup.partition != self._kind(path, cpus):
                cgroup.partition = self._kind(path, cpus)
        except OSError as failure:
            error = str(failure)
        if not error and self._is_intact(path, cpus):
            self._made[path] = cpus
            self._failed.pop(path, None)
            return True
        why = error or f"it reads {cgroup.partition!r}, on CPUs {cgroup.effective}"
        if self._failed.get(path) != why and self._cgroups.exists(path):
            log.warning("no partition for %s, so host processes can use %s: %s", path, cpus, why)
        self._failed[path] = why
        self._dissolve(path)  # Its plain cpuset still holds.
        return False

    def _dissolve(self, path: str) -> None:
        self._made.pop(path, None)
        with suppress(OSError):
            self._cgroups[path].partition = "member"
        self._list(path, EMPTY)

    def _list(self, path: str, cpus: CpuSet) -> str:
        """Write `cpuset.cpus.exclusive`, and return the kernel's objection if it has one."""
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


def _with_ancestors(wanted: Mapping[str, CpuSet]) -> dict[str, CpuSet]:
    totals: dict[str, CpuSet] = {}
    for path, cpus in wanted.items():
        for each in lineage(path):
            totals[each] = totals.get(each, EMPTY) | cpus
    return totals
