"""A runtime and its cgroups in memory, driving the pure books as the daemon does."""

import itertools
from copy import copy
from dataclasses import replace

from nri_plugin.allocation import lifecycle, recovery, resize
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import parent
from nri_plugin.allocation.new_rules import change_rules
from nri_plugin.allocation.reconcile import catch_up
from nri_plugin.allocation.records import take_unsaved
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.settings import Setting, take_updates
from nri_plugin.allocation.targets import Targets
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    Phase,
    PodSpec,
    Qos,
    Seen,
    Size,
)
from nri_plugin.placement.resources import Resources, hugepage_name
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine
from tests.placement.support import grid, policy

cpus = CpuSet.parse
MI = 2**20
M8, M16, M32 = grid(cores=4), grid(cores=8), grid(sockets=2, cores=8)
_PARENTS = {Qos.GUARANTEED: "kubepods", Qos.BURSTABLE: "kubepods/burstable"}


def size(count, memory=MI):
    return Size(round(count * 1000), memory, round(count * 100_000))


def rules(machine=M16, reserved="0", *options, isolated="", **rest):
    capacity = {
        node.id: Resources(
            memory=node.memory_bytes,
            scalars={hugepage_name(page): page * n for page, n in node.hugepages.items()},
        )
        for node in machine.numa.values()
    }
    return Rules(machine, cpus(reserved), cpus(isolated), policy(*options, **rest), capacity)


class World:
    def __init__(self, node_rules=None):
        self.clock = 1000.0
        self.books = Books(node_rules or rules(), self)
        self.targets = Targets(self.books)
        self.stored = {}
        self.pods = {}
        self.running = {}
        """The runtime's specs, by `pod/container`."""
        self.pinned = {}
        self.exited, self.unseen = set(), set()
        self.events = []
        self.cpusets, self.quotas = {}, {}
        self.down = False
        self._applied = {}
        self._ids = itertools.count()
        self._restarts = {}

    # What the books may ask.

    def now(self):
        return self.clock

    def has_exited(self, container):
        if container.id not in self.unseen:
            container.seen = Seen.POPULATED
        return container.id in self.exited

    def cpuset_of(self, container):
        return None if container.id in self.exited else self.cpusets.get(container.cgroup, EMPTY)

    def quota_of(self, container):
        return 0 if container.id in self.exited else self.quotas[container.cgroup]

    def pinned_masks(self, container):
        return tuple(map(cpus, self.pinned.get(container.id, ())))

    # What kubelet and the runtime do.

    def pod(self, name, total=0, qos=Qos.GUARANTEED, **annotations):
        ours = {f"nri-cpuset/{key.replace('_', '-')}": v for key, v in annotations.items()}
        cgroup = f"{_PARENTS[qos]}/pod{name}"
        self.pods[name] = PodSpec(name, "ns", name, f"s-{name}", qos, cgroup, ours, size(total))
        self.quotas[cgroup] = size(total).quota
        if not self.down:
            self.books.pod_for(self.pods[name])
            self.enforce()
        return self.pods[name]

    def run(self, key, count, memory=MI, cpuset="", hints=NO_HINTS):
        """Create and start `pod` or `pod/container`, and return its CPUs."""
        key = _full(key)
        pod_name, name = key.split("/")
        pod = self.pods.get(pod_name) or self.pod(pod_name, count)
        new_id = f"c{next(self._ids)}"
        spec = ContainerSpec(
            new_id, name, size(count, memory), pod.sandbox, f"{pod.cgroup}/{new_id}"
        )
        spec.restarts, spec.cpus = self._restarts.get(key, 0), cpus(cpuset)
        setting = Setting()
        if not self.down:
            try:
                setting = lifecycle.create(self.books, pod, copy(spec), hints)
            finally:
                self.enforce()
        self._restarts[key] = spec.restarts + 1
        self.running[key], spec.phase = spec, Phase.RUNNING
        self._update(spec, setting)
        if not self.down:
            lifecycle.advance(self.books, self.books.containers[new_id], Phase.RUNNING)
            self._applied.pop(spec.cgroup, None)
            self.carry_updates()
        return self.cpus(key)

    def resize(self, key, count, memory=MI, outcome="confirmed"):
        """`outcome` may also be `failed` (in the runtime) or `unconfirmed` (but applied)."""
        spec, setting = self.running[_full(key)], Setting()
        container = None if self.down else self.books.containers[spec.id]
        if container:
            try:
                setting = resize.request(self.books, container, size(count, memory))
            finally:
                self.enforce()
        if outcome != "failed":
            spec.size = size(count, memory)
            self._update(spec, setting)
        if container and outcome == "confirmed":
            resize.confirm(self.books, container, copy(spec))
            self._applied.pop(spec.cgroup, None)
            self.enforce()
        return self.cpus(key)

    def exit(self, key, visibly=True):
        """Its process ends, and nobody says so yet. Returns its id."""
        spec = self.running.pop(_full(key))
        (self.exited if visibly else self.unseen).add(spec.id)
        return spec.id

    def report_stop(self, container_id):
        if not self.down:
            lifecycle.stop(self.books, container_id)
            self.carry_updates()

    def stop(self, key):
        self.report_stop(self.exit(key))

    def delete(self, name):
        for key in [key for key in self.running if key.startswith(f"{name}/")]:
            self.stop(key)
        pod = self.pods.pop(name)
        if not self.down:
            lifecycle.stop_sandbox(self.books, pod.uid, pod.sandbox)
            self.enforce()

    def restart(self, keep_store=True, new_rules=None):
        """The plugin comes (back) up."""
        records, self.stored = self.stored if keep_store else {}, {}
        self.books = Books(new_rules or self.books.rules, self)
        self.down, self._applied = False, {}
        specs = map(copy, self.running.values())
        recovery.synchronize(self.books, self.pods.values(), specs, records, {})
        self.targets = Targets(self.books)
        return self.carry_updates()

    def set_online(self, machine, online):
        before = self.books.rules
        shape = Machine("", [machine.cpus[cpu] for cpu in online], machine.numa.values())
        change_rules(self.books, replace(before, machine=shape))
        self.enforce()

    def wait(self, seconds):
        self.clock += seconds
        for pod in self.books.pods.values():
            resize.expire(self.books, pod)
        catch_up(self.books)
        self.enforce()

    def keep(self, key, cpulist):
        resize.set_keep(self.books, self.container(key), cpus(str(cpulist)))
        self.enforce()

    # The daemon's part.

    def carry_updates(self):
        updates = take_updates(self.books)
        self.enforce()
        by_id = {spec.id: spec for spec in self.running.values()}
        for container_id, setting in updates:
            if container_id in by_id:
                self._update(by_id[container_id], setting)
        return updates

    def enforce(self):
        books = self.books
        self.targets.touched |= books.touched
        self.stored = {
            uid: each for uid, each in (self.stored | take_unsaved(books)).items() if each
        }
        books.touched = {}
        self.targets.revise(partitioned=False)
        wanted = dict(self.targets.settings)
        for path, setting in wanted.items():
            if self._applied.get(path) != setting:
                self._write(path, setting)
        self._applied = wanted
        self.events += books.events
        books.events = []

    def _update(self, spec, setting):
        spec.cpus, spec.mems = setting.cpus or spec.cpus, setting.mems or spec.mems
        if setting.quota:
            spec.size = spec.size._replace(quota=max(setting.quota, 0))
        self._write(spec.cgroup, Setting(spec.cpus, quota=spec.size.quota or -1))

    def _write(self, path, setting):
        if setting.cpus:
            self.cpusets[path] = setting.cpus
        if setting.quota:
            self.quotas[path] = max(setting.quota, 0)

    # What can be observed.

    def container(self, key):
        return self.books.containers[self.running[_full(key)].id]

    def effective(self, cgroup):
        above = self.effective(parent(cgroup)) if cgroup else self.books.rules.machine.online
        return self.cpusets.get(cgroup, EMPTY) & above or above

    def cpus(self, key):
        return self.effective(self.running[_full(key)].cgroup)

    def throttled(self, key):
        cgroup = self.running[_full(key)].cgroup
        return bool(self.quotas[cgroup] or self.quotas[parent(cgroup)])

    def kinds(self, key):
        return [event.kind for event in self.events if event.subject == f"ns/{_full(key)}"]


def _full(key):
    return key if "/" in key else f"{key}/app"
