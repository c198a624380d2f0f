"""Memory and huge pages: their hints, the nodes that a container gets, and what each is charged."""

from __future__ import annotations

from functools import reduce
from operator import or_

from nri_plugin.placement.hints import Supply
from nri_plugin.placement.policy import Policy, Strategy
from nri_plugin.placement.request import Request, Room
from nri_plugin.placement.resources import (
    MEMORY,
    NOTHING,
    Booking,
    Resources,
    Shortfall,
    shortfalls,
)
from nri_plugin.placement.subsets import EXACT_NODES, best
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables, bits
from nri_plugin.topology.cpuset import NodeSet

_MI = 2**20


class MemoryHints:
    """The sets of nodes that have the room and include the container's present memory nodes.

    The kernel may take a container's pages from any of its nodes, so where sets overlap the books
    are an estimate. kubelet forbids that: a node that serves a container together with others
    serves only that same set, its group. With `keep_apart`, so do these hints.
    """

    def __init__(
        self, tables: Tables, request: Request, room: Room, policy: Policy, keep_apart: bool
    ) -> None:
        self.tables = tables
        self.room = room
        self.policy = policy
        static = policy.static_memory
        # Even a container that asks for no memory needs a node that has some.
        self.need = Resources(0, max(request.memory, 1) if static else 0, request.hugepages)
        self._amounts = self.need.amounts()
        self.name = " and ".join(self._amounts)
        self.required = request.mems.mask & tables.all_nodes if static else 0
        self._booked = request.booked
        groups = room.groups.values() if static and keep_apart else ()
        self._groups = {nodes.mask for nodes in groups}
        self._grouped = reduce(or_, self._groups, 0)
        self._joined = reduce(or_, (group for group in self._groups if group & group - 1), 0)
        self._left = {name: self._by_node(name, room.used) for name in self._amounts}
        self._any = Supply(tables, [(self._amounts[n], self._left[n]) for n in self._amounts])
        self._narrowest = self._including(self.required)
        self.complete = not self._narrowest or self._narrowest[0].bit_count() == 1
        self._width = 1 if self.complete else self._width_when_empty()
        self._liked = {mask for mask in self._narrowest if mask.bit_count() <= self._width}

    def _by_node(self, name: str, used: Booking) -> dict[NodeMask, int]:
        left = dict.fromkeys(self.tables.every_node, 0)
        for node, has in self.room.capacity.items():
            taken = used.get(node, NOTHING)
            amount = (
                has.memory - taken.memory
                if name == MEMORY
                else has.scalars.get(name, 0) - taken.scalars.get(name, 0)
            )
            if amount > 0 and 1 << node in left:
                left[1 << node] = amount
        return left

    def _width_when_empty(self) -> int:
        needs = [(need, self._by_node(name, {})) for name, need in self._amounts.items()]
        narrowest = Supply(self.tables, needs).narrowest() or [0]
        return max(narrowest[0].bit_count(), self.required.bit_count())

    def _including(self, nodes: NodeMask) -> list[NodeMask]:
        """List the narrowest hints that include `nodes`."""
        if nodes and self.offers(nodes):
            return [nodes]
        singles = [] if nodes else self._any.of_size(1)
        if singles := [node for node in singles if not node & self._joined]:
            return singles
        found = [group for group in self._groups if not nodes & ~group and self.offers(group)]
        if not nodes & self._grouped:
            barred = nodes | self._grouped
            needs = [
                (
                    need - sum(left[node] for node in bits(nodes)),
                    {node: amount for node, amount in left.items() if not node & barred},
                )
                for need, left in self._any.needs
            ]
            found += [nodes | rest for rest in Supply(self.tables, needs, nodes).narrowest()]
        return best(found, int.bit_count)

    def _respects_groups(self, nodes: NodeMask) -> bool:
        if nodes in self._groups or not nodes & self._grouped:
            return True
        # A container adopted with nodes that cut across groups is not judged again.
        return nodes == self.required and all(nodes & ~group for group in self._groups)

    def offers(self, nodes: NodeMask) -> bool:
        return (
            not self.required & ~nodes and self._respects_groups(nodes) and self._any.offers(nodes)
        )

    def preferred(self) -> list[NodeMask]:
        return list(self._liked)

    def prefers(self, nodes: NodeMask) -> bool:
        if self.complete:
            return nodes in self._liked
        return nodes.bit_count() == self._width and self.offers(nodes)

    def masks(self) -> list[NodeMask]:
        wider = self._any.masks() if len(self.tables.every_node) <= EXACT_NODES else self._groups
        return list({*self._narrowest, *filter(self.offers, wider)})

    @property
    def possible(self) -> bool:
        return bool(self._narrowest)

    def can_include(self, nodes: NodeMask) -> bool:
        """Whether static memory could be on `nodes`, with others if need be."""
        return self.policy.static_memory and bool(self._including(nodes))

    def is_safe(self, nodes: NodeMask) -> bool:
        """Whether binding to `nodes` leaves everyone room, from whichever nodes pages come.

        A node that is shared with another set must hold the whole request, beside all that is
        booked on the nodes of that set.
        """
        room = self.room
        for node in NodeSet(nodes):
            group = room.groups.get(node)
            if group and group.mask != nodes:
                has = {node: room.capacity.get(node, NOTHING)}
                if shortfalls(self.need, group, has, room.used):
                    return False
        return True

    def missing(self, nodes: NodeMask) -> float:
        """Sum the shares of each requested amount that `nodes` lack."""
        return sum(
            max(1 - sum(self._left[name][node] for node in bits(nodes)) / need, 0)
            for name, need in self._amounts.items()
        )

    def steer(self, candidates: list[NodeMask]) -> list[NodeMask]:
        """Keep the candidates that have the room or, failing that, come nearest to having it."""
        if not self._narrowest:
            return candidates
        if self.complete and candidates[0].bit_count() == 1:
            served = [node for node in candidates if node in self._liked]
        else:
            served = list(filter(self.offers, candidates))
        if self.policy.strategy is Strategy.ALIGNED:
            if len(served) > 1 and self.room.groups:
                served = list(filter(self.is_safe, served)) or served
            elif not served:
                # The kernel fills the nodes of its CPUs first, whoever else is bound to them.
                candidates = best(candidates, self.missing)
        if served:
            return served
        return self.tables.nearest(candidates, reduce(or_, self._narrowest))

    def nodes_for(self, home: NodeMask) -> NodeMask:
        """Choose the memory nodes: `home`, else a wider set, else the nearest other.

        The request must be `possible`.
        """
        if home in self._liked:
            return home
        capacity = self.room.capacity
        wanted = (
            self.required | NodeSet.of(node for node in NodeSet(home) if capacity.get(node)).mask
        )
        options = (self._including(wanted) if wanted else []) or self._narrowest
        if self.policy.strategy is Strategy.ALIGNED:
            options = best(self.tables.nearest(options, home), self.tables.span)
        return min(options)

    def book(self, order: list[NodeMask], cpus: CpuMask = 0) -> Booking:
        """Charge the nodes in `order`, each until it is full. What none has is not booked.

        What the container was charged before comes first. New memory is then shared out as its
        `cpus` are, because the kernel takes a page from the node of the CPU that touches it.
        """
        charged: dict[int, dict[str, int]] = {}
        for name in self._amounts:
            for node, amount in self._split(name, order, cpus if name == MEMORY else 0).items():
                charged.setdefault(node.bit_length() - 1, {})[name] = amount
        return {node: Resources(0, each.pop(MEMORY, 0), each) for node, each in charged.items()}

    def _split(self, name: str, order: list[NodeMask], cpus: CpuMask) -> dict[NodeMask, int]:
        need, left = self._amounts[name], self._left[name]
        parts: dict[NodeMask, int] = {}

        def charge(node: NodeMask, most: int) -> None:
            nonlocal need
            if amount := min(most, need, left[node] - parts.get(node, 0)):
                parts[node] = parts.get(node, 0) + amount
                need -= amount

        for node in order if self._booked else ():
            charge(node, self._booked.get(node.bit_length() - 1, NOTHING).amount(name))
        if cpus and len(order) > 1:
            each = need // cpus.bit_count() // _MI * _MI
            for node in order:
                charge(node, each * (self.tables.cpus_of(node) & cpus).bit_count())
        for node in order:
            if not need:
                break
            charge(node, need)
        return parts

    def lacks(self, nodes: NodeMask) -> list[Shortfall]:
        return shortfalls(self.need, NodeSet(nodes), self.room.capacity, self.room.used)

    def usable(self) -> list[NodeMask]:
        """List the widest sets of nodes that the groups leave open to the request."""
        unused = self.tables.all_nodes & ~self._grouped
        sets = [nodes for nodes in (*self._groups, unused) if nodes and not self.required & ~nodes]
        return sets or [self.required]
