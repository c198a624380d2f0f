"""Compares the cgroups with what they should say, and repairs and counts what differs."""

from __future__ import annotations

import logging

from nri_plugin.allocation.cgroup_paths import qos_cgroups
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.workload import Phase
from nri_plugin.engine.engine import Node
from nri_plugin.topology.cpuset import EMPTY

_PERSISTENT = 3
"""Repairs of one setting after which something must be undoing it."""
_FORGIVEN_AFTER = 100
"""Rounds without a repair after which a setting's record is wiped."""

log = logging.getLogger(__name__)


class Drift:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._round = 0
        self._repairs: dict[tuple[str, Cause], tuple[int, int]] = {}
        """How often each setting has been repaired, and in which round last."""
        self.overlap = EMPTY
        """The exclusive CPUs that this round has found open to others."""

    def begin_round(self) -> None:
        self._round += 1
        self.overlap = EMPTY
        oldest = self._round - _FORGIVEN_AFTER
        self._repairs = {key: each for key, each in self._repairs.items() if each[1] > oldest}

    def check_roots(self) -> None:
        for root in self._node.books.roots:
            self._check_root(root)
            for path in qos_cgroups(root):
                self._check_applied(path)

    def check_pod(self, pod: Pod) -> None:
        """A Guaranteed one."""
        self._check_applied(pod.spec.cgroup)
        for container in pod.containers.values():
            self._check_container(container)

    def check_shared(self, container: Container) -> bool:
        """It needs no cpuset, and must not have a narrow one. Return whether it has the file."""
        path, books = container.spec.cgroup, self._node.books
        found = self._node.cgroups[path].cpus if path else None
        if found and not books.pool <= found:
            online = books.rules.machine.online
            self._repair(
                path, Setting(online), Cause.CPUSET, f"cpuset.cpus was {found}, not {online}"
            )
        return found is not None

    def _check_root(self, root: str) -> None:
        """We set nothing here, but a cpuset that someone else does would override all of ours."""
        books, found = self._node.books, self._node.cgroups[root].cpus
        needed = books.taken | (books.pool - books.rules.reserved)
        if found and not needed <= found:
            self.overlap |= books.taken - found
            wrong = f"cpuset.cpus was {found}, which leaves out {needed - found}"
            self._repair(root, Setting(found | needed), Cause.CPUSET, wrong)

    def _check_applied(self, path: str) -> None:
        enforcer = self._node.enforcer
        if (setting := enforcer.targets.settings.get(path)) and enforcer.is_settled(path):
            if enforcer.has_applied(path):
                self._compare(path, setting, ours=True)
            elif self._node.cgroups.exists(path):
                enforcer.repair(path, setting)  # It has only now appeared.

    def _check_container(self, container: Container) -> None:
        node, spec, claim = self._node, container.spec, container.claim
        path, enforcer = spec.cgroup, node.enforcer
        if not path or spec.phase is Phase.CREATED or not enforcer.is_settled(path):
            return
        if claim and claim.pending:
            return  # The runtime is at work on it, and either size is right.
        if claim and claim.grant.cpus:
            expected = Setting(claim.grant.active, spec.mems, UNLIMITED, spec.size.period)
            self._compare(path, expected, ours=container.confined)
            self._check_partition(path)
        elif container.confined:
            self._check_applied(path)
        else:
            self.check_shared(container)

    def _compare(self, path: str, setting: Setting, *, ours: bool) -> None:
        """`ours` says that we wrote its cpuset, so the file has to be there."""
        node, cgroup = self._node, self._node.cgroups[path]
        online, found = node.books.rules.machine.online, cgroup.cpus
        if found is None and ours and node.cgroups.exists(path):
            found = EMPTY
        if setting.cpus and found is not None and found & online != setting.cpus:
            self.overlap |= ((found or online) - setting.cpus) & node.books.taken
            wrong = f"cpuset.cpus was {found or 'empty'}, not {setting.cpus}"
            self._repair(path, Setting(setting.cpus), Cause.CPUSET, wrong)
        if setting.mems and (mems := cgroup.mems) is not None and mems != setting.mems:
            wrong = f"cpuset.mems was {mems or 'empty'}, not {setting.mems}"
            self._repair(path, Setting(mems=setting.mems), Cause.CPUSET, wrong)
        # Any limit will do where one is wanted: after a resize, kubelet's is newer than ours.
        quota = cgroup.quota if setting.quota else None
        if quota and (quota[0] == UNLIMITED) != (setting.quota == UNLIMITED):
            wrong = f"cpu.max had {'no quota' if quota[0] == UNLIMITED else quota[0]}"
            self._repair(path, setting._replace(cpus=EMPTY, mems=EMPTY), Cause.QUOTA, wrong)

    def _check_partition(self, path: str) -> None:
        enforcer = self._node.enforcer
        cpus, partitions = enforcer.targets.partitions.get(path), enforcer.partitions
        if cpus and not enforcer.busy and not partitions.is_intact(path, cpus):
            found = self._node.cgroups[path].partition
            if self._node.cgroups.exists(path) and partitions.repair(path, cpus):
                self._count(path, Cause.PARTITION, f"cpuset.cpus.partition was {found!r}")

    def _repair(self, path: str, setting: Setting, cause: Cause, wrong: str) -> None:
        self._node.enforcer.repair(path, setting)
        self._count(path, cause, wrong)

    def _count(self, path: str, cause: Cause, wrong: str) -> None:
        before, _ = self._repairs.get((path, cause), (0, 0))
        self._repairs[path, cause] = before + 1, self._round
        self._node.books.report(Kind.DRIFT_REPAIRED, cause, path, wrong, repeats=before)
        if before + 1 == _PERSISTENT:
            log.warning(
                "something keeps undoing our setting on the cgroup %s (%s). Look for another CPU "
                "manager, tuned, or a systemd drop-in. Repairs go on, counted but not logged",
                path,
                wrong,
            )
