"""Drives a fault run: what kubelet does, and what goes wrong."""

import random
import re
import threading
from collections import Counter
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.placement.policy import CpuOption, TopologyPolicy
from nri_plugin.placement.request import Reason
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.plugin_port import NriEvent
from tests.daemon.support import full_disk, wait_until, with_settable_clock
from tests.devices.device_tree import DeviceTree
from tests.faults.facts import (
    MACHINE,
    NODES,
    RESERVED,
    is_pod_level,
)
from tests.faults.promises import Promises
from tests.faults.refusals import Refusals

SIZES = [0.5, 1, 1, 1.5, 2, 2, 3, 4, 6, 8]
MEMORY = [mib << 20 for mib in (16, 16, 32, 32, 32, 64, 64, 300, 1100)]
MOST_PODS = 14
ANNOTATIONS = {
    "exclusive": ["false", "required"],
    "topology-policy": [each.value for each in TopologyPolicy],
    "cpu-options": [each.value for each in CpuOption if each is not CpuOption.STRICT_RESERVATION],
    "retain": ["false"],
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


class FaultRun:
    def __init__(self, node, seed, static_memory):
        self.node, self.random = node, random.Random(seed)
        self.pods, self.late = [], []
        self.counts = Counter()
        self.promises = Promises(node, self.pods)
        self.refusals = Refusals(node, self.pods, self.counts, static_memory)
        self.anonymous_mib = []
        """At every hundredth step. Pages of code are left out: dropping them would hide a leak."""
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
                self.refusals.unmourned += [
                    pod for pod in before if withheld and pod not in self.pods
                ]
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
            with self.refusals.judged(pod):
                self._change(pod)
        else:
            self._change(pod)

    def _add_pod(self):
        choose, chance = self.random.choice, self.random.random
        name, size, total = f"p{self.counts['steps']}-{len(self.refusals.gpus)}", choose(SIZES), 0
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
        self.refusals.gpus[name] = gpus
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
        elif roll < 0.37 and "debugger" not in self.refusals.latest.get(pod, {}) | pod.containers:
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
            self.promises.failed.add(pod)
            memory = pod.manifest.container("app").limits.memory
            self.refusals.failed_memory |= Counter({pod.containers["app"].id: memory})
        for name, container in pod.containers.items():
            size = pod.applied(name).limits.millicpus
            if size % 1000 and size != before[name]:
                self.promises.placed.pop(container.id, None)

    # What goes wrong.

    def _disconnect(self):
        self.counts["disconnects"] += 1
        self.node.reconnect()
        self.refusals.unmourned.clear()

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
        self.refusals.unmourned.clear()

    def _reboot(self):
        self.counts["reboots"] += 1
        self.disk.close()
        self.node.reboot()
        self.late.clear()
        self.refusals.unmourned.clear()
        for pod in self.random.sample(self.pods, len(self.pods)):
            with self.refusals.judged(pod):
                pod.start()
            self._check()

    # What has to hold.

    def _check(self, settled=False):
        for pod in self.pods:
            self.refusals.latest.setdefault(pod, {}).update(pod.containers)
        self.promises.check(settled)
        if self.counts["steps"] % 100 == 0:
            text = Path(f"/proc/{self.node.daemon.pid}/status").read_text()
            self.anonymous_mib.append(int(re.search(r"RssAnon:\s*(\d+)", text)[1]) / 1024)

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
