"""The time that one placement decision takes, on machines of few and of many NUMA nodes."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from benchmarks import placement
from nri_plugin.placement.conflicts import conflict
from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption, Policy, Strategy, TopologyPolicy
from nri_plugin.placement.request import Locality, Owned, Placement, Refusal, Request, Room
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

SIZES = (*placement.SIZES, 24, 40)
ARRIVALS = 400
LOAD = 0.7
TAIL_TARGET = 25
PROVIDERS_TARGET = 3
REAL_MACHINES = (
    "epyc-genoa-nps1-384",
    "grace-2s-34numa-144",
    "epyc-genoa-l3numa-384",
    "xeon-8s-448",
)
RESERVED = CpuSet.of([0])
GI = 2**30


def machine_of(nodes: int) -> Machine:
    """512 CPUs on two sockets, with an L3 for each node. Nodes lie close together in fours."""

    def distance(a: int, b: int) -> int:
        if a * 2 // nodes != b * 2 // nodes:
            return 32
        return 10 if a == b else 11 if a // 4 == b // 4 else 12

    cpus = [
        Cpu(cpu, core := cpu % 256, core * nodes // 256, core * nodes // 256, core // 128)
        for cpu in range(512)
    ]
    numa = [
        NumaNode(a, 2048 * GI // nodes, {b: distance(a, b) for b in range(nodes)})
        for a in range(nodes)
    ]
    return Machine(f"{nodes} nodes", cpus, numa)


def admissions(machine: Machine, policy: Policy, devices: bool = False) -> Iterator[float]:
    """Microseconds of CPU time for each admission, refused or not, as pods come and go."""
    placer, chance = Placer(machine), random.Random(1)
    capacity = {node.id: Resources(0, node.memory_bytes) for node in machine.numa.values()}
    pods: list[Placement] = []
    for _ in range(ARRIVALS):
        count = chance.choice(SIZES)
        count += -count % machine.threads_per_core if policy.whole_cores else 0
        while sum(len(pod.cpus) for pod in pods) + count > LOAD * len(machine.online):
            pods.pop(chance.randrange(len(pods)))
        free = machine.online - RESERVED - CpuSet.union(pod.cpus for pod in pods)
        used: dict[int, Resources] = {}
        for pod in pods:
            used |= {node: used.get(node, NOTHING) + part for node, part in pod.booking.items()}
        groups = {node: pod.mems for pod in pods for node in pod.mems}
        room = Room(free, RESERVED, EMPTY, free | RESERVED, capacity, used, groups)
        device = Locality("gpu", NodeSet.of([chance.choice(list(machine.cpus_by_node))]))
        request = Request(count, GI, localities=(device,) if devices else ())
        start = time.thread_time_ns()
        with suppress(Refusal):
            pods.append(placer.place(request, room, policy))
        yield (time.thread_time_ns() - start) / 1000


def timed(machine: Machine, policy: Policy, devices: bool = False) -> tuple[float, float]:
    """The median and the 99th percentile."""
    times = list(admissions(machine, policy, devices))
    return statistics.median(times), statistics.quantiles(times, n=100)[-1]


def variants(base: Policy) -> Iterator[tuple[str, Policy]]:
    yield "no option", base
    yield "prefer-closest-numa-nodes", replace(base, prefer_closest=True)
    for option in CpuOption:
        policy = replace(base, options=frozenset({option}))
        if not conflict(policy, None):
            yield option, policy


def tails() -> None:
    print(f"p99 on 64 nodes / median on 2, for the worst option (target {TAIL_TARGET})")
    few, many = machine_of(2), machine_of(64)
    for strategy in Strategy:
        for topology in TopologyPolicy:
            rows = []
            for name, policy in variants(Policy(topology=topology, strategy=strategy)):
                median, tail = timed(few, policy)[0], timed(many, policy)[1]
                rows.append((tail / median, tail, median, name))
            ratio, tail, median, name = max(rows)
            figures = f"{ratio:5.1f} = {tail:5.0f} / {median:3.0f} us"
            print(f"  {strategy:<9}{topology:<18}{figures}  {name}")


def providers() -> None:
    print(f"Median with CPU, memory and device hints / with CPU alone (target {PROVIDERS_TARGET})")
    for machine in (machine_of(8), machine_of(64)):
        alone = timed(machine, Policy())[0]
        together = timed(machine, Policy(static_memory=True), devices=True)[0]
        print(f"  {machine.name:<27}{together / alone:5.1f} = {together:5.0f} / {alone:3.0f} us")


def resizes(machine: Machine) -> list[float]:
    """The median times to double a container and to halve it, while the machine fills to half."""
    placer, policy, free = Placer(machine), Policy(), machine.online - RESERVED
    times: dict[int, list[float]] = {6: [], 3: []}
    while len(free) > len(machine.online) // 2:
        owned = placer.place(Request(3), Room(free, RESERVED, EMPTY, RESERVED), policy).cpus
        for count, samples in times.items():
            # As one grant, so that the shrink has to choose within it.
            room, before = Room(free - owned, RESERVED, EMPTY, RESERVED), Owned((owned,))
            start = time.thread_time_ns()
            owned = placer.resize(Request(count), room, policy, before).cpus
            samples.append((time.thread_time_ns() - start) / 1000)
        free -= owned
    return list(map(statistics.median, times.values()))


def machines() -> None:
    print("Default policy: a creation's median and p99, a growth and a shrink (us)")
    for name in REAL_MACHINES:
        machine = load_machine(name)
        figures = (*timed(machine, Policy()), *resizes(machine))
        print(f"  {name:<27}" + "".join(f"{figure:6.0f}" for figure in figures))


def main() -> None:
    tails()
    providers()
    machines()
