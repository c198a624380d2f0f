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
from nri_plugin.placement.tables import NodeMask, Tables, bits
from nri_plugin.topology.cpuset import NodeSet


class MemoryHints:
    """Sets of nodes that have the room, include the nodes already in use, and respect groups.

    A node that serves a container together with others serves only that same set of nodes.
    Otherwise the books could not say which node a page will come from.
    """

    def __init__(self, tables: Tables, request: Request, room: Room, policy: Policy) -> None:
        self.tables = tables
        self.room = room
        self.policy = policy
        static = policy.static_memory
        # Even a container that asks for no memory needs a node that has some.
        self.need = Resources(0, max(request.memory, 1) if static else 0, request.hugepages)
        self._amounts = self.need.amounts()
        self.name = " and ".join(self._amounts)
        self.required = request.mems.mask & tables.all_nodes if static else 0
        self._groups = {nodes.mask for nodes in room.groups.values()} if static else set()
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

    def steer(self, candidates: list[NodeMask]) -> list[NodeMask]:
        """Keep the candidates that have the room or, failing that, lie nearest to it."""
        if not self._narrowest:
            return candidates
        if self.complete and candidates[0].bit_count() == 1:
            served = [node for node in candidates if node in self._liked]
        else:
            served = list(filter(self.offers, candidates))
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

    def book(self, order: list[NodeMask]) -> Booking:
        """Charge the nodes in `order`, each until it is full. What none has is not booked."""
        charged: dict[int, dict[str, int]] = {}
        for name, need in self._amounts.items():
            for node in order:
                if amount := min(need, self._left[name][node]):
                    charged.setdefault(node.bit_length() - 1, {})[name] = amount
                    need -= amount
                if not need:
                    break
        return {node: Resources(0, each.pop(MEMORY, 0), each) for node, each in charged.items()}

    def lacks(self, nodes: NodeMask) -> list[Shortfall]:
        return shortfalls(self.need, NodeSet(nodes), self.room.capacity, self.room.used)

    def usable(self) -> list[NodeMask]:
        """List the widest sets of nodes that the groups leave open to the request."""
        unused = self.tables.all_nodes & ~self._grouped
        sets = [nodes for nodes in (*self._groups, unused) if nodes and not self.required & ~nodes]
        return sets or [self.required]
