"""Cgroups of Guaranteed pods that run something of which the runtime has not told us."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from nri_plugin.allocation.cgroup_paths import ids_in, qos_cgroups
from nri_plugin.allocation.state import Pod
from nri_plugin.engine.engine import Engine
from nri_plugin.host.cgroups import Cgroups

_SANDBOX_GRACE = 40


class UnknownCgroups:
    """Finds such cgroups, and has the runtime list its containers if one stays."""

    def __init__(self, engine: Engine, resynchronize: Callable[[str], bool]) -> None:
        self._engine, self._resynchronize = engine, resynchronize
        self._cgroups = Cgroups(engine.config.host)
        self._rounds_seen: Counter[str] = Counter()
        self._asked_about: set[str] = set()

    def in_pod(self, pod: Pod) -> set[str]:
        known = {container.spec.cgroup for container in pod.containers.values()}
        ids = {pod.spec.sandbox, *(container.spec.id for container in pod.containers.values())}
        return {
            path
            for path in self._cgroups.children(pod.spec.cgroup)
            if path not in known and self._is_unknown(path, ids)
        }

    def in_unknown_pods(self) -> set[str]:
        books, cgroups = self._engine.books, self._cgroups
        known = {pod.spec.cgroup for pod in books.pods.values()}
        return {
            path
            for root in books.roots
            for pod in set(cgroups.children(root)) - known - set(qos_cgroups(root))
            for path in cgroups.children(pod)
            if self._is_unknown(path, set())
        }

    def ask_about(self, unknown: set[str]) -> None:
        """Ask for one Synchronize for each cgroup that has stayed unknown."""
        self._rounds_seen = Counter({path: self._rounds_seen[path] + 1 for path in unknown})
        self._asked_about &= unknown
        lasting = {path for path in unknown if self._rounds_seen[path] > self._grace(path)}
        new = lasting - self._asked_about
        if new and self._resynchronize(f"we want a fresh list, to learn about {min(new)}"):
            self._asked_about |= lasting

    def _is_unknown(self, path: str, known: set[str]) -> bool:
        ids, ended = ids_in(path), self._engine.books.ended.keys()
        return known.isdisjoint(ids) and ended.isdisjoint(ids) and not self._cgroups.is_empty(path)

    def _grace(self, path: str) -> int:
        """Return how many rounds a cgroup may stay unknown.

        A sandbox, which has the least weight, is reported only once its network is up.
        """
        return _SANDBOX_GRACE if self._cgroups[path].weight == "1" else 1
