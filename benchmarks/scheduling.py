"""Pods come and go on a cluster of real daemons, under the stock scheduler and under ours."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random

from benchmarks.placement import SIZES
from benchmarks.results import Row
from benchmarks.rig import Options
from nri_plugin.cli.plan import described
from nri_plugin.control.client import ask
from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.placement.alignment import alignment
from nri_plugin.scheduler.protocol import SCHEDULER_NAME
from nri_plugin.simulation.manifest import make_pod
from tests.kube.cluster import running_cluster
from tests.kube.scheduling import STOCK, StandInCluster, stand_in_cluster, until, why_unscheduled
from tests.placement.support import grid

FOUR_BY_TWENTY = grid(sockets=2, nodes=2, cores=10)
STRICT = {"topologyManagerPolicy": "single-numa-node"}
EVERYTHING = STRICT | {
    "cpuManagerPolicyOptions": {"full-pcpus-only": True},
    "memoryManagerPolicy": "Static",
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "32Mi"}}],
}
BURST = 10
ARRIVALS = 500
WAKINGS = 10
_MI = 1 << 20


def plain_pod(name: str, random: Random) -> PodManifest:
    return make_pod(name, random.choice(SIZES))


def elaborate_pod(name: str, random: Random) -> PodManifest:
    """Make a pod of up to four containers of whole cores."""
    size = random.choice(SIZES)
    cores = (size + 1) // 2
    first = random.randint(1, cores)
    apps = {"app": 2 * first} | ({"second": 2 * (cores - first)} if first < cores else {})
    init = {"init": 2 * random.randint(1, cores)} if random.random() < 0.3 else None
    sidecars = {"proxy": 0.1} if random.random() < 0.3 else None
    memory = random.choice((16, 32, 48)) * cores * _MI
    return make_pod(name, apps, init=init, sidecars=sidecars, memory=memory)


@dataclass
class Churn:
    """Submits bursts, while random pods leave to keep the load, and counts what becomes of them.

    Pods start in random order. One that is refused, or that fits no node, is counted and deleted.
    """

    cluster: StandInCluster
    scheduler: str = SCHEDULER_NAME
    make: Callable[[str, Random], PodManifest] = plain_pod
    meanwhile: Callable[["Churn"], None] = lambda _: None
    """Runs when a burst has been submitted, and none of it has started."""
    counts: Counter[str] = field(default_factory=Counter)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def fill(self, load: float) -> None:
        """Bring the cluster up to the load. Of these pods, only the stranded are counted."""
        before = self.counts.copy()
        for _ in range(self._capacity() // 1000):
            spare = load * self._capacity() - self._requested()
            if (size := min(int(spare / 8000), 10 * BURST)) < 1:
                break
            running = self.counts["running"]
            self._submit(self._draw(size))
            if running == self.counts["running"]:
                break
        stranded = self.counts["stranded"] - before["stranded"]
        self.counts = before + Counter({"stranded in the filling": stranded})

    def run(self, load: float, arrivals: int) -> Counter[str]:
        self.counts = Counter()
        self.fill(load)
        for _ in range(arrivals // BURST):
            burst = self._draw(BURST)
            coming = sum(pod.need.millicpus for pod in burst)
            while self.cluster.pods and self._requested() + coming > load * self._capacity():
                self.cluster.remove(self.cluster.random.choice(sorted(self.cluster.pods)))
            self._submit(burst, self.meanwhile)
        return self.counts

    def resize_one(self) -> None:
        """Resize a running pod. As its owner would, take back a resize that the node refuses."""
        cluster = self.cluster
        name, size = cluster.random.choice(sorted(cluster.pods)), cluster.random.choice(SIZES)
        before = cluster.manifests[name].need.millicpus // 1000
        if size != before and not cluster.resize(name, size):
            cluster.resize(name, before)

    def _draw(self, count: int) -> list[PodManifest]:
        return [self.make(f"pod-{next(self._numbers)}", self.cluster.random) for _ in range(count)]

    def _submit(
        self, burst: list[PodManifest], meanwhile: Callable[["Churn"], None] = lambda _: None
    ) -> None:
        cluster = self.cluster
        for manifest in burst:
            cluster.submit(manifest, self.scheduler, labels={"burst": burst[0].name})
        meanwhile(self)
        selector = f"burst={burst[0].name}"

        def is_tried(pod: dict) -> bool:
            return bool(pod["spec"].get("nodeName") or why_unscheduled(pod))

        def is_settled() -> bool:
            objects = cluster.sync(selector)
            waiting = (pod for pod in burst if pod.name not in cluster.pods)
            return all(is_tried(objects[pod.name]) and not self._has_room(pod) for pod in waiting)

        until(lambda: all(map(is_tried, cluster.objects(selector).values())), 180)
        until(is_settled, 180)
        results = {pod.name: self._result(pod) for pod in burst}
        # Those that wait go first, lest they be bound to the room that the stranded leave.
        for result in ("unscheduled", "stranded"):
            for name in (name for name in results if results[name] == result):
                cluster.remove(name)
        self.counts.update([*results.values(), *["arrived"] * len(burst)])

    def _result(self, manifest: PodManifest) -> str:
        pod = self.cluster.pods.get(manifest.name)
        if pod is None or pod.refusals:
            return "stranded" if pod else "unscheduled"
        machine = self.cluster.nodes[self.cluster.homes[manifest.name]].machine
        spans = alignment(machine, pod.cpus())
        levels = ("numa_node", "l3", "core")
        self.counts["wide"] += any(spans[each].spans > spans[each].needs for each in levels)
        return "running"

    def _has_room(self, manifest: PodManifest) -> bool:
        """Whether the scheduler owes the pod a node: by totals, and for ours by a daemon's word."""
        for name, node in self.cluster.nodes.items():
            pods = (p for key, p in self.cluster.pods.items() if self.cluster.homes[key] == name)
            total = sum((pod.manifest.need for pod in pods), manifest.need)
            memory = sum(each.memory_bytes for each in node.machine.numa.values())
            if total.millicpus > 1000 * (len(node.machine.cpus) - 1) or total.memory > memory:
                continue
            if self.scheduler == STOCK:
                return True
            rows = ask(node.run_dir, "plan", pods=[described(manifest)])["containers"]
            if all(row["state"] != "refused" for row in rows):
                return True
        return False

    def _capacity(self) -> int:
        return sum(1000 * (len(node.machine.cpus) - 1) for node in self.cluster.nodes.values())

    def _requested(self) -> int:
        return sum(self.cluster.millicpus[name] for name in self.cluster.pods)


def disturb(churn: Churn) -> None:
    """Resize two pods while a burst is on its way, and in every tenth kill the extender."""
    churn.resize_one()
    churn.resize_one()
    if churn.counts["arrived"] % (10 * BURST) == BURST:
        churn.cluster.extender.kill()
        churn.cluster.start_extender()


BURSTS = {
    "stock": (STRICT, {"scheduler": STOCK}),
    "ours": (STRICT, {}),
    "stock, whole cores and memory": (EVERYTHING, {"scheduler": STOCK, "make": elaborate_pod}),
    "ours, whole cores and memory": (EVERYTHING, {"make": elaborate_pod}),
    "ours, resizes and restarts": (STRICT, {"meanwhile": disturb}),
}
SPANS = ("xeon-2s-128", "snc4-224", "epyc-genoa-nps4-384")
CASES = (*BURSTS, *(f"{machine}, {whose}" for machine in SPANS for whose in ("stock", "ours")))


@contextmanager
def _cluster(count: int, machine: object, config: dict, scheduler: str) -> Iterator[StandInCluster]:
    with running_cluster() as servers, stand_in_cluster(servers) as cluster:
        cluster.add_nodes(count, machine, config | {"publishTopology": scheduler != STOCK})
        if scheduler != STOCK:
            cluster.start_extender()
        cluster.start_scheduler(scheduler)
        yield cluster


def bursts(options: Options) -> Iterator[Row]:
    """Bursts of 10 pods at 95% load, on six single-numa-node nodes of 4 x 20 CPUs."""
    for name, (config, how) in BURSTS.items():
        if options.runs(name):
            with _cluster(6, FOUR_BY_TWENTY, config, how.get("scheduler", SCHEDULER_NAME)) as made:
                counts = Churn(made, **how).run(0.95, ARRIVALS)
            promised = name.startswith("ours") and "meanwhile" not in how
            stranded = counts["stranded"] + counts["stranded in the filling"] * promised
            idle, detail = 100 - 100 * counts["running"] / ARRIVALS, f"of {ARRIVALS}"
            yield Row(f"Stranded pods: {name}", stranded, "", 0 if promised else None, detail)
            yield Row(f"Pods that do not run: {name}", idle, "%", 6 if promised else None)


def waking(options: Options) -> Iterator[Row]:
    """A pod fits nowhere, until another shrinks. Only the node hears of that."""
    published, bound = [], []
    with _cluster(1, FOUR_BY_TWENTY, STRICT, SCHEDULER_NAME) as cluster:
        (node,) = cluster.nodes
        for name in "abcd":
            cluster.run(make_pod(name, 12))

        def version() -> str:
            topology = cluster.cluster.call("GET", f"{TOPOLOGIES}/{node}")
            return topology["metadata"]["resourceVersion"]

        for number in range(WAKINGS):
            cluster.submit(make_pod("waiting", 10))
            until(lambda: why_unscheduled(cluster.objects()["waiting"]))
            time.sleep(1 + number / 2)  # So as to meet kube-scheduler's back-off at any point.
            before, began = version(), time.monotonic()
            cluster.pods["a"].resize(cpus=2)
            until(lambda before=before: version() != before)
            published.append(time.monotonic() - began)
            until(lambda: cluster.objects()["waiting"]["spec"].get("nodeName"))
            bound.append(time.monotonic() - began)
            cluster.remove("waiting")
            before = version()
            cluster.pods["a"].resize(cpus=12)
            until(lambda before=before: version() != before)
    yield Row("From a change to its publishing", max(published), " s", 1, f"worst of {WAKINGS}")
    yield Row("From room appearing to the binding", max(bound), " s", 15, f"worst of {WAKINGS}")


def spans(options: Options) -> Iterator[Row]:
    """Placements that are wider than their size needs, on 20 best-effort nodes."""
    for machine in SPANS:
        targets = {0.85: 0.1, 0.95: None}
        for name, scheduler in ((f"{machine}, stock", STOCK), (f"{machine}, ours", SCHEDULER_NAME)):
            if not options.runs(name):
                continue
            with _cluster(20, machine, {}, scheduler) as made:
                churn = Churn(made, scheduler)
                for load, target in dict(targets).items():
                    counts = churn.run(load, options.rounds)
                    wide = 100 * counts["wide"] / counts["running"]
                    detail = f"{counts['wide']} of {counts['running']}"
                    if scheduler == STOCK:
                        target, targets[0.95] = None, wide / 2
                    yield Row(f"Wide at {load:.0%} load: {name}", wide, "%", target, detail)
