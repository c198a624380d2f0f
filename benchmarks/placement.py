"""How tight placements stay while pods come, go and change size."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations

from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption, Policy, Strategy
from nri_plugin.placement.request import Owned, Refusal, Request, Room
from nri_plugin.placement.tables import Tables
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

TARGETS = {
    "xeon-2s-128": 0.1,
    "snc4-224": 1.5,
    "epyc-genoa-nps1-384": 2.0,
    "epyc-genoa-nps4-384": 2.0,
}
"""The most placements, in percent, that may be wider than their size needs in STANDARD."""
MOVING_TARGET = 10.0
"""The most growths, in percent, that may leave their L3 in STANDARD when they may move."""

ARRIVALS = 2000
SEEDS = range(5)
RESERVED = CpuSet.of([0])
ALIGNED = Policy()
KUBELET_AT_BEST = Policy(frozenset({CpuOption.ALIGN_L3}), strategy=Strategy.KUBELET)
ELASTIC = 0.25
SIZES = (1, 2, 2, 3, 4, 4, 4, 6, 8, 8, 12, 16)


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...] = SIZES
    load: float = 0.85
    elastic: float = 0.0
    """The share of pods that change size. One of them does after every second arrival."""
    headroom: bool = True
    """Whether placement is told which pods have been resized."""
    retain: bool = True


@dataclass
class Pod:
    grants: tuple[CpuSet, ...]
    elastic: bool


STANDARD = Workload("standard")
WORKLOADS = (
    STANDARD,
    Workload("95% load", load=0.95),
    Workload("small pods", sizes=(1, 1, 1, 2, 2, 3, 4)),
    Workload("large pods", sizes=(2, 4, 8, 8, 16, 16, 24, 32)),
)


def tight_fit_exists(tables: Tables, free: int, count: int) -> bool:
    """A search of every place, which owes nothing to the one that placement makes."""
    for nodes in combinations(tables.nodes.ids, tables.nodes.needed(count)):
        there = sum(nodes) & free
        parts = [l3 & there for l3 in tables.l3s.ids if l3 & there]
        for l3s in combinations(parts, min(tables.l3s.needed(count), len(parts))):
            if (cpus := sum(l3s)).bit_count() >= count:
                threads = sorted((core & cpus).bit_count() for core in tables.cores.touching(cpus))
                if sum(threads[-tables.cores.needed(count) :]) >= count:
                    return True
    return False


class Churn:
    """Pods arrive, and random ones leave to keep the load."""

    def __init__(self, machine: Machine, policy: Policy, workload: Workload, seed: int) -> None:
        self.policy, self.workload = policy, workload
        self.placer, self.tables = Placer(machine), Tables(machine)
        self.random = random.Random(seed)
        self.free = machine.online - RESERVED
        self.resized = EMPTY
        self.slack = len(self.free) * (1 - workload.load)
        self.pods: list[Pod] = []
        self.counts: Counter[str] = Counter()

    def run(self) -> Counter[str]:
        for arrival in range(ARRIVALS):
            try:
                self._arrive()
                if arrival % 2 and (elastic := [pod for pod in self.pods if pod.elastic]):
                    self._resize(self.random.choice(elastic))
            except Refusal:
                self.counts["refused"] += 1
        return self.counts

    def _room_for(self, count: int) -> Room:
        while self.pods and len(self.free) - count < self.slack:
            self.free |= CpuSet.union(self.pods.pop(self.random.randrange(len(self.pods))).grants)
        self.resized -= self.free
        told = self.resized if self.workload.headroom else EMPTY
        return Room(self.free, RESERVED, EMPTY, self.free | RESERVED, resized=told)

    def _arrive(self) -> None:
        tables, count = self.tables, self.random.choice(self.workload.sizes)
        cpus = self.placer.place(Request(count), self._room_for(count), self.policy).cpus
        levels = (tables.nodes, tables.l3s, tables.cores)
        if any(len(level.touching(cpus.mask)) > level.needed(count) for level in levels):
            self.counts["wide"] += 1
            self.counts["forced"] += not tight_fit_exists(tables, self.free.mask, count)
        self.counts["placed"] += 1
        self.pods.append(Pod((cpus,), self.random.random() < self.workload.elastic))
        self.free -= cpus

    def _resize(self, pod: Pod) -> None:
        owned = CpuSet.union(pod.grants)
        count = self.random.choice(self.workload.sizes)
        self.pods.remove(pod)  # It must not be the one that leaves to make the room.
        room = self._room_for(count - len(owned))
        self.pods.append(pod)
        before = Owned(pod.grants, movable=not self.workload.retain and count != len(owned))
        cpus = self.placer.resize(Request(count), room, self.policy, before).cpus
        if count > len(owned):
            self.counts["grown"] += 1
            self.counts["moved"] += not owned <= cpus
            for name, level in (("L3", self.tables.l3s), ("node", self.tables.nodes)):
                allowed = max(len(level.touching(owned.mask)), level.needed(count))
                if len(level.touching(cpus.mask)) > allowed:
                    self.counts[f"left {name}"] += 1
                    self.counts[f"left {name} at first"] += not owned & self.resized
        pod.grants = tuple(filter(None, (*(grant & cpus for grant in pod.grants), cpus - owned)))
        self.free = (self.free | owned) - cpus
        if cpus != owned:
            self.resized |= cpus


def measure(
    name: str, policy: Policy, workload: Workload, seeds: Iterable[int] = SEEDS
) -> Counter[str]:
    machine = load_machine(name)
    return sum((Churn(machine, policy, workload, seed).run() for seed in seeds), Counter())


def percent(counts: Counter[str], part: str, whole: str = "placed") -> float:
    return 100 * counts[part] / counts[whole]


def _row(workload: str, machine: str, *cells: object) -> None:
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"{workload:<12}{machine:<20}" + "".join(f"{cell:>10}" for cell in shown))


def arrivals() -> None:
    print("New pods wider than their size needs (%); forced: the free CPUs had no tight fit")
    _row("workload", "machine", "target", "aligned", "forced", "kubelet", "forced", "refused")
    for workload in WORKLOADS:
        for name, target in TARGETS.items():
            ours, theirs = (measure(name, rules, workload) for rules in (ALIGNED, KUBELET_AT_BEST))
            cells = [percent(each, part) for each in (ours, theirs) for part in ("wide", "forced")]
            goal = target if workload is STANDARD else "-"
            _row(workload.name, name, goal, *cells, ours["refused"])


def resizes() -> None:
    """kubelet has no figures here: it cannot resize an exclusive container."""
    print("Growth that leaves an L3 or node that its size would fit, and wide new pods (%)")
    print("first: at a pod's first resize, which nothing foretells; off: with no room left for it")
    growth = ("left L3", "first", "off", "left node", "first", "off")
    _row("workload", "machine", *growth, "wide", "off", "refused")
    for steady in WORKLOADS:
        workload = replace(steady, elastic=ELASTIC)
        for name in TARGETS:
            on = measure(name, ALIGNED, workload)
            off = measure(name, ALIGNED, replace(workload, headroom=False))
            cells = [
                percent(counts, part, "grown")
                for left in ("left L3", "left node")
                for counts, part in ((on, left), (on, f"{left} at first"), (off, left))
            ]
            wide = (percent(counts, "wide") for counts in (on, off))
            _row(workload.name, name, *cells, *wide, on["refused"])


def moves() -> None:
    print('The same with retain: "false", and the growths that give up some CPU (%)')
    _row("workload", "machine", "target", "left L3", "left node", "moved", "wide", "refused")
    for steady in WORKLOADS[:2]:
        for name in TARGETS:
            counts = measure(name, ALIGNED, replace(steady, elastic=ELASTIC, retain=False))
            cells = [percent(counts, part, "grown") for part in ("left L3", "left node", "moved")]
            goal = MOVING_TARGET if steady is STANDARD else "-"
            _row(steady.name, name, goal, *cells, percent(counts, "wide"), counts["refused"])


def main() -> None:
    arrivals()
    print()
    resizes()
    print()
    moves()
