"""Where each cgroup stands between what is wanted and what systemd and the kernel have.

    UNKNOWN ── a setting is wanted ──► DUE ── sent ──► IN_FLIGHT ── answered ──► APPLIED
       ▲                               ▲ │                 │                      │ │
       │                               │ └─ systemd is slow ┴──► BYPASSED ─ answered ┘ │
       │                               └──────────── another setting is wanted ───────┤
       └────────────────────── someone else has written the cgroup ───────────────────┘

Without systemd, a write goes from DUE straight to APPLIED. A cgroup can be due again while an
older setting is in flight, so each state has its own table.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from nri_plugin.allocation.settings import Setting
from nri_plugin.topology.cpuset import EMPTY

_NOTHING = Setting()


class WriteState(Enum):
    UNKNOWN = auto()
    """Nothing is owed to the cgroup, and nothing in it is known to be ours."""
    DUE = auto()
    IN_FLIGHT = auto()
    """systemd has been asked, and has not answered."""
    BYPASSED = auto()
    """The files have the setting, while the property is still due or in flight."""
    APPLIED = auto()

    @property
    def is_settled(self) -> bool:
        """Whether the files should by now say what is wanted."""
        return self not in (WriteState.DUE, WriteState.IN_FLIGHT)


class Writes:
    """The setting that each cgroup has in each `WriteState`, by path."""

    def __init__(self) -> None:
        self.due: dict[str, Setting] = {}
        self.in_flight: dict[str, Setting] = {}
        self.bypassed: dict[str, Setting] = {}
        self.applied: dict[str, Setting] = {}
        """Includes what is in flight, which is assumed to arrive."""

    def state(self, path: str) -> WriteState:
        if path in self.bypassed:
            return WriteState.BYPASSED
        if path in self.due:
            return WriteState.DUE
        if path in self.in_flight:
            return WriteState.IN_FLIGHT
        return WriteState.APPLIED if path in self.applied else WriteState.UNKNOWN

    def want(self, path: str, setting: Setting) -> None:
        if self.bypassed.get(path, setting) != setting:
            del self.bypassed[path]
        if self.applied.get(path) != setting:
            self.due[path] = setting
        else:
            self.due.pop(path, None)

    def owe(self, path: str, setting: Setting | None) -> None:
        """Make the whole of `setting` due, whatever was applied before."""
        self.applied.pop(path, None)
        if setting:
            self.due[path] = setting

    def invalidate(self, path: str) -> None:
        """Forget the cgroup, so that all of the next setting wanted for it is written."""
        for table in (self.applied, self.due, self.bypassed):
            table.pop(path, None)

    def invalidate_quota(self, path: str) -> None:
        if applied := self.applied.get(path):
            self.applied[path] = Setting(applied.cpus, applied.mems)
        self.bypassed.pop(path, None)

    def invalidate_all(self) -> None:
        """Forget every cgroup. Calls in flight cannot be called back, so they stay."""
        for table in (self.applied, self.due, self.bypassed):
            table.clear()

    def take_due(self, most: int | None, exists: Callable[[str], bool]) -> dict[str, Setting]:
        """Count the first `most` due settings as applied, and return the parts that differ."""
        changes = {}
        for path in sorted(self.due, key=self._turn)[:most]:
            setting, before = self.due.pop(path), self.applied.pop(path, _NOTHING)
            # systemd would invent a slice that does not exist, and leave its drop-in behind.
            if not exists(path):
                continue
            self.applied[path] = setting
            change = Setting(
                EMPTY if setting.cpus == before.cpus else setting.cpus,
                EMPTY if setting.mems == before.mems else setting.mems,
                0 if setting.quota == before.quota else setting.quota,
                setting.period,
            )
            if change.cpus or change.mems or change.quota:
                changes[path] = change
        return changes

    def _turn(self, path: str) -> int:
        """Sort cgroups that only give CPUs up first, and those that only take them last."""
        old, new = self.applied.get(path, _NOTHING).cpus, self.due[path].cpus
        return 0 if not old or new <= old else 1 if old - new else 2
