"""The cgroup that kubelet makes for a pod, and the order in which a resize changes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nri_plugin.manifests.cri import MAX_SHARES, MIN_SHARES, Cfs, cpu_shares
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.simulation.cgroups import MAX_WEIGHT, CgroupTree

_NO_LIMIT = -1


class _Values(NamedTuple):
    memory: int
    quota: int
    shares: int


class PodCgroup:
    """Holds the pod's totals, overhead included. `announce` tells the runtime of each change."""

    def __init__(
        self,
        cgroups: CgroupTree,
        path: str,
        cfs: Cfs,
        announce: Callable[[nri.LinuxResources], None],
    ) -> None:
        self._cgroups, self._path, self._cfs, self._announce = cgroups, path, cfs, announce
        self._memory = _NO_LIMIT

    def make(self, manifest: PodManifest) -> None:
        self._cgroups.make_pod(self._path, manifest.need.scalars)
        for name, value in self._wanted(manifest)._asdict().items():
            self._write(name, value)

    def resize(
        self, manifest: PodManifest, names: tuple[str, ...], resize_containers: Callable[[], bool]
    ) -> bool:
        """Raise the named values, resize the containers and, if that works, lower the values.

        kubelet compares with the cgroup, where no limit is -1. So a quota that the plugin has
        lifted counts as one to raise, and is restored first.
        """
        current, wanted = self._current(), self._wanted(manifest)
        changes = {name: getattr(wanted, name) - getattr(current, name) for name in names}

        def change(name: str) -> None:
            nonlocal current
            current = current._replace(**{name: getattr(wanted, name)})
            self._announce(self._without_overhead(current, manifest))
            self._write(name, getattr(wanted, name))

        for name in names:
            if changes[name] > 0:
                change(name)
        if not resize_containers():
            return False
        for name in reversed(names):
            if changes[name] < 0:
                change(name)
        return True

    def _wanted(self, manifest: PodManifest) -> _Values:
        limits, overhead = manifest.total_limits, manifest.overhead
        quota = self._cfs.quota(limits.millicpus and limits.millicpus + overhead.millicpus)
        memory = limits.memory and limits.memory + overhead.memory
        return _Values(memory or _NO_LIMIT, quota or _NO_LIMIT, cpu_shares(manifest.need.millicpus))

    def _current(self) -> _Values:
        weight = int(self._cgroups.read(self._path, "cpu.weight"))
        shares = (weight - 1) * (MAX_SHARES - MIN_SHARES) // (MAX_WEIGHT - 1) + MIN_SHARES
        return _Values(self._memory, self._cgroups.quota(self._path) or _NO_LIMIT, shares)

    def _write(self, name: str, value: int) -> None:
        if name == "quota":
            self._cgroups.set_quota(self._path, value, self._cfs.period_us)
        elif name == "shares":
            self._cgroups.set_shares(self._path, value)
        else:
            self._memory = value
            self._cgroups.write(self._path, "memory.max", "max" if value == _NO_LIMIT else value)

    def _without_overhead(self, values: _Values, manifest: PodManifest) -> nri.LinuxResources:
        overhead, total = manifest.overhead, nri.LinuxResources()
        millicpus = -(-values.shares * 1000 // 1024) - overhead.millicpus
        total.cpu.shares.value = cpu_shares(millicpus) if overhead.millicpus else values.shares
        total.cpu.quota.value = max(values.quota - self._cfs.quota(overhead.millicpus), _NO_LIMIT)
        total.cpu.period.value = self._cfs.period_us
        total.memory.limit.value = max(values.memory - overhead.memory, _NO_LIMIT)
        return total
