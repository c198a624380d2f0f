"""Drop-ins that give the present pool to its followers at a reload of systemd.

A follower's property lags its file, and stays behind if the daemon dies. So its slice has a link
to one drop-in with the pool, which is all that a move has to rewrite. `AllowedCPUs` adds up, so a
second drop-in gives a pod its own exclusive CPUs.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import unit_of
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.targets import Revision
from nri_plugin.config.paths import HostPaths
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.health import UNPROTECTED, HostHealth
from nri_plugin.errors import Trouble
from nri_plugin.host.drop_ins import DropIns
from nri_plugin.host.store import Stored
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_POOL_FILE, _OWN_FILE = "90-nri-cpuset-pool.conf", "91-nri-cpuset-own.conf"
"""They sort after systemd's own `50-` files, in which it keeps the properties."""
_POOL_UNIT = "nri-cpuset-pool.slice"
"""No such unit runs. Its drop-in is the one to which the links lead."""

log = logging.getLogger(__name__)


class FollowerDropIns(Actuator):
    """The actuator that keeps them. A pod that cannot have them waits for its property instead."""

    def __init__(self, host: HostPaths, health: HostHealth) -> None:
        self._pool_files, self._own_files = DropIns(host, _POOL_FILE), DropIns(host, _OWN_FILE)
        self._health, self._trouble = health, Trouble()
        self._pool: CpuSet | None = None
        """What the links lead to."""
        self._linked: dict[str, CpuSet] = {}
        """Each linked cgroup's CPUs beyond the pool."""
        self._left_over: set[str] = set()

    def start_over(self, books: Books) -> None:
        self._pool, self._linked, self._left_over = None, {}, self._units()

    def revise(self, books: Books, revision: Revision) -> None:
        try:
            self._revise(books.pool, revision)
        except OSError as error:
            self._give_up(error)
        if not revision.followers.keys() <= self._linked.keys():
            for path in [p for p in revision.followers if p.endswith(".slice")]:
                revision.settings[path] = revision.followers.pop(path)

    def audit(self, books: Books, pod: Pod | None) -> Iterator[Drift]:
        path = pod.spec.cgroup if pod else ""
        if self._pool and (own := self._linked.get(path)) is not None:
            unit = unit_of(path)
            found = self._pool_files.read(unit), self._own_files.read(unit) if own else None
            if found != (_pool_text(self._pool), _own_text(own) if own else None):
                del self._linked[path]
                try:
                    self._pool_files.write(_POOL_UNIT, _pool_text(self._pool))
                    self._link(path, own)
                except OSError as error:
                    self._give_up(error)
                    return
                yield Drift(path, Cause.DROP_IN, f"its drop-in {_POOL_FILE} was changed or gone")

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        return ["removed the drop-ins for pods in the shared pool"] if self._remove_all() else []

    def _revise(self, pool: CpuSet, revision: Revision) -> None:
        # Where new pods get no drop-in, one would keep systemd from making a slice again.
        allowed = self._health.while_away != UNPROTECTED
        followers = revision.followers if allowed else {}
        if pool != self._pool and (followers or self._linked or self._left_over):
            self._pool_files.write(_POOL_UNIT, _pool_text(pool))
            self._pool = pool
        for path in revision.dropped:
            if self._linked.pop(path, None) is not None:
                self._unlink(unit_of(path))
        for path, setting in revision.settings.items() if self._linked or self._left_over else ():
            if path in self._linked or unit_of(path) in self._left_over:
                self._left_over.discard(unit_of(path))
                if pool <= setting.cpus:
                    self._link(path, setting.cpus - pool)
                else:
                    self._linked.pop(path, None)
                    self._unlink(unit_of(path))
        while self._left_over:
            self._unlink(self._left_over.pop())
        for path, setting in followers.items():
            self._link(path, EMPTY if setting.cpus is pool else setting.cpus - pool)

    def _link(self, path: str, own: CpuSet) -> None:
        before = self._linked.get(path)
        if before is own or before == own or not path.endswith(".slice"):
            return
        unit = unit_of(path)
        self._own_files.write(unit, _own_text(own)) if own else self._own_files.remove(unit)
        if before is None:
            self._pool_files.link(unit, _POOL_UNIT)
        self._linked[path] = own

    def _unlink(self, unit: str) -> None:
        self._pool_files.remove(unit)
        self._own_files.remove(unit)

    def _units(self) -> set[str]:
        return {*self._pool_files.units(), *self._own_files.units()} - {_POOL_UNIT}

    def _give_up(self, error: OSError) -> None:
        if self._trouble.begins(str(error.strerror)):
            log.error("cannot keep the drop-ins for pods in the shared pool: %s", error)
        self._remove_all()  # Older CPUs in them would win over the properties.

    def _remove_all(self) -> bool:
        """Remove every file, and return whether a pod had any."""
        self._pool, self._linked, self._left_over, units = None, {}, set(), self._units()
        try:
            for unit in (*units, _POOL_UNIT):
                self._unlink(unit)
        except OSError as error:
            if self._trouble.begins(str(error.strerror)):
                log.error("cannot remove the drop-ins for pods in the shared pool: %s", error)
        return bool(units)


def _pool_text(pool: CpuSet) -> str:
    return f"[Slice]\nAllowedCPUs=\nAllowedCPUs={pool}"


def _own_text(own: CpuSet) -> str:
    return f"[Slice]\nAllowedCPUs={own}"
