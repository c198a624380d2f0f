"""A seeded fault run against the real daemon: `python -m tests.faults [EVENTS] [SEED]`.

Pods come, go, crash and are resized while the daemon is killed and disconnected, events are lost,
late or repeated, updates fail, the store is damaged, the disk fills, the clock steps and the node
reboots. The cgroups are checked after every step. An odd seed has static memory.
"""

import random
import re
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path

from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.control.client import ask
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.request import Locality, Reason, Request, Room
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.simulation.pod import make_pod
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.daemon.support import full_disk, wait_until, with_settable_clock
from tests.devices.device_tree import DeviceTree
from tests.placement.brute_force import has_room
from tests.placement.support import grid

MACHINE = grid(sockets=2, l3s=2, cores=4)
NODES = CpuSet.of(MACHINE.numa)
RESERVED = CpuSet.of([0])
SIZES = [0.5, 1, 1, 1.5, 2, 2, 3, 4, 6, 8]
MEMORY = [mib << 20 for mib in (16, 16, 32, 32, 32, 64, 64, 300, 1100)]
MOST_PODS = 14
WEIGHT_STEP = 26
"""The millicpus by which a total can be off, if the daemon has to read it from `cpu.weight`."""
ANNOTATIONS = {
    "exclusive": ["false", "required"],
    "topology-policy": [each.value for each in TopologyPolicy],
    "cpu-options": [each.value for each in CpuOption if each is not CpuOption.STRICT_RESERVATION],
    "near": ["eth0", "eth1"],
    "scale-down-delay": ["20ms", "60s"],
}
GPUS = [[], [], [], [], [0], [1], [0, 1]]
"""A GPU's minor number is its NUMA node, as is an interface's number."""
LOSABLE = [
    NriEvent.RunPodSandbox,
    NriEvent.CreateContainer,
    NriEvent.PostStartContainer,
    NriEvent.StopContainer,
    NriEvent.RemoveContainer,
    NriEvent.StopPodSandbox,
    NriEvent.RemovePodSandbox,
]
KINDS = [
    *("kills", "damaged stores", "disconnects", "withheld", "late", "failed updates"),
    *("full disks", "clock steps", "reboots"),
    *("pod-level pods", "pod-level resizes", "debuggers", "restarts of all", "devices"),
    *ANNOTATIONS,
    *(Reason.NOT_ENOUGH_CPUS, Reason.NOT_ENOUGH_MEMORY, Reason.TOPOLOGY, Reason.NOTICE),
]
"""What a run with static memory counts, besides events and steps."""


def annotation(pod, name):
    return pod.manifest.annotations.get(f"nri-cpuset/{name}", "")


def is_pod_level(pod):
    return bool(pod.manifest.limits.millicpus)


def neighbours(pod, name):
    return [other for other in pod.containers if other != name and pod.is_running(other)]


def own_cpus(pod, size):
    """How many exclusive CPUs a container's own resources earn."""
    millicpus = size.requests.millicpus
    eligible = pod.manifest.qos is Qos.GUARANTEED and annotation(pod, "exclusive") != "false"
    earns = eligible and millicpus == size.limits.millicpus and not millicpus % 1000
    return millicpus // 1000 if earns else 0


class FaultRun:
    def __init__(self, node, seed, static_memory):
        self.node, self.random, self.static_memory = node, random.Random(seed), static_memory
        self.pods, self.late = [], []
        self.gpus = {}
        self.latest = {}
        """By pod and name, the last container, even if removed: its memory may be held."""
        self.failed_memory = Counter()
        """By pod, the most memory that a failed update asked for, even if it was reverted since."""
        self.unmourned = []
        """Deleted pods of whose end the daemon may not have heard."""
        self.counts = Counter()
        self.placed = {}
        """By container id, where it ran when last seen with exactly the CPUs it asks for."""
        self.resident_mib = []
        """At every hundredth step."""
        self.disk = ExitStack()
        tree = DeviceTree(node.host.root)
        for numa in NODES:
            tree.interface(f"eth{numa}", tree.pci(f"0000:{numa}1:00.0", numa))
            tree.nvidia_gpu(numa, f"0000:{numa}2:00.0", numa)
        node.port.observers.append(lambda *_: self.counts.update(["events"]))
        self.set_clock = with_settable_clock(node)

    def run(self, events):
        # In turn, so that a short run has them all.
        deaths = cycle([self._kill, self._kill, self._reboot, self._kill])
        troubles = cycle([self._disconnect, self._fill_disk, self._step_clock])
        while self.counts["events"] < events:
            self.counts["steps"] += 1
            roll = self.random.random()
            # One process lives through the second half, so that a leak would add up.
            if roll < 0.02 and self.counts["events"] < events / 2:
                next(deaths)()
            elif roll < 0.05:
                next(troubles)()
            elif roll < 0.18:
                before = list(self.pods)
                with self.node.runtime.withholding(*self.random.sample(LOSABLE, 2)) as withheld:
                    self._step()
                self.counts["withheld"] += len(withheld)
                self.late += [each for each in withheld if each.event >= NriEvent.StopContainer]
                self.unmourned += [pod for pod in before if withheld and pod not in self.pods]
            elif roll < 0.26 and self.late:
                self.counts["late"] += 1
                self.node.runtime.deliver(self.random.choice(self.late))
                del self.late[:-20]
            elif roll > 0.96:
                self.disk.close()
            else:
                self._step()
            self._check()
        self.disk.close()
        self._check_nothing_leaked()

    # What kubelet does.

    def _step(self, judged=True):
        roll = self.random.random()
        if not self.pods or (roll < 0.3 and len(self.pods) < MOST_PODS):
            pod, roll = self._add_pod(), 1
        else:
            pod = self.random.choice(self.pods)
        if roll < 0.47:
            self.pods.remove(pod)
            pod.delete()
        elif judged:
            with self._refusals_judged(pod):
                self._change(pod)
        else:
            self._change(pod)

    def _add_pod(self):
        choose, chance = self.random.choice, self.random.random
        name, size, total = f"p{self.counts['steps']}-{len(self.gpus)}", choose(SIZES), 0
        init = choose([{}, {}, {"init": choose(SIZES)}])
        sidecars = choose([{}, {}, {"side": choose(SIZES[:4])}])
        qos = choose([Qos.GUARANTEED] * 4 + [Qos.BURSTABLE])
        if qos is Qos.GUARANTEED and chance() < 0.3:
            self.counts["pod-level pods"] += 1
            total = choose([2, 3, 4, 4.5, 6])
            size = choose([None, None, 1, 1.5, total - 1, (1, None), (1, 2)])
            init = choose([{}, {}, {"init": None}, {"init": 1}])
            sidecars = choose([{}, {"side": None}, {"side": None}, {"side": 0.5}])
        chosen = {key: choose(values) for key, values in ANNOTATIONS.items() if chance() < 0.2}
        self.counts.update(list(chosen))
        manifest = make_pod(
            name,
            size,
            qos,
            init=init,
            sidecars=sidecars,
            memory=choose(MEMORY),
            annotations={f"nri-cpuset/{key}": value for key, value in chosen.items()},
            pod_cpus=total,
        )
        gpus = choose(GPUS)
        self.counts["devices"] += len(gpus)
        devices = [Device("c", 195, minor, f"/dev/nvidia{minor}") for minor in gpus]
        self.pods.append(pod := self.node.add(manifest, {"app": devices}))
        self.gpus[name] = gpus
        return pod

    def _change(self, pod):
        roll = self.random.random()
        if not pod.is_running():
            pod.start()
            pod.collect_garbage()
        elif roll < 0.2:
            names = [each.name for each in pod.manifest.containers if pod.is_running(each.name)]
            pod.restart(self.random.choice(names))
            pod.collect_garbage()
        elif roll < 0.27:
            self.counts["restarts of all"] += 1
            pod.restart_all()
        elif roll < 0.37 and pod.is_running("debugger"):
            pod.stop_container("debugger")
        elif roll < 0.37 and "debugger" not in self.latest.get(pod, {}) | pod.containers:
            # Only once: Kubernetes lets no ephemeral container's name be used again.
            self.counts["debuggers"] += 1
            pod.debug()
        else:
            self._resize(pod, retry=roll < 0.55, fail=roll > 0.9)

    def _resize(self, pod, retry, fail):
        choose = self.random.choice
        self.counts["failed updates"] += fail
        before = {name: pod.applied(name).limits.millicpus for name in pod.containers}
        if retry and pod.refusals:
            pod.apply()
        elif is_pod_level(pod):
            self.counts["pod-level resizes"] += 1
            containers = pod.manifest.containers
            least = max(
                sum(each.requests.millicpus for each in containers),
                *(each.limits.millicpus for each in containers),
            )
            pod.resize_pod(cpus=max(choose(SIZES), least / 1000), fail=fail)
        else:
            pod.resize(cpus=choose(SIZES), memory=choose([0, 0, choose(MEMORY)]), fail=fail)
        if fail:
            memory = pod.manifest.container("app").limits.memory
            self.failed_memory[pod] = max(memory, self.failed_memory[pod])
        for name, container in pod.containers.items():
            size = pod.applied(name).limits.millicpus
            if size % 1000 and size != before[name]:
                self.placed.pop(container.id, None)

    # What goes wrong.

    def _disconnect(self):
        self.counts["disconnects"] += 1
        self.node.reconnect()
        self.unmourned.clear()

    def _fill_disk(self):
        """Until some later step. The cgroups' files, which are on no disk, still fit."""
        self.counts["full disks"] += 1
        self.disk.enter_context(full_disk(self.node, spare=200))

    def _step_clock(self):
        self.counts["clock steps"] += 1
        self.set_clock(self.random.choice([0, 120, -3600, 86_400]))

    def _kill(self):
        """At some point within a step, so also between a commit and its reply."""
        self.counts["kills"] += 1
        daemon, store = self.node.daemon, self.node.run_dir / "state.db"
        killer = threading.Timer(self.random.uniform(0, 0.003), daemon.kill)
        killer.start()
        self._step(judged=False)
        killer.join()
        self.disk.close()
        if self.random.random() < 0.5:
            self._step(judged=False)
        if self.counts["kills"] % 3 == 1:
            self.counts["damaged stores"] += 1
            for path in store.parent.glob("state.db*"):
                path.unlink()
            if self.random.random() < 0.5:
                store.write_bytes(self.random.randbytes(5000))
        daemon.start()
        self.unmourned.clear()

    def _reboot(self):
        self.counts["reboots"] += 1
        self.disk.close()
        self.node.reboot()
        self.late, self.unmourned = [], []
        for pod in self.random.sample(self.pods, len(self.pods)):
            with self._refusals_judged(pod):
                pod.start()
            self._check()

    # What has to hold.

    def _running(self):
        return [
            (pod, name, container)
            for pod in self.pods
            for name, container in pod.containers.items()
            if pod.is_running(name)
        ]

    def _check(self, settled=False):
        """No overlap, no needless move and no excess; once `settled`, no leak either."""
        for pod in self.pods:
            self.latest.setdefault(pod, {}).update(pod.containers)
        # A pod's total can fall with no update of a container that shows it: one that kubelet
        # never resizes, or has recreated at that size already. Only the self-check sees that.
        for pod in filter(is_pod_level, self.pods):
            if pod.is_running("debugger") or (pod in self.failed_memory and pod.is_running()):
                wait_until(lambda pod=pod: self._is_within_total(pod))
        self._check_books(settled)

    def _is_within_total(self, pod):
        listed = ask(self.node.run_dir, "status")["containers"]
        own = [each for each in listed if each["pod"] == pod.manifest.name]
        settled = [e for e in own if e["exclusive"] and not e.keys() & {"notice", "resizing_to"}]
        pinned = sum(len(CpuSet.parse(e["cpus"]) | CpuSet.parse(e["idle"])) for e in settled)
        quota, total = self.node.cgroups.quota(pod.cgroup) or 0, self._total(pod)
        within = 1000 * pinned <= total and quota <= (total + WEIGHT_STEP) * 100
        pool = self.node.shared_cpus()
        shared = (e["container"] for e in own if not e["exclusive"])
        return within and all(pool <= pod.cpus(name) for name in shared if pod.is_running(name))

    def _check_books(self, settled):
        status = ask(self.node.run_dir, "status")
        books = {each["subject"]: each for each in status["containers"]}
        running = [(c, books[f"{p.manifest.key}/{n}"], p, n) for p, n, c in self._running()]
        where = {container.id: pod.cpus(name) for container, _, pod, name in running}
        taken, by_pod = CpuSet(), Counter()
        for container, entry, pod, name in running:
            cpus, size = where[container.id], pod.applied(name)
            if not entry["exclusive"]:
                assert not (own_cpus(pod, size) and settled) or entry["problem"], entry
                if is_pod_level(pod):  # It may have been pinned on a guess.
                    self.placed.pop(container.id, None)
                self._check_shared(pod, name, entry)
                continue
            if "idle-siblings" in annotation(pod, "cpu-options"):
                cpus = CpuSet.union(MACHINE.cores[MACHINE.cpus[cpu].core] for cpu in cpus)
            taken |= cpus
            for other, others_entry, *_ in running:
                assert other is container or not cpus & where[other.id], (entry, others_entry)
            if "notice" not in entry:
                assert 1000 * len(cpus) <= size.limits.millicpus, (entry, size)
            if not entry.keys() & {"notice", "resizing_to"}:
                by_pod[pod] += 1000 * len(cpus)
            if 1000 * len(cpus) == size.limits.millicpus:
                before = self.placed.get(container.id, cpus)
                assert before <= cpus or cpus <= before, (entry, before)
                self.placed[container.id] = cpus
                assert not settled or is_pod_level(pod) or pod.quota(name) is None, entry
            else:
                self.placed.pop(container.id, None)
                assert not settled or entry["problem"], entry
        for pod, millicpus in by_pod.items():
            assert millicpus <= self._total(pod), pod.manifest
        self.placed = {each: cpus for each, cpus in self.placed.items() if each in where}
        if settled:
            assert self.node.shared_cpus() == self.node.machine.online - taken
        if self.counts["steps"] % 100 == 0:
            text = Path(f"/proc/{self.node.daemon.pid}/status").read_text()
            self.resident_mib.append(int(re.search(r"VmRSS:\s*(\d+)", text)[1]) / 1024)

    def _total(self, pod):
        """In millicpus. kubelet lowers the cgroup's weight only once a shrink has been applied."""
        halves = round(int(self.node.cgroups.read(pod.cgroup, "cpu.weight")) / 19.5)
        return max(500 * halves, pod.manifest.need.millicpus)

    def _check_shared(self, pod, name, entry):
        """It has its quota. One that shows the pod's total shares that with its neighbours."""
        size = pod.applied(name)
        if limit := size.limits.millicpus:
            assert 0 < (pod.quota(name) or 0) <= limit * 100, (entry, size, pod.quota(name))
        if is_pod_level(pod) and size.requests.millicpus != limit and neighbours(pod, name):
            # Without a quota of its own, a pod can use what its containers' limits add up to.
            limits = (pod.applied(each).limits.millicpus for each in (name, *neighbours(pod, name)))
            quota = self.node.cgroups.quota(pod.cgroup) or 100 * sum(limits)
            assert 0 < quota <= (self._total(pod) + WEIGHT_STEP) * 100, (entry, pod.manifest, quota)

    @contextmanager
    def _refusals_judged(self, pod):
        """Check that what is refused inside has no room, or is refused as its pod asked."""
        old, pool = dict(pod.refusals), self.node.shared_cpus()
        yield
        for name, message in pod.refusals.items():
            if message is old.get(name) or message == "runc update failed":
                continue
            reason = Reason(re.search("|".join(Reason), message)[0])
            self.counts[reason.value] += 1
            if reason is Reason.NOT_EXCLUSIVE:
                assert annotation(pod, "exclusive") == "required", message
            elif reason is Reason.ANNOTATION:
                assert {"align-by-socket", "single-numa-node"} <= {
                    *pod.manifest.annotations.values()
                }, message
            elif reason is Reason.NOTICE:
                assert annotation(pod, "scale-down-delay"), message
            else:
                asked = self._request(pod, name)
                room = self._room(pod, name, pool & self.node.shared_cpus())
                owned = pod.cpus(name) - pool if pod.is_running(name) else EMPTY
                if "idle-siblings" in annotation(pod, "cpu-options"):
                    owned = CpuSet.union(MACHINE.cores[MACHINE.cpus[cpu].core] for cpu in owned)
                if len(owned) > asked.cpus:  # A shrink chooses among its own.
                    room.available, owned = owned, EMPTY
                found = has_room(MACHINE, asked, room, self._policy(pod), owned)
                assert not found, (name, message, pod.manifest, asked, room, owned)

    def _policy(self, pod):
        options = frozenset(map(CpuOption, annotation(pod, "cpu-options").split()))
        topology = TopologyPolicy(annotation(pod, "topology-policy") or "best-effort")
        return Policy(options, topology, static_memory=self.static_memory)

    def _request(self, pod, name):
        if name == "debugger":  # It may be taken for a container with the pod's memory as its own.
            return Request(0, pod.manifest.limits.memory)
        manifest, container = pod.manifest, pod.manifest.container(name)
        cpus, limits = own_cpus(pod, container), manifest.enforced(container)[1]
        if not container.limits.millicpus and annotation(pod, "exclusive") != "false":
            # Until a neighbour shows otherwise, the pod's total looks like its own.
            shows_total = container.requests.millicpus in (0, limits.millicpus)
            if (
                shows_total
                and not limits.millicpus % 1000
                and (pod.is_running(name) or not neighbours(pod, name))
            ):
                cpus = limits.millicpus // 1000
        places = []
        if near := annotation(pod, "near"):
            places.append(Locality(near, CpuSet.of([int(near[-1])])))
        if name == "app" and (gpus := self.gpus[manifest.name]):
            places.append(Locality("GPUs", CpuSet.of(gpus), inferred=True))
        bound = pod.is_running(name) and pod.containers[name].spec.cpu.mems
        mems = pod.mems(name) if bound else EMPTY
        return Request(cpus, limits.memory, {}, tuple(places), mems)

    def _room(self, pod, name, pool):
        """The least that is free: a container is charged in full on each node that it may use."""
        used = dict.fromkeys(NODES, NOTHING)
        for other in (*self.pods, *self.unmourned):
            for each, container in (self.latest.get(other, {}) | other.containers).items():
                if other.manifest.qos is not Qos.GUARANTEED or (other, each) == (pod, name):
                    continue
                memory = other.applied(each).limits.memory
                wanted = self.failed_memory[other] if each == "app" else 0
                # A growth that failed stays booked until the daemon gives up on it.
                mems = CpuSet.parse(container.spec.cpu.mems) if wanted <= memory else NODES
                for numa in mems or NODES:
                    used[numa] += Resources(memory=max(memory, wanted))
        capacity = {numa.id: Resources(memory=numa.memory_bytes) for numa in MACHINE.numa.values()}
        return Room(pool - RESERVED, RESERVED, EMPTY, pool, capacity, used)

    def _check_nothing_leaked(self):
        """The daemon finds the lost stops by itself."""
        self.node.reconnect()
        self._check(settled=True)
        with self.node.runtime.withholding(*LOSABLE):
            while self.pods:
                self.pods.pop().delete()
        wait_until(lambda: self.node.shared_cpus() == self.node.machine.online)
        assert not self.node.run(make_pod("all", len(self.node.machine.online) - 1)).refusals


def fault_run(events, seed):
    static_memory = bool(seed % 2)
    config = {"reservedSystemCPUs": str(RESERVED)}
    config["memoryManagerPolicy"] = "Static" if static_memory else "None"
    with simulated_node(MACHINE, config, start=False) as node:
        run = FaultRun(node, seed, static_memory)
        try:
            run.run(events)
        except BaseException:
            print(*node.daemon.log.splitlines()[-40:], sep="\n")
            raise
        assert "Traceback" not in node.daemon.log
        assert "InternalError" not in node.daemon.log
        return run


if __name__ == "__main__":
    events, seed = [*map(int, sys.argv[1:]), *(100_000, 1)[len(sys.argv) - 1 :]]
    run = fault_run(events, seed)
    print(dict(run.counts))
    last_quarter = run.resident_mib[-len(run.resident_mib) // 4 :]
    print(f"resident in the last quarter: {min(last_quarter):.1f} to {max(last_quarter):.1f} MiB")
    assert max(last_quarter) - min(last_quarter) < 1
