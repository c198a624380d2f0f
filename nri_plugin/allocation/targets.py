"""What every cgroup should say, kept current at the cost of only the pods that have changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import sandbox_cgroup
from nri_plugin.allocation.settings import (
    Setting,
    has_idle_sandbox,
    pod_settings,
    pool_settings,
    runs_in_pool,
)
from nri_plugin.topology.cpuset import EMPTY

_NOTHING = Setting()


class Revision(NamedTuple):
    settings: dict[str, Setting]
    """Those derived again, whether or not they came out different."""
    dropped: list[str]
    """Cgroups that no longer need a setting."""
    followers: dict[str, Setting]
    """The pods' cgroups whose setting has changed only because the pool has moved."""


class Targets:
    """The setting of each cgroup that we maintain, by path."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self._pool = self._for_pause = EMPTY
        self._in_pool: dict[str, tuple[str, Setting]] = {}
        """For each pod whose cgroup gets the shared pool: that cgroup, and its setting without."""
        self._paths: dict[str, list[str]] = {}

    def revise(self, books: Books, changed: Iterable[str]) -> Revision:
        """Derive again the settings of the `changed` pods, and those that follow the pool."""
        # The QoS cgroups are in every revision, since they may not exist yet.
        revised, dropped, pool, uids = pool_settings(books), [], books.pool, list(changed)
        # Reserved CPUs stay in the pool, so a pod that needs it only for pause need not follow it.
        for_pause = pool & books.rules.reserved
        if for_pause != self._for_pause:
            self._for_pause, uids = for_pause, list({*uids, *self._paths})
        for uid in uids:
            settings: dict[str, Setting] = {}
            before = self._paths.pop(uid, ())
            self._in_pool.pop(uid, None)
            if pod := books.pods.get(uid):
                settings = pod_settings(books, pod)
                own = settings[pod.spec.cgroup]
                pause = sandbox_cgroup(pod.spec.cgroup, pod.spec.sandbox)
                moves_pause = pause in before or (
                    pause and pod.cpus and has_idle_sandbox(books, pod)
                )
                if moves_pause:
                    online = books.rules.machine.online
                    settings[pause] = Setting(online - pod.cpus or online)
                if runs_in_pool(pod) or (moves_pause and not for_pause):
                    self._in_pool[uid] = pod.spec.cgroup, own if own.cpus or own.quota else _NOTHING
                elif moves_pause:
                    settings[pod.spec.cgroup] = own._replace(cpus=own.cpus | for_pause)
                self._paths[uid] = list(settings)
                revised |= settings
            dropped += [path for path in before if path not in settings]
        followers: dict[str, Setting] = {}
        only_pool = Setting(pool)
        for uid in uids if pool == self._pool else self._in_pool:
            if uid in self._in_pool:
                path, own = self._in_pool[uid]
                setting = only_pool if own is _NOTHING else Setting(own.cpus | pool, *own[1:])
                (revised if path in revised else followers)[path] = setting
        self._pool = pool
        revision = Revision(revised, dropped, followers)
        self.accept(revision)
        return revision

    def accept(self, revision: Revision) -> None:
        """Enter a revision. A cgroup that is both dropped and revised starts afresh."""
        for path in revision.dropped:
            self.settings.pop(path, None)
        self.settings |= revision.followers
        self.settings |= revision.settings
