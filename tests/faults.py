"""A seeded fault run against the real daemon: `python -m tests.faults [EVENTS] [SEED]`.

Pods come, go, crash and are resized while the daemon is killed and disconnected, events are lost,
late or repeated, updates fail and the store is damaged. The cgroups are checked after every step.
"""

import random
import re
import sys
import threading
from collections import Counter
from pathlib import Path

from nri_plugin.allocation.workload import Qos
from nri_plugin.control.client import ask
from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.simulation.pod import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.daemon.support import wait_until
from tests.placement.support import grid

SIZES = [0.5, 1, 1, 1.5, 2, 2, 3, 4, 6, 8]
MOST_PODS = 14
LOSABLE = [
    NriEvent.RunPodSandbox,
    NriEvent.CreateContainer,
    NriEvent.PostStartContainer,
    NriEvent.StopContainer,
    NriEvent.RemoveContainer,
    NriEvent.StopPodSandbox,
    NriEvent.RemovePodSandbox,
]


class FaultRun:
    def __init__(self, node, seed):
        self.node, self.random = node, random.Random(seed)
        self.pods, self.late = [], []
        self.counts = Counter()
        self.placed = {}
        """By container id, where it ran when last seen with exactly the CPUs it asks for."""
        self.resident_mib = []
        """At every hundredth step."""
        node.port.observers.append(lambda *_: self.counts.update(["events"]))

    def run(self, events):
        while self.counts["events"] < events:
            self.counts["steps"] += 1
            roll = self.random.random()
            # One process lives through the second half, so that a leak would add up.
            if roll < 0.01 and self.counts["events"] < events / 2:
                self._kill()
            elif roll < 0.02:
                self.counts["disconnects"] += 1
                self.node.reconnect()
            elif roll < 0.15:
                with self.node.runtime.withholding(*self.random.sample(LOSABLE, 2)) as withheld:
                    self._step()
                self.counts["withheld"] += len(withheld)
                self.late += [each for each in withheld if each.event >= NriEvent.StopContainer]
            elif roll < 0.25 and self.late:
                self.counts["late"] += 1
                self.node.runtime.deliver(self.random.choice(self.late))
                del self.late[:-20]
            else:
                self._step()
            self._check()
        self._check_nothing_leaked()

    def _step(self):
        choose, roll = self.random.choice, self.random.random()
        if not self.pods or (roll < 0.3 and len(self.pods) < MOST_PODS):
            manifest = make_pod(
                f"p{self.counts['steps']}",
                choose(SIZES),
                choose([Qos.GUARANTEED] * 4 + [Qos.BURSTABLE]),
                init=choose([{}, {}, {"init": choose(SIZES)}]),
                sidecars=choose([{}, {}, {"side": choose(SIZES[:4])}]),
            )
            self.pods.append(self.node.run(manifest))
            return
        pod = choose(self.pods)
        if roll < 0.5:
            self.pods.remove(pod)
            pod.delete()
        elif not pod.is_running():
            pod.start()
        elif roll < 0.65:
            pod.restart()
            pod.collect_garbage()
        else:
            fail = roll > 0.93
            self.counts["failed updates"] += fail
            container = pod.containers["app"]
            size = container.spec.cpu.shares.value
            pod.resize(cpus=choose(SIZES), fail=fail)
            if container.spec.cpu.shares.value % 1024 and size != container.spec.cpu.shares.value:
                self.placed.pop(container.id, None)

    def _kill(self):
        """At some point within a step, so also between a commit and its reply."""
        self.counts["kills"] += 1
        daemon, store = self.node.daemon, self.node.run_dir / "state.db"
        killer = threading.Timer(self.random.uniform(0, 0.003), daemon.kill)
        killer.start()
        self._step()
        killer.join()
        if self.random.random() < 0.5:
            self._step()
        damage = self.random.random()
        if damage < 0.3:
            self.counts["damaged stores"] += 1
            for path in store.parent.glob("state.db*"):
                path.unlink()
            if damage < 0.15:
                store.write_bytes(self.random.randbytes(5000))
        daemon.start()

    def _running(self):
        return [
            (pod, name, container)
            for pod in self.pods
            for name, container in pod.containers.items()
            if pod.is_running(name)
        ]

    def _check(self, settled=False):
        """No overlap and no needless move; once `settled`, no leak either."""
        status = ask(self.node.run_dir, "status")
        books = {each["subject"]: each for each in status["containers"]}
        running = [(c, books[f"{p.manifest.key}/{n}"], p, n) for p, n, c in self._running()]
        where = {container.id: pod.cpus(name) for container, _, pod, name in running}
        taken = CpuSet()
        for container, entry, pod, name in running:
            cpus, shares = where[container.id], container.spec.cpu.shares.value
            whole = pod.manifest.qos is Qos.GUARANTEED and not shares % 1024
            if not (whole and entry["exclusive"]):
                assert not (whole and settled) or entry["problem"], entry
                continue
            taken |= cpus
            for other, others_entry, *_ in running:
                assert other is container or not cpus & where[other.id], (entry, others_entry)
            if len(cpus) == shares // 1024:
                before = self.placed.get(container.id, cpus)
                assert before <= cpus or cpus <= before, (entry, before)
                self.placed[container.id] = cpus
                assert not settled or pod.quota(name) is None, entry
            else:
                self.placed.pop(container.id, None)
                assert not settled or entry["problem"], entry
        self.placed = {each: cpus for each, cpus in self.placed.items() if each in where}
        if settled:
            assert self.node.shared_cpus() == self.node.machine.online - taken
        if self.counts["steps"] % 100 == 0:
            text = Path(f"/proc/{self.node.daemon.pid}/status").read_text()
            self.resident_mib.append(int(re.search(r"VmRSS:\s*(\d+)", text)[1]) / 1024)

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
    with simulated_node(grid(sockets=2, l3s=2, cores=4), {"reservedSystemCPUs": "0"}) as node:
        run = FaultRun(node, seed)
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
