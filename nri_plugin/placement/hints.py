"""Hint providers: the sets of NUMA nodes that could serve one resource, and the preferred ones.

kubelet lists every such set. A provider here answers questions about sets, and lists only a few.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from nri_plugin.placement.subsets import EXACT_NODES, covering, fewest
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables, bits
from nri_plugin.topology.cpuset import NodeSet

_MOST_SEEDS = 8
_MOST_SHOWN = 4


class Hints(Protocol):
    """What the merge asks of one resource."""

    @property
    def name(self) -> str: ...

    @property
    def complete(self) -> bool:
        """Whether `preferred` leaves none out."""

    def preferred(self) -> list[NodeMask]: ...

    def prefers(self, nodes: NodeMask) -> bool: ...

    def masks(self) -> list[NodeMask]:
        """List the sets that could serve, preferred or not.

        On a large machine the list is a sample, which has some of the narrowest.
        """


def describe(masks: Sequence[NodeMask]) -> str:
    """Put sets of nodes in words: `node 0`, `any one of nodes 0-3` or `nodes 0-1 or 2-3`."""
    if not masks:
        return "no node"
    if len(masks) == 1:
        return f"node{'s' if masks[0].bit_count() > 1 else ''} {NodeSet(masks[0])}"
    if masks[-1].bit_count() == 1:
        return f"any one of nodes {NodeSet(sum(masks))}"
    shown = " or ".join(str(NodeSet(mask)) for mask in sorted(masks)[:_MOST_SHOWN])
    return f"nodes {shown}{' or others' if len(masks) > _MOST_SHOWN else ''}"


@dataclass(frozen=True, slots=True)
class ListedHints:
    """Hints that are few enough to write down, as those of devices are."""

    name: str
    liked: list[NodeMask]
    others: list[NodeMask]

    @property
    def complete(self) -> bool:
        return True

    def preferred(self) -> list[NodeMask]:
        return self.liked

    def prefers(self, nodes: NodeMask) -> bool:
        return nodes in self.liked

    def masks(self) -> list[NodeMask]:
        return self.liked + self.others


class Supply:
    """The sets of nodes whose amounts cover every one of some needs."""

    def __init__(
        self,
        tables: Tables,
        needs: Sequence[tuple[int, Mapping[NodeMask, int]]],
        near: NodeMask = 0,
    ) -> None:
        """Pair each need with what each node has. Samples include the sets nearest to `near`."""
        self.tables = tables
        self.needs = needs
        self.near = near
        self._narrowest: list[NodeMask] | None = None

    def offers(self, nodes: NodeMask) -> bool:
        return all(
            sum(amounts.get(node, 0) for node in bits(nodes)) >= need
            for need, amounts in self.needs
        )

    def of_size(self, size: int) -> list[NodeMask]:
        need, amounts = self.needs[0]
        found = covering(amounts, size, need, self._orders)
        if size == 1:
            for need, amounts in self.needs[1:]:
                found = [node for node in found if amounts[node] >= need]
        elif len(self.needs) > 1:
            for need, amounts in self.needs[1:]:
                found += covering(amounts, size, need, self._orders)
            found = list(filter(self.offers, set(found)))
        return found

    def narrowest(self) -> list[NodeMask]:
        if self._narrowest is None:
            self._narrowest = self.of_size(1) or self._wider()
        return self._narrowest

    def masks(self) -> list[NodeMask]:
        nodes = self.needs[0][1]
        if len(nodes) <= EXACT_NODES:
            return [mask for size in range(len(nodes)) for mask in self.of_size(size + 1)]
        return [*self.narrowest(), sum(nodes)] if self.narrowest() else []

    def _wider(self) -> list[NodeMask]:
        sizes = [fewest(amounts.values(), need) for need, amounts in self.needs]
        if not all(sizes):
            return []
        for size in range(max(sizes), sum(sizes) + 1):
            if found := self.of_size(size):
                return found
        # What serves each need alone serves them all together.
        union = 0
        for size, (need, amounts) in zip(sizes, self.needs, strict=True):
            union |= covering(amounts, size, need, self._orders)[0]
        return [union]

    def _orders(self, amounts: Mapping[NodeMask, int]) -> Iterator[list[NodeMask]]:
        """Yield the nodes outward from `near`, or else from roomy nodes that lie apart."""
        if self.near:
            yield self.tables.outward(self.near)
            return
        seeds = sorted(amounts, key=lambda node: -amounts[node])
        for _ in range(_MOST_SEEDS):
            if not seeds:
                return
            yield self.tables.outward(seeds[0])
            served = self.tables.neighbourhood(seeds[0])
            seeds = [node for node in seeds if not node & served]


class CpuHints(Supply):
    """The sets of nodes that have `count` free CPUs. The narrowest possible are preferred."""

    name = "CPU"

    def __init__(
        self, tables: Tables, free: CpuMask, count: int, by_socket: bool = False, near: NodeMask = 0
    ) -> None:
        amounts = {node: (cpus & free).bit_count() for node, cpus in tables.node_cpus.items()}
        super().__init__(tables, [(count, amounts)], near)
        self.amounts = amounts
        self.free = free
        self.count = count
        self.width = tables.nodes.needed(count)
        """The fewest nodes that would do on an empty machine with nothing reserved."""
        self.sockets = 0
        if by_socket:
            nodes_per_socket = max(len(tables.nodes) // len(tables.sockets), 1)
            self.sockets = -(-self.width // nodes_per_socket)
        self.complete = self.width == 1 and not by_socket

    def offers(self, nodes: NodeMask) -> bool:
        tables = self.tables
        enough = (tables.cpus_of(nodes) & self.free).bit_count() >= self.count
        return enough and not nodes & ~tables.cpu_nodes

    def prefers(self, nodes: NodeMask) -> bool:
        return self.offers(nodes) and (
            nodes.bit_count() == self.width or self.tables.sockets_in(nodes) == self.sockets
        )

    def preferred(self) -> list[NodeMask]:
        if self.complete:
            return self.of_size(1)
        narrowest = self.narrowest()
        if not narrowest or narrowest[0].bit_count() == self.width:
            return narrowest
        return list(self._within_sockets()) if self.sockets else []

    def _within_sockets(self) -> Iterator[NodeMask]:
        tables = self.tables
        amounts = {socket: (socket & self.free).bit_count() for socket in tables.sockets.ids}
        for cpus in covering(amounts, self.sockets, self.count, lambda _: ()):
            part = CpuHints(tables, self.free & cpus, self.count)
            yield from filter(self.prefers, part.narrowest())
