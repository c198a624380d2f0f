"""The aligned strategy: the options and the CPUs owned narrow down the search for a tight fit.

The same steps choose a new container's CPUs, those that it grows into, and those that it retains.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.fit import tightest
from nri_plugin.placement.hints import CpuHints
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.subsets import best
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables, bits


def nearest_nodes(
    attempt: Attempt, free: CpuMask, count: int, homes: Iterable[NodeMask], anchor: NodeMask
) -> list[NodeMask]:
    """List the narrowest sets of nodes that hold `count` CPUs, nearest to devices and `anchor`.

    They lie within the first of `homes` that has the room, if any has.
    """
    tables = attempt.tables
    for home in homes:
        if (there := free & tables.cpus_of(home)).bit_count() >= count:
            free = there
            break
    return attempt.nearest(CpuHints(tables, free, count, near=anchor).narrowest(), anchor)


def countable(
    tables: Tables, policy: Policy, free: CpuMask, count: int, owned: CpuMask = 0
) -> CpuMask:
    """Return the CPUs that count in choosing nodes. Without a policy, a spread counts cores."""
    if not policy.spread_cores or policy.topology is not TopologyPolicy.NONE:
        return free
    threads = tables.cores.firsts(free & ~tables.cores.around(owned))
    return threads if threads.bit_count() >= count else free


class Narrower:
    """Applies the CPU options one after another, down to the search for the tightest fit.

    Each step takes `count` of `free`, in one of the `candidates`, to join the CPUs `owned`. It
    settles one concern and hands the rest to the next. Every candidate has room.
    """

    def __init__(
        self, tables: Tables, policy: Policy, anchor: NodeMask = 0, resized: CpuMask = 0
    ) -> None:
        """Set up a search in which a fit that spans nodes takes what it can from `anchor`."""
        self.tables = tables
        self.policy = policy
        self.near = tables.cpus_of(anchor)
        self.resized = resized

    def take(
        self, candidates: list[NodeMask], free: CpuMask, count: int, owned: CpuMask = 0
    ) -> CpuMask:
        tables = self.tables
        if candidates[0].bit_count() > 1:
            if CpuOption.ALIGN_SOCKET in self.policy.options:
                candidates = best(candidates, tables.sockets_in)
            if CpuOption.SPREAD_NUMA in self.policy.options:
                return self._across_nodes(candidates, free, count, owned)
        if self.policy.spread_cores:
            return self._across_cores(candidates, free, count, owned)
        if tables.slow:
            return self._of_one_kind(candidates, free, count, owned)
        return self._outward(candidates, free, count, owned)

    def _with_room(self, candidates: list[NodeMask], free: CpuMask, count: int) -> list[NodeMask]:
        cpus_of = self.tables.cpus_of
        return [nodes for nodes in candidates if (cpus_of(nodes) & free).bit_count() >= count]

    def _roomiest(self, candidates: list[NodeMask], cpus: CpuMask) -> NodeMask:
        return max(candidates, key=lambda nodes: (self.tables.cpus_of(nodes) & cpus).bit_count())

    def _across_nodes(
        self, candidates: list[NodeMask], free: CpuMask, count: int, owned: CpuMask
    ) -> CpuMask:
        """Split the CPUs over the nodes of one candidate, as evenly as their room allows."""
        tables = self.tables
        room = {node: (cpus & free).bit_count() for node, cpus in tables.node_cpus.items()}
        has = {node: (cpus & owned).bit_count() for node, cpus in tables.node_cpus.items()}
        step = tables.cores.threads if self.policy.whole_cores else 1
        total = count + owned.bit_count()
        share = total // candidates[0].bit_count() // step * step

        def unevenness(nodes: NodeMask) -> int:
            """Count what the nodes lack of their shares, and of a step each for the remainder."""
            most = [has[node] + room[node] for node in bits(nodes)]
            short = sum([share - cpus for cpus in most if cpus < share])
            return short + max(total - sum([min(cpus, share + step) for cpus in most]), 0)

        candidates = best(best(candidates, unevenness), tables.span)
        nodes = min(candidates, key=lambda nodes: (sum(map(room.__getitem__, bits(nodes))), nodes))
        return sum(
            self.take([node], free, quota, owned & tables.node_cpus[node])
            for node, quota in _level_out(nodes, has, room, count, step).items()
        )

    def _across_cores(
        self, candidates: list[NodeMask], free: CpuMask, count: int, owned: CpuMask
    ) -> CpuMask:
        """Take one thread on each core before a second on any."""
        cores, taken = self.tables.cores, 0
        while True:
            free &= self.tables.cpus_of(candidates[0]) if len(candidates) == 1 else free
            loads = [~cores.around(owned), *map(cores.around, cores.by_count(owned))]
            layer = cores.firsts(next(free & load for load in loads if free & load))
            if fitting := self._with_room(candidates, layer, count):
                unused = layer & cores.whole(free)
                return taken | self._on_unused_cores(fitting, layer, unused, count, owned)
            candidates = [self._roomiest(candidates, layer)]
            layer &= self.tables.cpus_of(candidates[0])
            taken, owned, free = taken | layer, owned | layer, free ^ layer
            count -= layer.bit_count()

    def _on_unused_cores(
        self, candidates: list[NodeMask], free: CpuMask, unused: CpuMask, count: int, owned: CpuMask
    ) -> CpuMask:
        """Take cores that nothing else runs on, where that is no slower and no wider."""
        tables = self.tables
        chosen = self._of_one_kind(candidates, free, count, owned)
        for cpu in bits(chosen & ~unused):
            kind = tables.slow if cpu & tables.slow else ~tables.slow
            if spare := unused & ~chosen & kind & tables.l3s.around(cpu) & tables.nodes.around(cpu):
                chosen ^= cpu | spare & -spare
        if not chosen & ~unused or not (fitting := self._with_room(candidates, unused, count)):
            return chosen

        def cost(cpus: CpuMask) -> tuple[int, int]:
            return (cpus & tables.slow).bit_count(), len(tables.l3s.touching(cpus | owned))

        return min(self._of_one_kind(fitting, unused, count, owned), chosen, key=cost)

    def _of_one_kind(
        self, candidates: list[NodeMask], free: CpuMask, count: int, owned: CpuMask
    ) -> CpuMask:
        """Take fast cores before slow ones, and only one kind if that is possible."""
        slow = self.tables.slow
        kinds = [free & ~slow, free & slow]
        if owned and not owned & ~slow:
            kinds.reverse()
        # Only a new container can stay unmixed by turning to the other kind.
        for kind in kinds[:1] if owned else kinds:
            if fitting := self._with_room(candidates, kind, count):
                return self._outward(fitting, kind, count, owned)
        nodes = self._roomiest(candidates, kinds[0])
        first = kinds[0] & self.tables.cpus_of(nodes)
        return first | self._outward([nodes], kinds[1], count - first.bit_count(), owned | first)

    def _outward(
        self, candidates: list[NodeMask], free: CpuMask, count: int, owned: CpuMask
    ) -> CpuMask:
        """Take the rest of the cores owned, then of their L3s, then of their nodes, then others."""
        tables, near, taken = self.tables, self.near, 0
        if not owned:
            return tightest(tables, candidates, free, count, near, self.resized)
        own_l3s, own_nodes = tables.l3s.around(owned), tables.nodes.around(owned)
        for ring in (tables.cores.around(owned), own_l3s & own_nodes, own_nodes):
            ring &= free
            if ring.bit_count() > count:
                return taken | tightest(tables, [tables.nodes_of(owned)], ring, count, near)
            taken, free, count = taken | ring, free ^ ring, count - ring.bit_count()
            if not count:
                return taken
        if fitting := self._with_room(candidates, free & own_l3s, count):
            return taken | tightest(tables, fitting, free & own_l3s, count, near)
        return taken | tightest(tables, candidates, free, count, near)


def _level_out(
    nodes: NodeMask,
    has: Mapping[NodeMask, int],
    room: Mapping[NodeMask, int],
    count: int,
    step: int,
) -> dict[NodeMask, int]:
    """Share `count` among `nodes`, so that their totals end as even as they can."""
    turns = sorted(
        (has[node] + given, node, min(step, room[node] - given))
        for node in bits(nodes)
        for given in range(0, min(room[node], count), step)
    )
    quotas: dict[int, int] = {}
    for _, node, portion in turns:
        quotas[node] = quotas.get(node, 0) + min(portion, count)
        count -= portion
        if count <= 0:
            break
    return quotas
