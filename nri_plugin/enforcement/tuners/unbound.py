"""The tuners for the kernel's work that `quiet` moves besides interrupts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.state import Unmet
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners.tuner import Tuner
from nri_plugin.host.kernelfile import format_mask, names_in, parse_mask, read_text
from nri_plugin.host.sysfs import isolated_at_boot
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_MASK = "cpumask"


class _Masks(Tuner):
    """A tuner whose files are masks of CPUs."""

    cause = Cause.UNBOUND_WORK

    def cpus_in(self, name: str) -> CpuSet:
        return parse_mask(read_text(f"{self.directory}/{name}") or "")

    def overrules(self, name: str, present: str) -> bool:
        return self.targets.all_quiet(parse_mask(present))

    def unmet(self, failed: Mapping[str, OSError]) -> Iterator[tuple[str, Unmet]]:
        masks = {name: self.cpus_in(name) & self.targets.quiet for name in failed}
        for each in self.targets.containers:
            own = {name: error for name, error in failed.items() if masks[name] & each.cpus}
            yield from ((each.id, unmet) for unmet in self.unwritten("quiet", own))


class Workqueues(_Masks):
    """Keeps the unbound workqueues off quiet CPUs.

    The kernel takes isolated partitions out of the mask, but not out of one that is written later.
    So we leave them out too, and give the original back only once they are gone.
    """

    kind, place, subject = "workqueues", "/sys/devices/virtual/workqueue", "the workqueues' CPUs"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._isolated_at_boot = isolated_at_boot(config.host_root)
        self._partitioned = EMPTY

    def names(self) -> Iterable[str]:
        return [_MASK] if self.targets.quiet else []

    def read_all(self, names: Iterable[str]) -> dict[str, str]:
        if not (found := super().read_all(names)):
            return {}
        self._partitioned = self.cpus_in("cpumask_isolated") - self._isolated_at_boot
        taken_out = self.cpus_in("cpumask_requested") & self._partitioned
        return {_MASK: format_mask(parse_mask(found[_MASK]) | taken_out, found[_MASK])}

    def wanted(self, name: str, original: str) -> str:
        targets, cpus = self.targets, parse_mask(original)
        if not cpus & targets.quiet and name not in self.originals:
            return original
        return format_mask(
            targets.off_quiet(cpus - self._partitioned) or targets.spare or cpus, original
        )

    def unmet(self, failed: Mapping[str, OSError]) -> Iterator[tuple[str, Unmet]]:
        yield from super().unmet(failed)
        if self.targets.quiet and not self.exists(_MASK):
            missing = Unmet("quiet", f"there is no {self.label(_MASK)}")
            yield from ((each.id, missing) for each in self.targets.quiet_on(self.targets.quiet))


class PacketSteering(_Masks):
    """Takes quiet CPUs out of the RPS masks that are set. One with no others is switched off."""

    kind, place, subject = "rps", "/sys/class/net", "the RPS masks"

    def names(self) -> Iterable[str]:
        return (
            f"{interface}/queues/{queue}/rps_cpus"
            for interface in (names_in(self.directory) if self.targets.quiet else ())
            for queue in names_in(f"{self.directory}/{interface}/queues")
            if queue.startswith("rx-")
        )

    def wanted(self, name: str, original: str) -> str:
        if not (cpus := parse_mask(original)) & self.targets.quiet:
            return original
        return format_mask(self.targets.off_quiet(cpus), original)
