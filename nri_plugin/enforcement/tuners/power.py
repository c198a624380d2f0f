"""The tuners for `max-wakeup-latency` and `governor`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.state import Unmet
from nri_plugin.allocation.tuning import Tuned
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners.tuner import Tuner
from nri_plugin.host.kernelfile import read_text
from nri_plugin.topology.cpuset import CpuSet

_NO_LATENCY, _NO_LIMIT = "n/a", "0"
"""The kernel's words, which mean the opposite of what they seem to."""


class _PerCpu(Tuner):
    """A tuner whose every file belongs to one container."""

    place, cause = "/sys/devices/system/cpu", Cause.POWER
    annotation: str

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.owners: dict[str, Tuned] = {}
        self._obstacles: dict[tuple[str, str], CpuSet] = {}
        """The CPUs that go without, by container id and reason."""

    def files_of(self, container: Tuned) -> Iterable[str]:
        """Return the container's files, and call `leave_out` for the CPUs that have none."""
        raise NotImplementedError

    def names(self) -> Iterable[str]:
        self._obstacles = {}
        self.owners = {
            name: each
            for each in self.targets.containers
            if self.annotation in each.options.of_host
            for name in self.files_of(each)
        }
        return self.owners

    def leave_out(self, container: Tuned, cpus: CpuSet, why: str) -> None:
        key = container.id, why
        self._obstacles[key] = self._obstacles.get(key, cpus) | cpus

    def unmet(self, failed: Mapping[str, OSError]) -> Iterator[tuple[str, Unmet]]:
        for (key, why), cpus in self._obstacles.items():
            yield key, Unmet(self.annotation, f"CPUs {cpus} {why}")
        for each in self.targets.containers if failed else ():
            own = {name: error for name, error in failed.items() if self.owners.get(name) is each}
            yield from ((each.id, unmet) for unmet in self.unwritten(self.annotation, own))


class WakeupLatency(_PerCpu):
    """Limits the idle states of a container's CPUs. A stricter limit of the host's stands."""

    kind, annotation, subject = "latency", "max-wakeup-latency", "the CPUs' wake-up latencies"

    def files_of(self, container: Tuned) -> Iterator[str]:
        # An idle sibling that polled would take its share of the core.
        for cpu in container.active:
            if self.exists(name := f"cpu{cpu}/power/pm_qos_resume_latency_us"):
                yield name
            else:
                self.leave_out(container, CpuSet.of([cpu]), "have no pm_qos_resume_latency_us")

    def wanted(self, name: str, original: str) -> str:
        limit = self.owners[name].options.max_wakeup_us if name in self.owners else None
        if limit is None or original == _NO_LATENCY:
            return original
        if original != _NO_LIMIT and int(original) <= limit:
            return original
        return str(limit) if limit else _NO_LATENCY


class Governor(_PerCpu):
    """Sets the governor of each frequency policy that covers only a container's own CPUs."""

    kind, annotation, subject = "governor", "governor", "the CPUs' frequency governors"

    def files_of(self, container: Tuned) -> Iterator[str]:
        governor, left = container.options.governor, container.cpus
        while left:
            directory = f"{self.directory}/cpu{left.lowest}/cpufreq"
            listed = (read_text(f"{directory}/related_cpus") or "").replace(" ", ",")
            policy = CpuSet.parse_or_empty(listed) | CpuSet.of([left.lowest])
            offered = (read_text(f"{directory}/scaling_available_governors") or "").split()
            own, left = left & policy, left - policy
            if not offered:
                self.leave_out(container, own, "have no cpufreq driver")
            elif governor not in offered:
                self.leave_out(container, own, f"offer only {', '.join(offered)}")
            elif policy & self.targets.machine.online - container.cpus:
                self.leave_out(container, own, "share their frequency with CPUs of others")
            else:
                yield f"cpu{policy.lowest}/cpufreq/scaling_governor"

    def wanted(self, name: str, original: str) -> str:
        return self.owners[name].options.governor if name in self.owners else original
