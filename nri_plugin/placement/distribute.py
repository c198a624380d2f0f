"""kubelet's arithmetic for `distribute-cpus-across-numa`: how many CPUs each node gives.

kubelet looks for the split that leaves the least standard deviation of free CPUs. Every split
leaves the same total, so that is the one that leaves the least sum of squares.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from math import comb

from nri_plugin.placement.subsets import MOST_SETS


def distribute(
    free: Sequence[int], count: int, step: int, machine_cpus: int, machine_nodes: int
) -> list[tuple[int, int]]:
    """List the picks to make, as (position in `free`, CPUs); none if no even split exists."""
    if count % step:
        return []
    steps_per_node = -(-machine_cpus // (step * machine_nodes))
    steps = count // step
    for size in range(-(-steps // steps_per_node), min(steps, len(free)) + 1):
        share, rest = steps // size * step, steps % size
        able = [node for node, cpus in enumerate(free) if cpus >= share]
        left = [cpus - share for cpus in free]
        winner: list[tuple[int, int]] = []
        most = 0
        for members in _choices(able, size, free):
            gain = sum(free[node] ** 2 - left[node] ** 2 for node in members)
            for extra, dealt in _deals(members, left, rest, step):
                if gain + extra > most:
                    most = gain + extra
                    winner = [(node, share) for node in members] + [(node, step) for node in dealt]
        if winner:
            return winner
    return []


def _choices(nodes: list[int], size: int, free: Sequence[int]) -> Iterable[Sequence[int]]:
    """List sets of `size` nodes in kubelet's order, or only the roomiest if they are too many."""
    if comb(len(nodes), size) > MOST_SETS:
        return [sorted(sorted(nodes, key=lambda node: -free[node])[:size])]
    # Nodes with the same room score the same, and the first wins a tie.
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    rooms = combinations([free[node] for node in nodes], size)
    for room, members in zip(rooms, combinations(nodes, size), strict=True):
        distinct.setdefault(room, members)
    return distinct.values()


def _deals(
    members: Sequence[int], left: Sequence[int], rest: int, step: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield each way to deal `rest` steps round some of `members`, and the squares it removes."""
    if not rest:
        yield 0, []
    able = [node for node in members if left[node] >= step]
    for size in range(min(rest, len(able)), 0, -1):
        for takers in _choices(able, size, left):
            if sum(left[node] // step for node in takers) < rest:
                continue
            gain, taken = 0, 0
            dealt: list[int] = []
            while len(dealt) < rest:
                turn = [node for node in takers if left[node] - taken >= step][: rest - len(dealt)]
                gain += sum(step * (2 * (left[node] - taken) - step) for node in turn)
                dealt += turn
                taken += step
            yield gain, dealt
