"""Compares cpusets and quotas in the cgroups with what they should be, and repairs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import qos_cgroups
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.settings import UNLIMITED, Setting, container_setting
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.targets import Targets
from nri_plugin.allocation.workload import Phase
from nri_plugin.enforcement.actuator import Drift
from nri_plugin.enforcement.writes import Writes, WriteState
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.topology.cpuset import EMPTY


class Audit(NamedTuple):
    """One look at the cgroups. Each method repairs what it finds wrong, and yields it."""

    books: Books
    cgroups: Cgroups
    targets: Targets
    writes: Writes
    repair: Callable[[str, Setting], None]

    def of_roots(self) -> Iterator[Drift]:
        for root in self.books.roots:
            yield from self._root(root)
            for path in qos_cgroups(root):
                yield from self.of_maintained(path)

    def _root(self, root: str) -> Iterator[Drift]:
        """Widen a cpuset that someone has put above all pods, since it overrides ours."""
        books, found = self.books, self.cgroups[root].cpus
        needed = books.taken | (books.pool - books.rules.reserved)
        if found and not needed <= found:
            self.repair(root, Setting(found | needed))
            wrong = f"cpuset.cpus was {found}, which leaves out {needed - found}"
            yield Drift(root, Cause.CPUSET, wrong)

    def of_maintained(self, path: str) -> Iterator[Drift]:
        setting, state = self.targets.settings.get(path), self.writes.state(path)
        if setting and state is WriteState.UNKNOWN:
            if self.cgroups.exists(path):
                self.repair(path, setting)  # It has only now appeared.
        elif setting and state.is_settled:
            yield from self._compare(path, setting, ours=True)

    def of_container(self, container: Container) -> Iterator[Drift]:
        path, claim = container.spec.cgroup, container.claim
        if not path or container.spec.phase is Phase.CREATED:
            return
        if claim is None:
            yield from self._inheriting(path)
        elif claim.pending or not self.writes.state(path).is_settled:
            return  # The runtime or systemd is at work on it.
        elif claim.grant.cpus:
            expected = container_setting(self.books, container)
            yield from self._compare(path, expected, ours=container.overridden)
        elif container.overridden:
            yield from self.of_maintained(path)
        else:
            yield from self._inheriting(path)

    def _inheriting(self, path: str) -> Iterator[Drift]:
        """Widen the cpuset of a shared container, which should leave its parent to decide."""
        online = self.books.rules.machine.online
        for each in self.cgroups.with_sub_cgroup(path):
            if (found := self.cgroups[each].cpus) and not self.books.pool <= found:
                self.repair(path, Setting(online))
                yield Drift(path, Cause.CPUSET, f"cpuset.cpus was {found}, not {online}")

    def _compare(self, path: str, setting: Setting, *, ours: bool) -> Iterator[Drift]:
        """Compare one cgroup with a setting. If its cpuset is `ours`, the file has to be there."""
        for each in self.cgroups.with_sub_cgroup(path):
            yield from self._compare_files(path, each, setting, ours=ours)

    def _compare_files(
        self, path: str, read: str, setting: Setting, *, ours: bool
    ) -> Iterator[Drift]:
        """Compare the files of `read`, which is `path` or its sub-cgroup. A repair mends both."""
        cgroup, online = self.cgroups[read], self.books.rules.machine.online
        found = cgroup.cpus
        if found is None and ours and self.cgroups.exists(read):
            found = EMPTY
        if setting.cpus and found is not None and found & online != setting.cpus:
            self.repair(path, Setting(setting.cpus))
            wrong = f"cpuset.cpus was {found or 'empty'}, not {setting.cpus}"
            yield Drift(path, Cause.CPUSET, wrong)
        if setting.mems and (mems := cgroup.mems) is not None and mems != setting.mems:
            self.repair(path, Setting(mems=setting.mems))
            yield Drift(
                path, Cause.CPUSET, f"cpuset.mems was {mems or 'empty'}, not {setting.mems}"
            )
        # Any limit will do where one is wanted: after a resize, kubelet's is newer than ours.
        quota = cgroup.quota if setting.quota else None
        if quota and (quota[0] == UNLIMITED) != (setting.quota == UNLIMITED):
            self.repair(path, setting._replace(cpus=EMPTY, mems=EMPTY))
            wrong = f"cpu.max had {'no quota' if quota[0] == UNLIMITED else quota[0]}"
            yield Drift(path, Cause.QUOTA, wrong)


class ReturnedQuotas:
    """Tells a pod's quota that has drifted from one that kubelet has put back for a resize.

    The runtime tells us of the resize only afterwards, so the verdict waits for the next audit.
    """

    def __init__(self) -> None:
        self._suspects: dict[str, Drift] = {}

    def excuse(self, path: str) -> None:
        self._suspects.pop(path, None)

    def without_resizes(self, pod: Pod, found: Iterable[Drift]) -> Iterator[Drift]:
        """Yield what was found, but a quota only if no resize has excused it by the next audit."""
        if unexplained := self._suspects.pop(pod.spec.cgroup, None):
            yield unexplained
        for drift in found:
            if drift.cause is not Cause.QUOTA:
                yield drift
            elif not any(refusal.resize for refusal in pod.refused.values()):
                self._suspects[drift.where] = drift
