"""kubelet's searches written out in full, subset by subset, to check our short cuts against."""

import math
from itertools import combinations, product
from statistics import pstdev

from nri_plugin.topology.cpuset import CpuSet


def subsets(items):
    return [each for size in range(len(items)) for each in combinations(items, size + 1)]


def cpu_hints(machine, free, count, by_socket):
    def holds(nodes, cpus):
        return len(machine.cpus_of(CpuSet.of(nodes)) & cpus) >= count

    every = subsets(list(machine.cpus_by_node))
    least = min(
        (len(n) for n in every if holds(n, machine.online)), default=len(machine.cpus_by_node)
    )
    sockets = math.ceil(least / max(len(machine.cpus_by_node) // len(machine.sockets), 1))

    def preferred(nodes):
        touched = {machine.cpus[machine.cpus_by_node[node].lowest].socket for node in nodes}
        return len(nodes) == least or (by_socket and len(touched) == sockets)

    return [(CpuSet.of(nodes).mask, preferred(nodes)) for nodes in every if holds(nodes, free)]


def memory_hints(capacity, used, groups, amount):
    every = subsets(list(capacity))
    least = min((len(n) for n in every if sum(capacity[i] for i in n) >= amount), default=0)
    return [
        (CpuSet.of(nodes).mask, len(nodes) == least)
        for nodes in every
        if sum(capacity[i] - used[i] for i in nodes) >= amount
        and all(groups[i] == CpuSet.of(nodes) for i in nodes if i in groups)
    ]


def best_hint(machine, lists, closest):
    everywhere = CpuSet.of(machine.numa).mask
    target = max((min(mask.bit_count() for mask, _ in each) for each in lists if each), default=0)
    merged = []
    for hints in product(*(each or [(None, False)] for each in lists)):
        masks = {mask for mask, _ in hints if mask}
        common = everywhere
        for mask in masks:
            common &= mask
        if common:
            merged.append((common, len(masks) == 1 and all(flag for _, flag in hints)))

    def rank(hint):
        nodes, preferred = CpuSet(hint[0]), hint[1]
        size = len(nodes) if preferred or len(nodes) > target else target - len(nodes)
        distance = sum(machine.numa[a].distances[b] for a in nodes for b in nodes)
        return not preferred, size, distance * closest, nodes.mask

    return min(set(merged), key=rank, default=(everywhere, False))


def even_split(free, count, step, node_size):
    """What each node has left after `distribute-cpus-across-numa`; None if there is no split."""
    first = math.ceil(count // step / math.ceil(node_size / step))
    for size in range(first, min(count // step, len(free)) + 1):
        share = count // size // step * step
        rest, outcomes = count - size * share, []
        for members in combinations(range(len(free)), size):
            if any(free[node] < share for node in members):
                continue
            left = [cpus - share * (node in members) for node, cpus in enumerate(free)]
            if not rest:
                outcomes.append(left)
                continue
            able = [node for node in members if left[node] >= step]
            for takers in sorted(subsets(able), key=len, reverse=True):
                if sum(left[node] // step * step for node in takers) >= rest:
                    outcomes.append(_dealt(left, takers, rest, step))
        if outcomes:
            return min(outcomes, key=lambda left: math.floor(pstdev(left) * 1000 + 0.5))
    return None


def _dealt(left, takers, rest, step):
    left = list(left)
    while rest:
        for node in takers:
            if rest and left[node] >= step:
                left[node] -= step
                rest -= step
    return left
