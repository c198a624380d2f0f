"""Cgroups of Guaranteed pods that run something of which the runtime has not told us."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from nri_plugin.allocation.cgroup_paths import ids_in, parent, pod_cgroup
from nri_plugin.allocation.workload import Qos
from nri_plugin.engine.engine import Engine
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.pacing import paced

_SANDBOX_GRACE = 40
_MOST_IN_A_POD = 16
_FIRST_PAUSE, _LONGEST_PAUSE = 20, 1200
"""Rounds without asking, after a list that explained nothing. Each further one doubles them."""


class UnknownCgroups:
    """Finds such cgroups, and has the runtime list its containers if one stays.

    A privileged pod can make cgroups of its own, and a container that starts while we reconnect is
    not pinned. So a pod that a list does not explain is never asked about again.
    """

    def __init__(self, engine: Engine, resynchronize: Callable[[str], bool]) -> None:
        self._engine, self._resynchronize = engine, resynchronize
        self._cgroups = Cgroups(engine.config.host)
        self._rounds_seen: Counter[str] = Counter()
        self._asked_about: set[str] = set()
        """The cgroups that the latest list should explain."""
        self._unexplained_pods: set[str] = set()
        self._pause, self._rounds_to_wait = _FIRST_PAUSE, 0

    async def in_pod(self, cgroup: str, sandbox: str, rest: float) -> set[str]:
        unknown: set[str] = set()
        if cgroup not in self._unexplained_pods:
            async for path in paced(self._cgroups.each_child(cgroup), rest):
                if not self._is_known(path, sandbox) and not self._cgroups.is_empty(path):
                    unknown.add(path)
                if len(unknown) == _MOST_IN_A_POD:
                    break
        return unknown

    async def in_unknown_pods(self, rest: float) -> set[str]:
        books, unknown = self._engine.books, set()
        known = {pod.spec.cgroup for pod in books.pods.values()}
        for root in books.roots:
            async for path in paced(self._cgroups.each_child(root), rest):
                if path not in known and pod_cgroup(path)[0] is Qos.GUARANTEED:
                    unknown |= await self.in_pod(path, "", rest)
        return unknown

    def ask_about(self, unknown: set[str]) -> None:
        """Ask for a Synchronize if one of these cgroups has stayed unknown."""
        self._judge_last_list()
        unknown = {path for path in unknown if parent(path) not in self._unexplained_pods}
        self._rounds_seen = Counter({path: self._rounds_seen[path] + 1 for path in unknown})
        lasting = {path for path, n in self._rounds_seen.items() if n > 1 and n > self._grace(path)}
        if self._rounds_to_wait:
            self._rounds_to_wait -= 1
        elif lasting and self._resynchronize(
            f"we want a fresh list, to learn about {min(lasting)}"
        ):
            self._asked_about = lasting

    def _judge_last_list(self) -> None:
        asked, self._asked_about = self._asked_about, set()
        self._unexplained_pods = set(filter(self._cgroups.exists, self._unexplained_pods))
        if not asked:
            return
        sandboxes = {pod.spec.cgroup: pod.spec.sandbox for pod in self._engine.books.pods.values()}
        left = {path for path in asked if not self._is_known(path, sandboxes.get(parent(path), ""))}
        self._unexplained_pods |= set(map(parent, left))
        if left == asked:
            self._rounds_to_wait, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        else:
            self._pause = _FIRST_PAUSE

    def _is_known(self, path: str, sandbox: str) -> bool:
        books = self._engine.books
        return any(
            each == sandbox or each in books.containers or each in books.ended
            for each in filter(None, ids_in(path))
        )

    def _grace(self, path: str) -> int:
        """Return how many rounds a cgroup may stay unknown.

        A sandbox is reported only once its network is up. It comes first, and has least weight.
        """
        is_alone = all(each == path for each in self._cgroups.each_child(parent(path)))
        return _SANDBOX_GRACE if is_alone or self._cgroups[path].weight == "1" else 1
