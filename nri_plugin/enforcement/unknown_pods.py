"""Keeps the cgroups of Guaranteed pods that the books do not have within the shared pool.

kubelet makes a pod's cgroup before it mounts the volumes, and the runtime reports the pod only
once pause is running. A pod whose sandbox has stopped may get another in the same way.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import pod_cgroup
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.targets import Revision
from nri_plugin.allocation.workload import Qos
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.errors import Trouble
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.inotify import ChildWatch
from nri_plugin.host.store import Stored
from nri_plugin.topology.cpuset import EMPTY, CpuSet

log = logging.getLogger(__name__)


class UnknownPods(Actuator):
    """The actuator that finds those cgroups, and has them move along with the pool."""

    def __init__(self, cgroups: Cgroups, cpusets: Cpusets) -> None:
        self._cgroups, self._cpusets = cgroups, cpusets
        self._watch = ChildWatch(cgroups.mount, self._act)
        self._unwatchable = Trouble()
        self._roots: frozenset[str] = frozenset()
        self._pool = EMPTY
        self._cpus: dict[str, CpuSet] = {}
        """The cpuset of each unknown pod's cgroup."""
        self._ended: set[str] = set()
        """Those whose sandbox has stopped, and whose cpusets are narrowed but not widened.

        They are about to go, and a call for a slice that has just gone leaves a file behind.
        """

    def start_over(self, books: Books) -> None:
        self._cpus, self._ended, self._watch.incomplete = {}, set(), True

    def revise(self, books: Books, revision: Revision) -> None:
        pool, moved = books.pool, books.pool != self._pool
        self._pool = pool
        if moved or any(path in revision.settings for path in self._cpus):
            self._watch.poll()
        for path in [path for path in self._cpus if path in revision.settings]:
            self._forget(path)  # The runtime has reported it.
            if path in self._watch.new:
                revision.dropped.append(path)
        for path in list(filter(self._is_pod, revision.dropped)):
            if path not in revision.settings and self._cgroups.exists(path):
                revision.dropped.remove(path)
                self._ended.add(path)
                self._give(revision, path, pool)
        if self._watch.incomplete or books.roots != self._roots or (moved and self._unwatchable):
            self._list(books, revision)
        while self._watch.new:
            path = self._watch.new.pop()
            if self._is_unknown(path):
                self._ended.discard(path)
                revision.dropped.append(path)  # What was written to a namesake does not count.
                self._give(revision, path, pool)
        for path, cpus in list(self._cpus.items()) if moved else ():
            if self._cgroups.exists(path):
                self._give(revision, path, (cpus & pool if path in self._ended else EMPTY) or pool)
            else:
                self._drop(revision, path)

    def audit(self, books: Books, pod: Pod | None) -> Iterator[Drift]:
        if pod is None:
            self._watch.incomplete = True
            self._cpusets.push()
            for path in list(self._cpus):
                yield from self._cpusets.audit_cgroup(books, path)

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        """Stop watching. These cpusets are cleared along with all other pods'."""
        self._watch.clear()
        return []

    def _act(self) -> None:
        self._watch.new = set(filter(self._is_unknown, self._watch.new))
        if self._watch.new or self._watch.incomplete:
            self._cpusets.push()

    def _is_unknown(self, path: str) -> bool:
        return path in self._cpus or (not self._cpusets.maintains(path) and self._is_pod(path))

    def _list(self, books: Books, revision: Revision) -> None:
        self._watch.incomplete, self._roots = False, books.roots
        for root in books.roots:
            self._keep_watch(root)
        present = {path for root in books.roots for path in self._cgroups.each_child(root)}
        for path in self._cpus.keys() - present:
            self._drop(revision, path)
        self._watch.new |= present - self._cpus.keys()

    def _keep_watch(self, root: str) -> None:
        try:
            self._watch.renew(root)
        except OSError as error:
            if self._unwatchable.begins(str(error)) and self._cgroups.exists(root):
                log.warning("cannot watch %s for new pods: inotify says %s", root, error)
        else:
            self._unwatchable.ends()

    def _give(self, revision: Revision, path: str, cpus: CpuSet) -> None:
        self._cpus[path] = cpus
        revision.settings[path] = Setting(cpus)

    def _drop(self, revision: Revision, path: str) -> None:
        self._forget(path)
        revision.settings.pop(path, None)
        revision.dropped.append(path)

    def _forget(self, path: str) -> None:
        del self._cpus[path]
        self._ended.discard(path)

    @staticmethod
    def _is_pod(path: str) -> bool:
        return pod_cgroup(path) == (Qos.GUARANTEED, path)
