"""Finds the CPUs on which exclusivity does not hold, from what the kernel really allows."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import pod_cgroup, qos_cgroups
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.workload import Phase, Qos
from nri_plugin.enforcement.writes import Writes
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class Overlap(NamedTuple):
    """One look at the effective cpusets. A cgroup that is in the middle of a move is not judged.

    A cgroup's CPUs are among its parent's, so most containers are judged along with that.
    """

    books: Books
    cgroups: Cgroups
    writes: Writes

    def of_roots(self) -> CpuSet:
        """Return the exclusive CPUs that are open to anything but a Guaranteed pod."""
        books, cgroups = self.books, self.cgroups
        if not books.taken:
            return EMPTY
        paths = [path for root in books.roots for path in qos_cgroups(root)]
        known = {*paths, *(pod.spec.cgroup for pod in books.pods.values())}
        paths += [
            path
            for root in books.roots
            for path in cgroups.children(root)
            if path not in known and pod_cgroup(path)[0] is Qos.NONE and not cgroups.is_empty(path)
        ]
        return CpuSet.union(map(self._allowed, paths)) & books.taken

    def of_pod(self, pod: Pod) -> CpuSet:
        """Return the exclusive CPUs of other pods that are open to this Guaranteed one."""
        others = self.books.taken - pod.cpus
        return others and self._allowed(pod.spec.cgroup) & others

    def of_container(self, container: Container) -> CpuSet:
        """Return its neighbours' CPUs that are open to it; if it is exclusive, all but its own."""
        spec, pod, claim = container.spec, container.pod, container.claim
        if not (claim and pod.cpus) or spec.phase is Phase.CREATED:
            return EMPTY
        if not self.writes.state(pod.spec.cgroup).is_settled:
            return EMPTY
        beyond = self._allowed(spec.cgroup) - claim.cpus
        return beyond & pod.cpus if claim.shares else beyond

    def _allowed(self, path: str) -> CpuSet:
        if path and self.writes.state(path).is_settled and self.cgroups.exists(path):
            return self.cgroups.effective_cpus(path)
        return EMPTY
