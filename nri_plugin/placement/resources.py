"""One model for what a container needs and what a NUMA node has, and the one fit check."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nri_plugin.placement.quantity import format_bytes, format_millicpus
from nri_plugin.topology.cpuset import NodeSet

CPU = "cpu"
MEMORY = "memory"
HUGEPAGES = "hugepages-"


@dataclass(frozen=True, slots=True)
class Resources:
    """Amounts of CPU, memory and named resources, which add and subtract."""

    millicpus: int = 0
    memory: int = 0
    """Bytes."""
    scalars: Mapping[str, int] = field(default_factory=dict)
    """By Kubernetes name: bytes for `hugepages-2Mi`, a count for `nvidia.com/gpu`."""

    def __add__(self, other: Resources) -> Resources:
        return self._combined(other, operator.add)

    def __sub__(self, other: Resources) -> Resources:
        return self._combined(other, operator.sub)

    def __bool__(self) -> bool:
        return bool(self.millicpus or self.memory or any(self.scalars.values()))

    def most(self, other: Resources) -> Resources:
        """Return the larger amount of each resource."""
        return self._combined(other, max)

    def _combined(self, other: Resources, combine: Callable[[int, int], int]) -> Resources:
        # Scalars of zero are dropped, so that what is added and taken away again leaves no trace.
        scalars = {
            name: amount
            for name in {**self.scalars, **other.scalars}
            if (amount := combine(self.scalars.get(name, 0), other.scalars.get(name, 0)))
        }
        return Resources(
            combine(self.millicpus, other.millicpus), combine(self.memory, other.memory), scalars
        )

    def amounts(self) -> dict[str, int]:
        """Return every amount that is not zero, by Kubernetes name."""
        named = {CPU: self.millicpus, MEMORY: self.memory, **self.scalars}
        return {name: amount for name, amount in named.items() if amount}

    def amount(self, name: str) -> int:
        if name == MEMORY:
            return self.memory
        return self.millicpus if name == CPU else self.scalars.get(name, 0)


NOTHING = Resources()

Booking = Mapping[int, Resources]
"""Amounts by NUMA node: what each has, what is used on each, or what one container is charged."""


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A resource of which too little is left, with the figures for a refusal."""

    resource: str
    requested: int
    used: int
    capacity: int

    def __str__(self) -> str:
        requested, used, capacity = map(self._shown, (self.requested, self.used, self.capacity))
        return f"{self.resource}: requested={requested}, used={used}, capacity={capacity}"

    def _shown(self, amount: int) -> str:
        if self.resource == CPU:
            return format_millicpus(amount)
        if self.resource == MEMORY or self.resource.startswith(HUGEPAGES):
            return format_bytes(amount)
        return str(amount)


def shortfalls(
    need: Resources, nodes: NodeSet, capacity: Booking, used: Booking
) -> list[Shortfall]:
    """List the resources of which `nodes` together have too little left."""
    found = []
    for name, requested in need.amounts().items():
        total = sum(capacity.get(node, NOTHING).amount(name) for node in nodes)
        taken = sum(used.get(node, NOTHING).amount(name) for node in nodes)
        if requested > total - taken:
            found.append(Shortfall(name, requested, taken, total))
    return found


def hugepage_name(page_bytes: int) -> str:
    """Name the resource for a page size: `hugepages-2Mi` for 2097152."""
    return HUGEPAGES + format_bytes(page_bytes)
