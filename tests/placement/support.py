"""Machines, rooms and policies for the placement tests."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption, Policy, Strategy, TopologyPolicy
from nri_plugin.placement.request import Locality, Owned, Refusal, Request, Room
from nri_plugin.placement.tables import Tables
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

cpus = CpuSet.parse
bundled = cache(load_machine)
placer = cache(Placer)

GI = 2**30
SEEDS = range(8)
FULL, IDLE = CpuOption.FULL_CORES, CpuOption.IDLE_SIBLINGS
SPREAD, SPREAD_NUMA = CpuOption.SPREAD_CORES, CpuOption.SPREAD_NUMA
L3, SOCKET, ISOLATED = CpuOption.ALIGN_L3, CpuOption.ALIGN_SOCKET, CpuOption.PREFER_ISOLATED


def case(rule, *values):
    return pytest.param(*values, id=rule)


def vectors(name):
    with (Path(__file__).parents[1] / "data" / "kubelet" / f"{name}.jsonl").open() as lines:
        return [json.loads(line) for line in lines]


@cache
def bundled_tables(name):
    return Tables(bundled(name))


def vectors_by_machine(name):
    groups = {}
    for vector in vectors(name):
        if "defect" not in vector:
            groups.setdefault(vector["machine"], []).append(vector)
    return [pytest.param(group, id=machine) for machine, group in groups.items()]


def policy(*options, topology="best-effort", strategy="aligned", **rest):
    return Policy(
        frozenset(map(CpuOption, options)),
        TopologyPolicy(topology),
        strategy=Strategy(strategy),
        **rest,
    )


SINGLE, RESTRICTED = policy(topology="single-numa-node"), policy(topology="restricted")


def enabled(options):
    return [name for name, value in options.items() if value == "true"]


def grid(sockets=1, nodes=1, l3s=1, cores=4, threads=2):
    """Each count is for one group of the level above. Siblings are (i, i + all cores)."""
    total = sockets * nodes * l3s * cores
    members = [
        Cpu(core + thread * total, core, l3 := core // cores, l3 // l3s, l3 // l3s // nodes)
        for core in range(total)
        for thread in range(threads)
    ]
    ids = range(sockets * nodes)
    numa = [
        NumaNode(a, GI, {b: 10 if a == b else 12 if a // nodes == b // nodes else 32 for b in ids})
        for a in ids
    ]
    return Machine("grid", members, numa)


M8 = grid()
TWO_L3S = grid(l3s=2)  # 0-3,8-11 and 4-7,12-15
TWO_NODES = grid(sockets=2)  # The same CPUs, as nodes.
FOUR_NODES = grid(sockets=2, nodes=2, cores=2)  # 0-1,8-9 and 2-3,10-11; 4-5,12-13 and 6-7,14-15
SNC = Machine(
    "the same two nodes, in one L3",
    [replace(cpu, l3=0, socket=0) for cpu in TWO_NODES.cpus.values()],
    TWO_NODES.numa.values(),
)
SMALL = bundled("small-2s-12")
HYBRID = Machine(
    "two fast cores of two threads, and four slow ones",
    [Cpu(cpu, cpu if cpu > 3 else cpu & ~1, 0, 0, 0, slow=cpu > 3) for cpu in range(8)],
    [NumaNode(0)],
)


def some(chance, items, share):
    return CpuSet.of(item for item in items if chance.random() < share)


def random_machine(chance, most_nodes, most_cores, hybrid=False):
    """Offline threads, shuffled and sparse ids, L3s across nodes, and nodes without CPUs."""
    ids = sorted(chance.sample(range(most_nodes + 4), chance.randint(1, most_nodes)))
    threads, offline = chance.choice([1, 2, 2, 4]), chance.choice([0, 0, 0.2])
    nodes_per_socket, l3 = chance.choice([1, 2, 4]), 0
    cores = []
    for position, node in enumerate(ids):
        l3 += position % nodes_per_socket == 0
        for _ in range(chance.randint(1, most_cores)):
            l3 += chance.random() < 0.4
            cores.append((l3, node, position // nodes_per_socket, hybrid and chance.random() < 0.4))
    numbers = list(range(len(cores) * threads))
    if chance.random() < 0.5:
        chance.shuffle(numbers)
    members = []
    for index, place in enumerate(cores):
        first, *others = numbers[index * threads : (index + 1) * threads]
        online = [first, *(cpu for cpu in others if chance.random() >= offline)]
        members += [Cpu(cpu, min(online), *place) for cpu in online]
    ids += [ids[-1] + 1] * (chance.random() < 0.3)
    numa = [
        NumaNode(a, 0, {b: 10 if a == b else 11 + (a * b + a + b) % 5 for b in ids}) for a in ids
    ]
    return Machine("random", members, numa)


def room(machine, taken="", reserved="", isolated="", strict=False, **rest):
    taken, reserved, isolated = cpus(str(taken)), cpus(reserved), cpus(isolated)
    free = machine.online - taken - reserved
    # Unless the reservation is strict, some reserved CPU keeps the pool from being emptied.
    shared = free - isolated if strict else (free | reserved | cpus("8191")) - isolated
    return Room(free, reserved, isolated, shared, **rest)


def near(**nodes):
    return tuple(Locality(name, cpus(each)) for name, each in nodes.items())


def place(machine, count, rules=None, request=None, **state):
    wanted = Request(count, **(request or {}))
    return placer(machine).place(wanted, room(machine, **state), rules or policy())


def resize(
    machine,
    grants,
    count,
    rules=None,
    request=None,
    keep="",
    pinned=(),
    taken="",
    movable=False,
    **state,
):
    before = Owned(tuple(map(cpus, grants)), cpus(keep), tuple(map(cpus, pinned)), movable)
    left = room(machine, CpuSet.union(before.grants) | cpus(taken), **state)
    wanted = Request(count, **(request or {}))
    return placer(machine).resize(wanted, left, rules or policy(), before)


def refusal(decide, *args, **kwargs):
    with pytest.raises(Refusal) as raised:
        decide(*args, **kwargs)
    return str(raised.value)


def by_node(machine, chosen):
    return {node: len(own & chosen) for node, own in machine.cpus_by_node.items() if own & chosen}


def spanned(groups, chosen):
    return sum(bool(group & chosen) for group in groups.values())
