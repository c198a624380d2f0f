"""`hostIsolation: slices`: the host's daemons leave exclusive CPUs, by their slices' cpusets.

Any value on such a slice that we have not written is the operator's. It is saved, narrowed, and
put back when we stop looking after the slice.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import lineage, parent
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.host_floor import fewest_cpus, host_cpus, host_weight
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.targets import Revision
from nri_plugin.config.schema import Config, HostIsolation
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.health import HostHealth
from nri_plugin.enforcement.slice_originals import SliceOriginals
from nri_plugin.errors import Trouble
from nri_plugin.host.cgroups import DEFAULT_WEIGHT, Cgroups
from nri_plugin.host.daemon_cgroups import USERS, daemon_cgroups
from nri_plugin.host.inotify import WriteWatch
from nri_plugin.host.store import Stored
from nri_plugin.host.systemd import Unreachable
from nri_plugin.topology.cpuset import CpuSet

log = logging.getLogger(__name__)


class HostSlices(Actuator):
    """The actuator that has the host's cgroups move along with the pods', down to the floor."""

    def __init__(
        self, cgroups: Cgroups, cpusets: Cpusets, originals: SliceOriginals, health: HostHealth
    ) -> None:
        self._cgroups, self._cpusets = cgroups, cpusets
        self._originals, self._health = originals, health
        self._watch = WriteWatch(cgroups.mount, (b"cpuset.cpus", b"cpu.weight"), self._written)
        self._wanted = False
        self._paths: list[str] | None = None
        self._roots: frozenset[str] = frozenset()
        self._taken: CpuSet | None = None
        """What `_settings` were derived from, or None if they have to be derived again."""
        self._settings: dict[str, Setting] = {}
        self._drift: dict[tuple[str, Cause], Drift] = {}
        """What has been put right since the last audit."""
        self._giving_back: asyncio.Task[None] | None = None
        self._trouble = Trouble()

    def configure(self, config: Config, rules: Rules) -> None:
        self._wanted, self._taken = config.host_isolation is HostIsolation.SLICES, None

    def start_over(self, books: Books) -> None:
        self._settings, self._paths, self._taken = {}, None, None

    def revise(self, books: Books, revision: Revision) -> None:
        if self._giving_back or (books.taken == self._taken and books.roots == self._roots):
            return
        if self._paths is None or books.roots != self._roots:
            # Until we know where the pods are, a slice that has kubelet could have them too.
            known, earlier = self._wanted and books.roots, self._originals.cgroups()
            self._paths = daemon_cgroups(self._cgroups, books.roots, earlier) if known else []
        self._taken, self._roots = books.taken, books.roots
        paths = self._paths if self._wanted else []
        for path in self._settings.keys() - paths:
            del self._settings[path]
            self._watch.remove(path)
            revision.dropped.append(path)
        for path in paths:
            self._revise(books, revision, path)
        self._report(books)
        if not self._wanted and self._originals:
            self._giving_back = asyncio.create_task(self._give_back())

    def audit(self, books: Books, pod: Pod | None) -> Iterator[Drift]:
        if pod is None and (self._wanted or self._originals):
            self._paths = self._taken = None
            self._cpusets.push()
            for path in self._settings:
                yield from self._cpusets.audit_cgroup(books, path)
            while self._drift:
                yield self._drift.popitem()[1]

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        self._watch.clear()
        self._settings, self._health.lent_cpus = {}, ""
        return await self._originals.restore(for_good=for_good)

    def _revise(self, books: Books, revision: Revision, path: str) -> None:
        found, before = self._originals.read(path), self._settings.get(path)
        applied = self._cpusets.has_applied(path)
        own = self._originals.own(path, found, ours_if_unknown=host_cpus(books))
        cpus = host_cpus(books, own.cpus)
        weight = max(own.weight, self._least_weight(books, path, cpus))
        raised = weight != own.weight or bool(before and before.weight) or weight != found.weight
        setting = Setting(cpus, weight=weight if raised else 0)
        try:
            self._originals.save(path, found, own, setting, queued=not applied)
            with suppress(OSError):  # The audit makes up for a watch that cannot be had.
                self._watch.renew(path)
        except OSError as error:
            if self._trouble.begins(str(error)):
                log.error(
                    "leaving %s as it is, since its settings cannot be saved: %s", path, error
                )
            return
        if before and applied and self._note_drift(path, found, before):
            revision.dropped.append(path)  # So that all of the setting is written again.
        self._settings[path] = revision.settings[path] = setting

    def _least_weight(self, books: Books, path: str, cpus: CpuSet) -> int:
        if path == USERS or not books.taken:
            return 0
        above_pods = (each for root in books.roots for each in lineage(root))
        rivals = [self._cgroups.weight_of(x) for x in above_pods if parent(x) == parent(path)]
        return host_weight(books.rules, cpus, max(rivals, default=DEFAULT_WEIGHT))

    def _note_drift(self, path: str, found: Setting, setting: Setting) -> bool:
        wrong = {}
        if found.cpus != setting.cpus:
            wrong[Cause.CPUSET] = f"cpuset.cpus was {found.cpus or 'empty'}, not {setting.cpus}"
        if setting.weight and found.weight != setting.weight:
            wrong[Cause.WEIGHT] = f"cpu.weight was {found.weight}, not {setting.weight}"
        self._drift |= {(path, cause): Drift(path, cause, text) for cause, text in wrong.items()}
        return bool(wrong)

    def _report(self, books: Books) -> None:
        lent = str(CpuSet.union(each.cpus for each in self._settings.values()) & books.taken)
        if lent and not self._health.lent_cpus:
            log.warning(
                "host daemons stay on the exclusive CPUs %s, since they need at least %d. Reserve "
                "that many, within any AllowedCPUs of their slices",
                lent,
                fewest_cpus(books.rules),
            )
        elif self._health.lent_cpus and not lent:
            log.info("host daemons no longer need exclusive CPUs")
        self._health.lent_cpus = lent

    def _written(self, path: str) -> None:
        """Repair a slice that someone else has written, as a reload of systemd can."""
        setting = self._settings.get(path)
        if setting and self._cpusets.has_applied(path):
            found = self._originals.read(path)
            if found.cpus != setting.cpus or setting.weight not in (0, found.weight):
                self._taken = None
                self._cpusets.push()

    async def _give_back(self) -> None:
        try:
            for done in await self._originals.restore(for_good=False):
                log.info("%s", done)
        except Unreachable as error:
            if self._trouble.begins("unreachable"):
                log.warning("cannot give the host's slices their CPUs back yet: %s", error)
        finally:
            self._giving_back = None
