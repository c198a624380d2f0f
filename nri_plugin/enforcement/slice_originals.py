"""The operator's own `AllowedCPUs` and `CPUWeight` on the host's slices: saved, and put back."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from nri_plugin.allocation.settings import Setting
from nri_plugin.host.cgroups import DEFAULT_WEIGHT, Cgroups
from nri_plugin.host.originals import Change, Originals
from nri_plugin.host.sysfs import present_cpus
from nri_plugin.host.systemd import Properties, Systemd, allowed_cpus, cpu_weight
from nri_plugin.host.unit_records import UnitRecords
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_CPUS, _WEIGHT = "AllowedCPUs", "CPUWeight"


class SliceOriginals:
    """Tells the operator's values from ours. An entry is named `CGROUP PROPERTY`."""

    def __init__(self, run_dir: Path, cgroups: Cgroups, systemd: Systemd) -> None:
        self._cgroups, self._systemd = cgroups, systemd
        self._records = UnitRecords(cgroups.host)
        self._values = Originals(run_dir, "slices")
        self._files = Originals(run_dir, "slice-drop-ins")
        """The settings whose record in `/run` exists only because of us, with their originals."""

    def __bool__(self) -> bool:
        return bool(self._values)

    def cgroups(self) -> list[str]:
        """List the cgroups that have a setting of ours."""
        return [name.rpartition(" ")[0] for name in self._values]

    def read(self, path: str) -> Setting:
        return Setting(self._cgroups[path].cpus or EMPTY, weight=self._cgroups.weight_of(path))

    def own(self, path: str, found: Setting, ours_if_unknown: CpuSet) -> Setting:
        """Return what the cgroup would have without us. Its `cpus` are empty for no limit.

        `ours_if_unknown` is what we would have set, and stands in for a table that has been lost.
        """
        name, cpus = f"{path} {_CPUS}", found.cpus
        if self._values.is_ours(name, str(cpus)):
            cpus = CpuSet.parse_or_empty(self._values.saved(name) or "")
        elif cpus == ours_if_unknown and name not in self._values and self._is_runtime(path, cpus):
            cpus = EMPTY
        elif cpus and present_cpus(self._cgroups.host.root) <= cpus:
            cpus = EMPTY  # It is what a cleared cpuset reads on some kernels.
        weight = self._values.without_us(f"{path} {_WEIGHT}", str(found.weight))
        return Setting(cpus, weight=int(weight))

    def save(
        self, path: str, found: Setting, own: Setting, wanted: Setting, *, queued: bool
    ) -> None:
        """Note a write that is about to be made. After an OSError, do not make it."""
        values = {_CPUS: (str(found.cpus), str(own.cpus), str(wanted.cpus))}
        if wanted.weight:
            values[_WEIGHT] = str(found.weight), str(own.weight), str(wanted.weight)
        changes = {}
        for key, (present, original, new) in values.items():
            name = f"{path} {key}"
            if not self._values.is_ours(name, present):
                present = original
                self._note_source(path, key, original)
            changes[name] = Change(present, new, adopt=True, queued=queued)
        self._values.record(changes)

    async def restore(self, *, for_good: bool) -> list[str]:
        """Put back what is still ours, and return a sentence for each. Raises Unreachable."""
        names, done = list(self._values), []
        calls: list[tuple[str, Properties]] = []
        for name in names:
            path, _, key = name.rpartition(" ")
            original, own = self._values.saved(name) or "", self.own(path, self.read(path), EMPTY)
            unchanged = str(own.weight if key == _WEIGHT else own.cpus) == original
            if unchanged or not self._cgroups.exists(path):
                restore = self._restore_weight if key == _WEIGHT else self._restore_cpus
                calls += [(path, values) for values in restore(path, original)]
                done.append(f"put back the {key} of {path}")
        await self._systemd.set([call for call in calls if self._systemd.manages(call[0])])
        self._values.forget(names)
        if for_good:  # The daemon's sandbox would not let it.
            self._remove_files()
        return done

    def _is_runtime(self, path: str, cpus: CpuSet) -> bool:
        """Whether the cgroup got these CPUs only until the next boot, as it does from us."""
        return CpuSet.parse_or_empty(self._records.value(path, _CPUS) or "") == cpus

    def _restore_cpus(self, path: str, original: str) -> list[Properties]:
        own = CpuSet.parse_or_empty(original)
        # Some kernels cannot empty the cpuset of a populated cgroup, so widen it first.
        steps = [own] if own else [present_cpus(self._cgroups.host.root), EMPTY]
        with suppress(OSError):
            for cpus in steps:
                self._cgroups[path].cpus = cpus
        return [[allowed_cpus(cpus)] for cpus in steps]

    def _restore_weight(self, path: str, original: str) -> list[Properties]:
        with suppress(OSError):
            self._cgroups[path].weight = original
        return [[cpu_weight(0 if int(original) == DEFAULT_WEIGHT else int(original))]]

    def _note_source(self, path: str, key: str, original: str) -> None:
        """Note whether the operator's value is in the record that our call will overwrite."""
        name = f"{path} {key}"
        if self._records.value(path, key) != original:
            self._files.record({name: Change(original, "set", adopt=True)})
        elif self._files.saved(name) != original:
            self._files.forget([name])

    def _remove_files(self) -> None:
        """Remove systemd's records of our calls, which would hide later changes of the config."""
        for name in self._files:
            path, _, key = name.rpartition(" ")
            if self._records.value(path, key) in ("", self._files.saved(name)):
                self._records.remove(path, key)
        self._files.forget(self._files)
