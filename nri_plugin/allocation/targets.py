"""What every cgroup should say, kept current at the cost of only the pods that have changed."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.settings import (
    Setting,
    partitions,
    pod_settings,
    pool_settings,
    runs_in_pool,
)
from nri_plugin.allocation.state import Pod
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class Revision(NamedTuple):
    settings: dict[str, Setting]
    """Derived again, whether or not they came out different."""
    dropped: list[str]
    """Cgroups that no longer need a setting."""
    repartitioned: bool


class Targets:
    def __init__(self, books: Books) -> None:
        self.settings: dict[str, Setting] = {}
        self.partitions: dict[str, CpuSet] = {}
        self.touched = dict(books.touched)
        """The pods whose targets lag the books, until the next revision."""
        self._books = books
        self._pool = EMPTY
        self._qos: dict[str, Setting] = {}
        self._in_pool: dict[str, Pod] = {}
        """The pods whose settings include the shared pool."""
        self._paths: dict[str, list[str]] = {}

    def revise(self, *, partitioned: bool) -> Revision:
        books, pool = self._books, self._books.pool
        touched, self.touched = self.touched, {}
        if pool.mask != self._pool.mask or len(self._qos) < 2 * len(books.roots):
            self._pool, self._qos = pool, pool_settings(books)
            touched = self._in_pool | touched
        # The QoS cgroups are in every revision, since they may not exist yet.
        revised, dropped, repartitioned = self._qos.copy(), [], False
        for uid in touched:
            settings: dict[str, Setting] = {}
            own: dict[str, CpuSet] = {}
            before = self._paths.pop(uid, ())
            self._in_pool.pop(uid, None)
            if pod := books.pods.get(uid):
                # A partition takes its CPUs from pause too, which would fall back on all others.
                if with_pool := partitioned or runs_in_pool(pod):
                    self._in_pool[uid] = pod
                settings = pod_settings(books, pod, with_pool=with_pool)
                own = partitions(pod) if partitioned else {}
                self._paths[uid] = [*settings, *own]
                revised |= settings
            for path in before:
                if path not in settings:
                    self.settings.pop(path, None)
                    dropped.append(path)
                if path in self.partitions and path not in own:
                    del self.partitions[path]
                    repartitioned = True
            if own and not own.items() <= self.partitions.items():
                self.partitions |= own
                repartitioned = True
        self.settings |= revised
        return Revision(revised, dropped, repartitioned)
