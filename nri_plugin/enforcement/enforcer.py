"""Runs the actuators in the order that keeps CPUs exclusive."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Container, Pod, Unmet
from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.follower_drop_ins import FollowerDropIns
from nri_plugin.enforcement.guarded import Guarded
from nri_plugin.enforcement.health import HostHealth
from nri_plugin.enforcement.host_slices import HostSlices
from nri_plugin.enforcement.notices import Notices
from nri_plugin.enforcement.partitions import Partitions
from nri_plugin.enforcement.pod_drop_in import PodDropIn
from nri_plugin.enforcement.scope_drop_ins import ScopeDropIns
from nri_plugin.enforcement.slice_originals import SliceOriginals
from nri_plugin.enforcement.thread_masks import ThreadMasks
from nri_plugin.enforcement.tuning import Tuning
from nri_plugin.enforcement.unknown_pods import UnknownPods
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernel import erases_thread_masks
from nri_plugin.host.store import Stored
from nri_plugin.host.systemd import Systemd
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_PUSH_DELAY_S = 0.005
"""Far less than the runtime takes from creating a container to starting it."""


def after_the_reply(work: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(_PUSH_DELAY_S, work)


class Findings(NamedTuple):
    """What one audit has found."""

    repaired: list[Drift]
    overlap: CpuSet
    """The CPUs on which, before those repairs, an exclusive container could meet another."""


class Enforcer:
    """The cpusets, and the other actuators that act just before and after they move."""

    def __init__(
        self,
        cpusets: Cpusets,
        others: Sequence[Actuator],
        defer: Callable[[Callable[[], None]], None] = after_the_reply,
        health: HostHealth | None = None,
    ) -> None:
        self.health = health or HostHealth()
        self._cpusets, self._defer = cpusets, defer
        others = [Guarded(each) for each in others]
        cpusets.surround_with(others, defer)
        self._actuators = [*others, cpusets]

    @classmethod
    def for_host(cls, config: Config) -> Enforcer:
        """Return an enforcer with every actuator that there is."""
        cgroups, systemd = Cgroups(config.host), Systemd(config.host)
        cpusets = Cpusets(cgroups, systemd)
        health, originals = HostHealth(), SliceOriginals(config.run_dir, cgroups, systemd)
        others = [
            PodDropIn(config.host, systemd, health),
            UnknownPods(cgroups, cpusets),
            HostSlices(cgroups, cpusets, originals, health),
            Partitions(cgroups),
            Notices(config),
            Tuning(config, health),
        ]
        if systemd.running:
            cpusets.watch_files()
            others += [ScopeDropIns(cgroups), FollowerDropIns(config.host, health)]
        if erases_thread_masks(config.host):
            others.append(ThreadMasks(cgroups))
        return cls(cpusets, others, health=health)

    def configure(self, config: Config, rules: Rules) -> None:
        for actuator in self._actuators:
            actuator.configure(config, rules)

    def start_over(self, books: Books) -> None:
        for actuator in self._actuators:
            actuator.start_over(books)

    def disconnected(self) -> None:
        for actuator in self._actuators:
            actuator.disconnected()

    def stop(self) -> None:
        """Drop whatever is still to be written, and leave the host as it is."""
        self._cpusets.stop()

    def enforce(self, books: Books, outcome: Outcome, *, after_reply: bool) -> None:
        """Start on the outcome of a step: now, or just after the reply."""
        for actuator in self._actuators:
            actuator.follow(books, outcome)
        if after_reply:
            if outcome.records:
                self._defer(self._cpusets.push)
        elif not self._cpusets.is_in_line_with(books):
            self._cpusets.push()

    async def barrier(self, limit: float) -> None:
        """Return once the kernel enforces every step so far, within about `limit` seconds."""
        await self._cpusets.barrier(limit)

    async def settled(self, pod: Pod, deadline: float) -> None:
        """Return once the pod's annotations are in force, or at that time on the loop's clock."""
        for actuator in self._actuators:
            await actuator.settled(pod, max(deadline - asyncio.get_running_loop().time(), 0))

    def unmet(self, books: Books) -> dict[str, tuple[Unmet, ...]]:
        """Return what could not be done for containers' annotations, by container id."""
        found: dict[str, tuple[Unmet, ...]] = {}
        for actuator in self._actuators:
            for key, unmet in actuator.unmet(books):
                found[key] = (*found.get(key, ()), unmet)
        return found

    def audit(self, books: Books, subject: Pod | Container | None) -> Findings:
        """Read back and repair the settings of a container, of a pod or, for None, of the node."""
        if isinstance(subject, Pod) and subject.spec.qos is not Qos.GUARANTEED:
            return Findings([], EMPTY)  # It has no settings of its own.
        overlap = self._cpusets.overlap(books, subject)
        if isinstance(subject, Container):
            return Findings(list(self._cpusets.audit_container(books, subject)), overlap)
        # Cpusets go first, since a partition cannot be mended on the wrong cpuset.
        found = [drift for each in self._actuators[::-1] for drift in each.audit(books, subject)]
        return Findings(found, overlap)

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        """Give everything back. Raises Unreachable if systemd cannot be told."""
        # They begin in order, and one that waits for systemd keeps no other from its files.
        undoing = (actuator.undo(stored, for_good=for_good) for actuator in self._actuators)
        done: list[str] = []
        for result in await asyncio.gather(*undoing, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            done += result
        return done

    async def close(self) -> None:
        """Finish what is under way. Every setting stays, so containers keep their CPUs."""
        for actuator in self._actuators:
            await actuator.close()
