"""Where each cgroup stands between what is wanted and what systemd and the kernel have.

    UNKNOWN ── a setting is wanted ──► DUE ── sent ──► IN_FLIGHT ── answered ──► APPLIED
       ▲                               ▲ │                 │                      │ │
       │                               │ └─ systemd is slow ┴──► BYPASSED ─ answered ┘ │
       │                               └──────────── another setting is wanted ───────┤
       └────────────────────── someone else has written the cgroup ───────────────────┘

A write that needs no systemd goes from DUE to APPLIED. A cgroup can be due again while an
older setting is in flight, so each state has its own table.

A pod that only follows the pool takes a short cut, through `followers.py`: its file is written
first, and it counts as APPLIED while its property lags.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import chain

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
        self.widening: dict[str, Setting] = {}
        """Followers that are DUE for a wider pool, which no reply waits for."""
        self.lagging: set[str] = set()
        """Those for which systemd may have an older cpuset than the one applied."""
        self._turns: tuple[dict[str, None], ...] = ({}, {}, {})
        """The due cgroups that only give CPUs up, that swap them, and that only take them."""

    def state(self, path: str) -> WriteState:
        if path in self.bypassed:
            return WriteState.BYPASSED
        if path in self.due or path in self.widening:
            return WriteState.DUE
        if path in self.in_flight:
            return WriteState.IN_FLIGHT
        return WriteState.APPLIED if path in self.applied else WriteState.UNKNOWN

    def is_at_rest(self, path: str) -> bool:
        """Whether the files say what was applied, and nothing but a wider pool is on its way."""
        busy = path in self.due or path in self.in_flight or path in self.bypassed
        return path in self.applied and not busy

    def want(self, path: str, setting: Setting) -> None:
        if self.bypassed.get(path, setting) != setting:
            del self.bypassed[path]
        if (self.due.get(path) or self.widening.get(path, setting)).cpus != setting.cpus:
            self.lagging.add(path)  # A reload may have read the older one from a drop-in.
        differs = self.applied.get(path) != setting or path in self.lagging
        self._set_due(path, setting if differs else None)

    def owe(self, path: str, setting: Setting | None) -> None:
        """Make the whole of `setting` due, whatever was applied before."""
        self.applied.pop(path, None)
        self._set_due(path, setting or self.due.get(path))

    def invalidate(self, path: str) -> None:
        """Forget the cgroup, so that all of the next setting wanted for it is written."""
        self._set_due(path, None)
        self.lagging.discard(path)
        for table in (self.applied, self.bypassed):
            table.pop(path, None)

    def invalidate_quota(self, path: str) -> None:
        if applied := self.applied.get(path):
            self.applied[path] = Setting(applied.cpus, applied.mems)
        self.bypassed.pop(path, None)

    def invalidate_all(self) -> None:
        """Forget every cgroup. Calls in flight cannot be called back, so they stay."""
        for table in (self.applied, self.due, self.bypassed, self.widening, self.lagging):
            table.clear()
        self._turns = ({}, {}, {})

    def next_due(self, calls: int, needs_call: Callable[[str], bool]) -> list[str]:
        """List the due cgroups whose turn it is, as far as this many `calls` to systemd go."""
        paths = []
        for path in chain(*self._turns):
            calls -= needs_call(path)
            if calls < 0:
                break
            paths.append(path)
        return paths

    def take(self, paths: Iterable[str], exists: Callable[[str], bool]) -> dict[str, Setting]:
        """Count these due settings as applied, and return the parts that differ."""
        changes = {}
        for path in paths:
            setting, before = self.due[path], self.applied.pop(path, _NOTHING)
            self._set_due(path, None)
            if path in self.lagging:  # With any other property, systemd would write the old pool.
                self.lagging.remove(path)
                before = before._replace(cpus=EMPTY)
            # systemd would invent a slice that does not exist, and leave its drop-in behind.
            if not exists(path):
                continue
            self.applied[path] = setting
            change = Setting(
                EMPTY if setting.cpus == before.cpus else setting.cpus,
                EMPTY if setting.mems == before.mems else setting.mems,
                0 if setting.quota == before.quota else setting.quota,
                setting.period,
                0 if setting.weight == before.weight else setting.weight,
            )
            if change.cpus or change.mems or change.quota or change.weight:
                changes[path] = change
        return changes

    def _set_due(self, path: str, setting: Setting | None) -> None:
        self.due.pop(path, None)
        self.widening.pop(path, None)
        for turn in self._turns:
            turn.pop(path, None)
        if setting:
            old, new = self.applied.get(path, _NOTHING).cpus, setting.cpus
            self.due[path] = setting
            self._turns[0 if not old or new <= old else 1 if old - new else 2][path] = None
