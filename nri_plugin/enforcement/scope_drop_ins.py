"""Drop-ins that repeat what we have written to containers' scopes, for a reload of systemd.

A reload writes over those files. The daemon puts them back, but it may be away. A property would
last too, but setting one costs the container its hooks' devices, whereas a drop-in does nothing
until the reload.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import ids_in, unit_of
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.targets import Revision
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.errors import Trouble
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.drop_ins import DropIns
from nri_plugin.host.store import Stored

_FILE = "90-nri-cpuset.conf"
"""It sorts after systemd's own `50-` files, in which runc's updates end up."""

log = logging.getLogger(__name__)


class ScopeDropIns(Actuator):
    """The actuator that keeps a drop-in for each container whose cgroup has a setting of ours."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups, self._files = cgroups, DropIns(cgroups.host, _FILE)
        self._texts: dict[str, str] = {}
        """What each unit's drop-in should say."""
        self._left_over: list[str] = []
        self._trouble = Trouble()

    def start_over(self, books: Books) -> None:
        self._texts, self._left_over = {}, self._files.units()

    def revise(self, books: Books, revision: Revision) -> None:
        for path in revision.dropped:
            self._set(unit_of(path), "")
        for path, setting in revision.settings.items():
            # A new directory makes systemd read all of its own again, which pause is not worth.
            if path.endswith(".scope") and not books.containers.keys().isdisjoint(ids_in(path)):
                self._set(unit_of(path), _text(setting) if self._cgroups.exists(path) else "")
        while self._left_over:
            if (unit := self._left_over.pop()) not in self._texts:
                self._store(unit, "")

    def audit(self, books: Books, pod: Pod | None) -> Iterable[Drift]:
        containers = pod.containers.values() if pod and self._texts else ()
        for path in (each.spec.cgroup for each in containers):
            text = self._texts.get(unit := unit_of(path))
            if text and self._files.read(unit) != text and self._store(unit, text):
                yield Drift(path, Cause.DROP_IN, f"its drop-in {_FILE} was changed or gone")

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        self._texts = {}
        removed = [unit for unit in self._files.units() if self._store(unit, "")]
        return [f"removed the drop-in for {unit}" for unit in removed]

    def _set(self, unit: str, text: str) -> None:
        if self._texts.pop(unit, "") != text:
            self._store(unit, text)
        if text:
            self._texts[unit] = text

    def _store(self, unit: str, text: str) -> bool:
        try:
            self._files.write(unit, text) if text else self._files.remove(unit)
        except OSError as error:
            if self._trouble.begins(str(error.strerror)):
                log.error("cannot keep the drop-in for %s: %s", unit, error)
            return False
        return True


def _text(setting: Setting) -> str:
    lines = []
    for key, numbers in (("AllowedCPUs", setting.cpus), ("AllowedMemoryNodes", setting.mems)):
        lines += [f"{key}=", f"{key}={numbers}"] if numbers else []
    lines += ["CPUQuota="] if setting.quota == UNLIMITED else []
    return "\n".join(["[Scope]", *lines]) if lines else ""
