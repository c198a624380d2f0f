"""What every cgroup should say, kept current at the cost of only the pods that have changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.settings import Setting, pod_settings, pool_settings, runs_in_pool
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
        self._in_pool: dict[str, None] = {}
        """The pods whose settings include the shared pool."""
        self._paths: dict[str, list[str]] = {}

    def revise(self, books: Books, changed: Iterable[str], *, partitioned: bool) -> Revision:
        """Derive again the settings of the `changed` pods, and those that follow the pool."""
        uids = dict.fromkeys(changed)
        if (pool := books.pool) != self._pool:
            self._pool, uids = pool, self._in_pool | uids
        # The QoS cgroups are in every revision, since they may not exist yet.
        revised, dropped = pool_settings(books), []
        for uid in uids:
            settings: dict[str, Setting] = {}
            before = self._paths.pop(uid, ())
            self._in_pool.pop(uid, None)
            if pod := books.pods.get(uid):
                # A partition takes its CPUs from pause too, which would fall back on all others.
                if with_pool := partitioned or runs_in_pool(pod):
                    self._in_pool[uid] = None
                settings = pod_settings(books, pod, with_pool=with_pool)
                self._paths[uid] = list(settings)
                revised |= settings
            dropped += [path for path in before if path not in settings]
        for path in dropped:
            self.settings.pop(path, None)
        self.settings |= revised
        return Revision(revised, dropped)
