"""What every cgroup should say, kept current at the cost of only the pods that have changed."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.settings import (
    Setting,
    follows_pool,
    partitions,
    pod_settings,
    pool_settings,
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
        self._followers: dict[str, Pod] = {}
        """The pods whose settings include the shared pool."""
        self._paths: dict[str, list[str]] = {}

    def revise(self, *, partitioned: bool) -> Revision:
        books = self._books
        touched, self.touched = self.touched, {}
        if (pool := books.pool) != self._pool:
            self._pool = pool
            touched = self._followers | touched
        revised, dropped, repartitioned = pool_settings(books), [], False
        for uid in touched:
            pod = books.pods.get(uid)
            settings = pod_settings(books, pod, partitioned=partitioned) if pod else {}
            own = partitions(pod) if pod and partitioned else {}
            for path in self._paths.pop(uid, ()):
                if path not in settings:
                    self.settings.pop(path, None)
                    dropped.append(path)
                if path in self.partitions and path not in own:
                    del self.partitions[path]
                    repartitioned = True
            self._followers.pop(uid, None)
            if pod:
                self._paths[uid] = [*settings, *own]
                revised |= settings
                if partitioned or follows_pool(pod):
                    self._followers[uid] = pod
            if own and not own.items() <= self.partitions.items():
                self.partitions |= own
                repartitioned = True
        self.settings |= revised
        return Revision(revised, dropped, repartitioned)
