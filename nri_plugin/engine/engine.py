"""The books, joined to the host: every decision is stored, enforced and reported from here."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence

from nri_plugin.allocation import recovery, resize
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS
from nri_plugin.allocation.events import Event
from nri_plugin.allocation.new_rules import change_rules
from nri_plugin.allocation.records import PodRecord, take_unsaved
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Container
from nri_plugin.allocation.workload import ContainerSpec, DeviceHints, PodSpec, Qos
from nri_plugin.config.schema import Config
from nri_plugin.devices.locator import Locator
from nri_plugin.enforcement.cpusets import Enforcer
from nri_plugin.enforcement.notices import Notices
from nri_plugin.enforcement.partitions import isolation_level
from nri_plugin.engine.health import Health
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.probe import HostProbe
from nri_plugin.host.store import Store
from nri_plugin.host.systemd import Systemd
from nri_plugin.placement.resources import hugepage_name
from nri_plugin.topology.cpuset import CpuSet

_PUSH_DELAY_S = 0.005
"""Far less than the runtime takes from creating a container to starting it."""


class Node:
    def __init__(self, config: Config, rules: Rules) -> None:
        self.health = Health()
        self.on_events: Callable[[Sequence[Event]], None] = lambda events: None
        self.cgroups = Cgroups(config.host_root)
        self.probe = HostProbe(self.cgroups, config.host_root)
        self.books = Books(rules, self.probe)
        self.enforcer = Enforcer(self.cgroups, Systemd(config.host_root), self.books)
        self.locator = Locator(config)
        self.notices = Notices(config.run_dir)
        self._store = Store(config.run_dir)
        self._loaded = self._store.load()
        """What an earlier run stored, until the first Synchronize has put it in the books."""
        self._synchronized = False
        self._push_timer: asyncio.TimerHandle | None = None
        self._configure(config, rules)

    @property
    def in_charge(self) -> bool:
        """Whether the books are current, and ours to enforce."""
        return self.health.connected and not self.health.standby

    def commit(self) -> None:
        """Store and report what has been decided. It has to come before the reply."""
        books = self.books
        if touched := books.touched:
            books.touched = {}
            if changes := take_unsaved(books):
                self._store.save(changes)
            for uid, pod in touched.items():
                if uid not in books.pods:
                    self.notices.remove(uid)
                    self.locator.forget(pod.spec)
                elif pod.spec.annotations:
                    self.notices.publish(pod)
            self.enforcer.targets.touched |= touched
        if events := books.events:
            books.events = []
            self.on_events(events)

    def enforce(self) -> None:
        """Commit, and start bringing the cgroups into line."""
        if self._push_timer:
            self._push_timer.cancel()
            self._push_timer = None
        self.commit()
        if self._synchronized:
            self.enforcer.push()

    def enforce_soon(self) -> None:
        """Commit, and leave the cgroups until after the reply."""
        if self.books.touched and not self._push_timer:
            self._push_timer = asyncio.get_running_loop().call_later(_PUSH_DELAY_S, self.enforce)
        self.commit()

    def runtime_wrote(self, container: Container) -> None:
        """The runtime has just written its spec over whatever we had set on its cgroup."""
        self.enforcer.invalidate(container.spec.cgroup)
        self.books.touch(container.pod, save=False)

    def keep(self, container: Container, cpus: CpuSet) -> None:
        """Set its must-keep set, or raise a Refusal."""
        resize.set_keep(self.books, container, cpus)
        self.commit()

    def synchronize(
        self,
        sandboxes: Iterable[PodSpec],
        containers: Iterable[ContainerSpec],
        hints: Mapping[str, DeviceHints],
    ) -> None:
        """Build fresh books from what the runtime runs, and swap them in."""
        old = self.books
        books = Books(old.rules, self.probe, old.placer)
        with self.probe.one_time_limit():
            recovery.synchronize(books, sandboxes, containers, self.records(), hints)
        books.ended = old.ended
        for uid, before in old.pods.items():
            if pod := books.pods.get(uid):
                pod.refused = before.refused
            else:
                self.locator.forget(before.spec)
        for pod in books.pods.values():
            self.probe.record_cgroups(pod)
        self.books, self._loaded, self._synchronized = books, {}, True
        self.find_roots()
        self.notices.remove_all_but(books.touched)
        self.enforcer.start_over(books)
        self._store.replace(self.records())
        books.unsaved.clear()

    def stand_by(self) -> None:
        """Forget everything: kubelet's policy is in charge of these containers now."""
        self.health.standby, self._synchronized = True, False
        self.books, self._loaded = Books(self.books.rules, self.probe, self.books.placer), {}
        self.enforcer.start_over(self.books)

    def records(self) -> dict[str, PodRecord]:
        if not self._synchronized:
            return self._loaded
        return {uid: PodRecord.of(pod) for uid, pod in self.books.pods.items() if pod.claims}

    def mend_store(self) -> None:
        if self._store.failing:
            self._store.replace(self.records())
        self.health.store_failing = self._store.failing

    def find_roots(self) -> None:
        """Without a pod to tell us, look in the usual places. kubelet may start after us."""
        if not self.books.roots:
            self.books.roots.update(filter(self.cgroups.exists, USUAL_ROOTS))

    def read_hugepages(self, pod: PodSpec) -> None:
        if self._page_sizes and pod.qos is Qos.GUARANTEED:
            limits = {
                size: self.cgroups.hugepage_limit(pod.cgroup, size) for size in self._page_sizes
            }
            pod.hugepages = {hugepage_name(size): limit for size, limit in limits.items() if limit}

    def change(self, config: Config, rules: Rules) -> None:
        """Follow a new config, or a machine that has changed."""
        self._configure(config, rules)
        change_rules(self.books, rules)
        self.enforce()

    def _configure(self, config: Config, rules: Rules) -> None:
        self.config = self.locator.config = config
        partitions = self.enforcer.partitions
        partitions.level = self.health.isolation = isolation_level(config, rules)
        partitions.kernel_isolated = rules.isolated
        nodes = rules.machine.numa.values()
        self._page_sizes = {
            size for node in nodes for size, pages in node.hugepages.items() if pages
        }

    async def close(self) -> None:
        """Every setting stays: containers keep their CPUs while we are away."""
        self.enforce()
        await self.enforcer.close()
        self._store.close()
