"""What every cgroup should say, kept current at the cost of only the pods that have changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.settings import (
    Setting,
    partitions,
    pod_settings,
    pool_settings,
    runs_in_pool,
)
from nri_plugin.topology.cpuset import EMPTY


class Revision(NamedTuple):
    settings: dict[str, Setting]
    """Those derived again, whether or not they came out different."""
    dropped: list[str]
    """Cgroups that no longer need a setting."""


class Targets:
    """The setting of each cgroup that we maintain, by path."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self._pool = EMPTY
        self._in_pool: dict[str, tuple[str, Setting]] = {}
        """For each pod whose cgroup gets the shared pool: that cgroup, and its setting without."""
        self._paths: dict[str, list[str]] = {}

    def revise(self, books: Books, changed: Iterable[str], *, partitioned: bool) -> Revision:
        """Derive again the settings of the `changed` pods, and those that follow the pool."""
        # The QoS cgroups are in every revision, since they may not exist yet.
        revised, dropped, pool, uids = pool_settings(books), [], books.pool, list(changed)
        for uid in uids:
            settings: dict[str, Setting] = {}
            before = self._paths.pop(uid, ())
            self._in_pool.pop(uid, None)
            if pod := books.pods.get(uid):
                settings = pod_settings(books, pod)
                # A partition takes its CPUs from pause too, which would fall back on all others.
                maybe = partitioned or pod.spec.annotations
                if runs_in_pool(pod) or (maybe and partitions(books, pod, for_all=partitioned)):
                    self._in_pool[uid] = pod.spec.cgroup, settings[pod.spec.cgroup]
                self._paths[uid] = list(settings)
                revised |= settings
            dropped += [path for path in before if path not in settings]
        for uid in uids if pool == self._pool else self._in_pool:
            if uid in self._in_pool:
                path, own = self._in_pool[uid]
                revised[path] = own._replace(cpus=own.cpus | pool)
        self._pool = pool
        for path in dropped:
            self.settings.pop(path, None)
        self.settings |= revised
        return Revision(revised, dropped)
