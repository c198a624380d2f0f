"""A runtime and its cgroups in memory, driving the real engine, enforcer and store."""

import itertools
import shutil
import tempfile
import weakref
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from nri_plugin.allocation import lifecycle, resize
from nri_plugin.allocation.cgroup_paths import parent
from nri_plugin.allocation.conditions import conditions
from nri_plugin.allocation.last_boot import as_expected, worth_remembering
from nri_plugin.allocation.missed import catch_missed_events, catch_node_changes
from nri_plugin.allocation.reconcile import catch_up
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    Phase,
    PodSpec,
    Qos,
    ResizeRequest,
    Size,
)
from nri_plugin.config.schema import Config, HostIsolation
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.engine.engine import Engine
from nri_plugin.host.store import Store
from nri_plugin.placement.resources import Resources, hugepage_name
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine
from tests.placement.support import grid, policy

cpus = CpuSet.parse
MI = 2**20
M8, M16, M32 = grid(cores=4), grid(cores=8), grid(sockets=2, cores=8)
NO_SYSTEMD = SimpleNamespace(manages=lambda cgroup: False)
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
    """It is the engine's probe and its cgroups too."""

    def __init__(self, node_rules=None):
        self.clock, self.wall_offset = 1000.0, 0
        self.shapes = {}
        """By pod, what the API would tell."""
        self.totals = {}
        """By pod, the millicpus that its cgroup shows, if it shows any."""
        self.memory_limits = {}
        """By cgroup."""
        self.run_dir = Path(tempfile.mkdtemp(prefix="nri-world-"))
        weakref.finalize(self, shutil.rmtree, self.run_dir, ignore_errors=True)
        self.config = Config(run_dir=self.run_dir, host_isolation=HostIsolation.NONE)
        self.pods = {}
        self.running = {}
        """The runtime's specs, by `pod/container`."""
        self.pinned = {}
        self.exited, self.unseen = set(), set()
        self.events = []
        self.cpusets, self.quotas = {}, {}
        self.down, self.store = True, None
        self._ids = itertools.count()
        self._restarts = {}
        self.restart(new_rules=node_rules or rules())

    @property
    def books(self):
        return self.engine.books

    def make_enforcer(self):
        return Enforcer(Cpusets(self, NO_SYSTEMD), [], defer=lambda work: work())

    # What the books may ask.

    def now(self):
        return self.clock

    def wall_time(self):
        return self.clock + self.wall_offset

    def memory_of(self, owner):
        return self.memory_limits.get(owner.cgroup, 0)

    def pod_total(self, pod):
        total = self.totals.get(pod.uid)
        return range(total, total + 1) if total else range(0)

    def cpus_above(self, roots):
        return None

    def free_hugepages(self, node):
        return {}

    def announced_cpus(self, container):
        return None

    def exists(self, cgroup):
        return cgroup in self.quotas or cgroup in (*_PARENTS.values(), "kubepods/besteffort")

    def record_cgroups(self, pod):
        pass

    def has_vanished(self, pod):
        return pod.spec.uid not in self.pods

    def has_exited(self, container):
        return container.spec.id in self.exited

    def has_seen_running(self, container):
        return container.spec.id not in self.unseen

    def cpuset_of(self, container):
        return None if container.id in self.exited else self.cpusets.get(container.cgroup, EMPTY)

    def quota_of(self, owner):
        return 0 if getattr(owner, "id", None) in self.exited else self.quotas.get(owner.cgroup, 0)

    def hugepages_of(self, pod, page_sizes):
        return pod.hugepages

    def pinned_masks(self, container):
        return tuple(map(cpus, self.pinned.get(container.id, ())))

    def one_time_limit(self):
        return nullcontext()

    def write(self, path, setting):
        if setting.cpus:
            self.cpusets[path] = setting.cpus
        if setting.quota:
            self.quotas[path] = max(setting.quota, 0)

    def write_cpus(self, path, cpus):
        self.cpusets[path] = cpus

    # What kubelet and the runtime do.

    def pod(self, name, total=0, qos=Qos.GUARANTEED, **annotations):
        ours = {f"nri-cpuset/{key.replace('_', '-')}": v for key, v in annotations.items()}
        cgroup = f"{_PARENTS[qos]}/pod{name}"
        self.pods[name] = PodSpec(name, "ns", name, f"s-{name}", qos, cgroup, ours, size(total))
        self.quotas[cgroup] = size(total).quota
        self.tell(lifecycle.run_sandbox, self.pods[name])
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
        setting, shape = Setting(), self.shapes.get(pod_name)
        if not self.down:
            setting, outcome = self.engine.create(pod, copy(spec), {name: hints}, shape)
            self._carry(outcome)
        self._restarts[key] = spec.restarts + 1
        self.running[key], spec.phase = spec, Phase.RUNNING
        self._update(spec, setting)
        for change in (lifecycle.start, lifecycle.started):
            self.tell(change, self.books.containers.get(new_id))
        return self.cpus(key)

    def resize(self, key, count, memory=MI, outcome="confirmed", bare=False):
        """`outcome` may also be `failed` (in the runtime) or `unconfirmed` (but applied)."""
        spec, setting = self.running[_full(key)], Setting()
        container = None if self.down else self.books.containers[spec.id]
        if container:
            asked = ResizeRequest(*size(count, memory), reported=spec.size, bare=bare)
            setting, accepted = self.engine.resize(container, asked, NO_HINTS)
            self._carry(accepted)
        if outcome != "failed":
            spec.size, spec.bare = size(count, memory), bare
            self._update(spec, setting)
        if outcome == "confirmed":
            self.confirm(key)
        return self.cpus(key)

    def confirm(self, key):
        spec = self.running[_full(key)]
        self.tell(resize.confirm, self.books.containers.get(spec.id), copy(spec))

    def exit(self, key, visibly=True):
        """Its process ends, and nobody says so yet. Returns its id."""
        spec = self.running.pop(_full(key))
        (self.exited if visibly else self.unseen).add(spec.id)
        return spec.id

    def report_stop(self, container_id):
        if not self.down:
            self._carry(self.engine.stop(container_id))

    def stop(self, key):
        self.report_stop(self.exit(key))

    def delete(self, name):
        for key in [key for key in self.running if key.startswith(f"{name}/")]:
            self.stop(key)
        pod = self.pods.pop(name)
        self.tell(lifecycle.stop_sandbox, pod.uid, pod.sandbox)

    def restart(self, keep_store=True, new_rules=None):
        """The plugin comes (back) up, in a new process. Returns the updates in its reply."""
        if self.store:
            self.store.close()
        for path in () if keep_store else self.run_dir.glob("state.db*"):
            path.unlink()
        self.store, self.enforcer = Store(self.run_dir), self.make_enforcer()
        node_rules = new_rules or self.books.rules
        self.engine = Engine(self.config, node_rules, self, self.store, self.enforcer)
        self.engine.subscribe(lambda outcome: self.events.extend(outcome.events))
        return self.reconnect()

    def reboot(self):
        """Every container ends. The daemon comes back with what it had recorded for a boot."""
        kept = {uid: worth_remembering(each) for uid, each in self.store.stored.pods.items()}
        self.store.close()
        for path in self.run_dir.glob("state.db*"):
            path.unlink()
        self.exited |= {spec.id for spec in self.running.values()}
        self.running, self.cpusets, self.store = {}, {}, Store(self.run_dir)
        self.quotas = {
            pod.cgroup: size(self.totals.get(uid, 0) / 1000).quota or pod.total.quota
            for uid, pod in self.pods.items()
        }
        self.store.save(
            as_expected({uid: r for uid, r in kept.items() if r}, self.clock), frozenset()
        )
        self.restart()

    def reconnect(self):
        self.down = False
        specs = [copy(spec) for spec in self.running.values()]
        return self._carry(self.engine.synchronize(self.pods.values(), specs, {}))

    def reload(self, new_rules):
        self.engine.reconfigure(self.config, new_rules)

    def set_online(self, machine, online):
        shape = Machine("", [machine.cpus[cpu] for cpu in online], machine.numa.values())
        self.reload(replace(self.books.rules, machine=shape))

    def wait(self, seconds):
        """Time passes, and the self-check looks for what the runtime has left unsaid."""
        self.clock += seconds
        for pod in list(self.books.pods.values()):
            self.tell(catch_missed_events, pod)
        self.tell(catch_node_changes)
        self.tell(catch_up)

    def keep(self, key, cpulist):
        self.engine.keep(self.container(key), cpus(str(cpulist)))

    def carry_updates(self):
        """Have some reply carry the updates that are owed."""
        return self._carry(self.engine.stop("no such container"))

    def tell(self, change, *arguments):
        if not self.down:
            self.engine.step(lambda books: change(books, *arguments))

    def _carry(self, outcome):
        by_id = {spec.id: spec for spec in self.running.values()}
        for container_id, setting in outcome.updates:
            if container_id in by_id:
                self._update(by_id[container_id], setting)
        return list(outcome.updates)

    def _update(self, spec, setting):
        spec.cpus, spec.mems = setting.cpus or spec.cpus, setting.mems or spec.mems
        if setting.quota:
            spec.size = spec.size._replace(quota=max(setting.quota, 0))
        self.write(spec.cgroup, Setting(spec.cpus, quota=spec.size.quota or -1))

    # What can be observed.

    def container(self, key):
        return self.books.containers[self.running[_full(key)].id]

    def conditions(self, key):
        """Its conditions' messages, by type."""
        return {each.type: each.message for each in conditions(self.books, self.container(key))}

    def problem(self, key):
        return "; ".join(self.conditions(key).values())

    def effective(self, cgroup):
        above = self.effective(parent(cgroup)) if cgroup else self.books.rules.machine.online
        return self.cpusets.get(cgroup, EMPTY) & above or above

    def cpus(self, key):
        return self.effective(self.running[_full(key)].cgroup)

    def throttled(self, key):
        cgroup = self.running[_full(key)].cgroup
        return bool(self.quotas[cgroup] or self.quotas[parent(cgroup)])

    def kinds(self, key):
        return [event.kind for event in self.events if str(event.subject) == f"ns/{_full(key)}"]


def _full(key):
    return key if "/" in key else f"{key}/app"
