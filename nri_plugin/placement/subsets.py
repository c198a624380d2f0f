"""Sets of nodes or caches that together hold an amount, without a walk over all subsets.

`amounts` maps disjoint masks to what each holds, so the sum of some keys is their union.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from math import comb
from typing import TypeVar

EXACT_NODES = 8
"""Up to this many members, every search is exhaustive."""
MOST_SETS = comb(EXACT_NODES, EXACT_NODES // 2)

T = TypeVar("T")
Orders = Callable[[Mapping[int, int]], Iterable[Iterable[int]]]


def best(items: list[T], cost: Callable[[T], float]) -> list[T]:
    """Keep all the items that tie for the lowest cost."""
    if len(items) < 2:
        return items
    costs = list(map(cost, items))
    lowest = min(costs)
    return [item for item, each in zip(items, costs, strict=True) if each == lowest]


def fewest(amounts: Iterable[int], need: int) -> int:
    """Count how many of `amounts` it takes to reach `need`; 0 if all together fall short."""
    for size, amount in enumerate(sorted(amounts, reverse=True), start=1):
        need -= amount
        if need <= 0:
            return size
    return 0


def covering(amounts: Mapping[int, int], size: int, need: int, orders: Orders) -> list[int]:
    """List sets of `size` members that hold `need`. The list is empty only if there is none.

    Where there are few, it has them all. Otherwise it has the lowest mask, a tight set, the
    roomiest, and the earliest in each order that `orders` gives for the members that can serve.
    """
    if size == 1:
        return [member for member, amount in amounts.items() if amount >= need]
    largest = sorted(amounts.values(), reverse=True)[:size]
    if len(largest) < size or sum(largest) < need:
        return []
    least = need - sum(largest[:-1])
    useful = {member: amount for member, amount in amounts.items() if amount >= least}
    if comb(len(useful), size) <= MOST_SETS:
        sets = zip(combinations(useful, size), combinations(useful.values(), size), strict=True)
        return [sum(members) for members, sizes in sets if sum(sizes) >= need]
    rising = sorted(useful, key=useful.__getitem__)
    tried = (sorted(useful), rising, reversed(rising), *orders(useful))
    return list({_earliest(useful, order, size, need) for order in tried})


def _earliest(amounts: Mapping[int, int], order: Iterable[int], size: int, need: int) -> int:
    """Find the set that reaches least far into `order`, which must list every member."""
    seen: list[int] = []
    seen_amounts: list[int] = []
    for member in order:
        if member in amounts:
            seen.append(member)
            insort(seen_amounts, amounts[member])
            if len(seen) >= size and sum(seen_amounts[-size:]) >= need:
                break
    chosen = 0
    while 0 < size < len(seen):
        member = seen.pop()
        seen_amounts.remove(amounts[member])
        if sum(seen_amounts[-size:]) < need:
            chosen |= member
            size -= 1
            need -= amounts[member]
    return chosen | sum(seen[:size])


def adding_up(cores: list[int], count: int) -> int:
    """Choose the earliest of `cores` that have exactly `count` CPUs together, or none."""
    # Bit n of an entry says that the cores after it can make n.
    sums = [1]
    for core in reversed(cores[1:]):
        sums.append(sums[-1] | sums[-1] << core.bit_count())
    chosen = 0
    for core, later in zip(cores, reversed(sums), strict=False):
        rest = count - core.bit_count()
        if rest >= 0 and later >> rest & 1:
            chosen, count = chosen | core, rest
    return chosen
