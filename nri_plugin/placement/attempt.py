"""The working state of one placement decision."""

from __future__ import annotations

from functools import reduce
from itertools import repeat
from operator import or_

from nri_plugin.placement import refusals
from nri_plugin.placement.hints import CpuHints, Hints, ListedHints, describe
from nri_plugin.placement.memory import MemoryHints
from nri_plugin.placement.policy import CpuOption, Policy, Strategy, TopologyPolicy
from nri_plugin.placement.request import Refusal, Request, Room
from nri_plugin.placement.resources import Booking
from nri_plugin.placement.subsets import best
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables, bits


class Attempt:
    """One request being placed: its supply of CPUs, its hints, and the reasons so far.

    Creation and resizing share its checks, and both end by booking memory through it.
    """

    def __init__(
        self, tables: Tables, request: Request, room: Room, policy: Policy, lenient: bool = False
    ) -> None:
        """Start an attempt. In a `lenient` one, inferred hints steer but stay out of the merge."""
        self.tables = tables
        self.request = request
        self.room = room
        self.policy = policy
        self.lenient = lenient
        self.within = request.within.mask & tables.all_nodes
        self.devices: dict[NodeMask, int] = {}
        """How many of the container's devices are beside each node that has any."""
        for locality in request.localities:
            for node, count in zip(locality.nodes, locality.counts or repeat(1), strict=False):
                if beside := tables.with_cpus(1 << node):
                    self.devices[beside] = self.devices.get(beside, 0) + count
        self.device_nodes = sum(self.devices)
        self.memory = None
        if policy.static_memory or any(request.hugepages.values()):
            keep_apart = policy.strategy is Strategy.KUBELET
            self.memory = MemoryHints(tables, request, room, policy, keep_apart)
        self.why: list[str] = []
        if lenient:
            self.why.append("It can never be beside all of its devices, so they only guide it.")
        self.nodes = 0
        """The nodes chosen, to which memory is to come."""
        self.note = ""
        """Why the supply is less than what looks free, for a refusal to add."""

    def _device_hints(self) -> list[ListedHints]:
        """Make a hint for each kind of device, which prefers exactly the nodes that it is on."""
        return [
            ListedHints(it.name, [nodes], [self.device_nodes])
            for it in self.request.localities
            if (nodes := self.tables.with_cpus(it.nodes.mask))
            and not (self.lenient and it.inferred)
        ]

    def homes(self) -> list[NodeMask]:
        """List the sets of nodes for the CPUs to fall back on if the hints disagree, best first."""
        return [nodes for nodes in (self.within, self.device_nodes) if nodes]

    def nearest(self, candidates: list[NodeMask], anchor: NodeMask) -> list[NodeMask]:
        """Keep the candidates with the most devices and, of those, the nearest to `anchor`."""
        if devices := self.devices:
            candidates = best(candidates, lambda it: -sum(devices.get(n, 0) for n in bits(it)))
        return self.tables.nearest(candidates, anchor) if anchor else candidates

    def spread_to_devices(self, candidates: list[NodeMask], free: CpuMask) -> list[NodeMask]:
        """Add the devices' nodes to a spread over several nodes, unless the policy fixes them."""
        policy = self.policy
        spreads = CpuOption.SPREAD_NUMA in policy.options and candidates[0].bit_count() > 1
        if not (spreads and self.devices) or policy.topology.strict:
            return candidates
        further = self.device_nodes & self.tables.nodes_of(free) & (self.within or -1)
        return best(sorted({nodes | further for nodes in candidates}), int.bit_count)

    def anchor(self) -> NodeMask:
        """Return the nodes to stay near: those of the devices, or else of the memory or pages."""
        if self.devices:
            return self.device_nodes
        nodes = self.request.mems.mask
        if not nodes and self.memory and any(self.request.hugepages.values()):
            nodes = reduce(or_, self.memory.preferred(), 0)
        return self.tables.with_cpus(nodes) if nodes else 0

    def providers(self, free: CpuMask) -> list[Hints]:
        """List the resources that have a say in the merge of hints."""
        providers: list[Hints] = [*self._device_hints()]
        if self.memory and self.policy.static_memory and self.memory.possible:
            providers.append(self.memory)
        if self.request.cpus:
            by_socket = CpuOption.ALIGN_SOCKET in self.policy.options
            near = self.device_nodes if self.lenient else 0
            providers.append(CpuHints(self.tables, free, self.request.cpus, by_socket, near))
        return providers

    def allowed_nodes(self, free: CpuMask) -> list[NodeMask]:
        """List sets of nodes to try one by one, better ones first, where the best fails."""
        tables, topology = self.tables, self.policy.topology
        if not topology.strict:
            return [*self.homes(), *tables.node_cpus, tables.cpu_nodes]
        if self.within:
            return [self.within]
        providers = self.providers(free)
        sets = set(CpuHints(tables, free, self.request.cpus).masks())
        sets.update(*(provider.preferred() for provider in providers))
        if topology is TopologyPolicy.SINGLE_NODE:
            sets &= tables.node_cpus.keys()
        agreed = [nodes for nodes in sets if all(it.prefers(nodes) for it in providers)]
        return sorted(agreed, key=lambda nodes: (tables.span(nodes), nodes))

    def supply(self, isolated: bool, owned: CpuMask = 0) -> CpuMask:
        """Return the free CPUs, isolated or ordinary, less one if the pool could be emptied."""
        room, count = self.room, self.request.cpus - owned.bit_count()
        free = room.available.mask & self.tables.online & ~owned
        apart = free & room.isolated.mask
        if isolated:
            free = apart
        elif apart:
            free ^= apart
            self.note = (
                f"{apart.bit_count()} more are isolated: they need {CpuOption.PREFER_ISOLATED},"
                " and are not mixed with others"
            )
        shared = room.shared.mask
        if 0 < shared.bit_count() <= count and not shared & ~free:
            # What is too large in any case is refused with kubelet's own numbers.
            if self.policy.strategy is Strategy.KUBELET and count > free.bit_count():
                return free
            self.note = "one more is free, but the shared pool cannot be left empty"
            split = shared & ~self.tables.cores.whole(free)
            free ^= 1 << (split or shared).bit_length() - 1
        return free

    def check_count(self, free: CpuMask) -> None:
        if self.request.cpus > free.bit_count():
            raise refusals.not_enough_cpus(self.request.cpus, free.bit_count()).noting(self.note)

    def check_cores(self, physical: CpuMask, free: CpuMask) -> None:
        if self.request.cpus % self.tables.cores.threads:
            raise refusals.not_whole_cores(self.request.cpus, self.tables.cores.threads)
        if self.request.cpus > physical.bit_count():
            raise self.too_few_cores(physical, free)

    def too_few_cores(self, physical: CpuMask, free: CpuMask) -> Refusal:
        return refusals.not_enough_cores(
            self.request.cpus, physical.bit_count(), self.tables.cores.threads, free.bit_count()
        ).noting(self.note)

    def misaligned(self, providers: list[Hints], rule: str = "") -> Refusal:
        return refusals.misaligned(self.tables, self.policy, providers, rule).noting(self.note)

    def book_memory(self, cpus: CpuMask) -> tuple[NodeMask, Booking]:
        """Choose the memory nodes, and what each is charged. Only static memory has nodes."""
        memory, tables, policy = self.memory, self.tables, self.policy
        if not memory:
            return 0, {}
        mems = self.request.mems.mask & tables.all_nodes
        if not policy.static_memory:
            # The kernel takes huge pages from the nodes nearest to the CPUs that touch them.
            home = mems or tables.nodes_of(cpus) or min(memory.preferred(), default=0)
            return 0, memory.book(tables.outward(home))
        if not memory.possible:
            raise refusals.not_enough_memory(memory)
        home = mems or self.within or self.nodes
        if policy.topology.strict:
            home |= self.nodes
        nodes = memory.nodes_for(home)
        if policy.topology.strict and home and nodes & ~home:
            single = policy.topology is TopologyPolicy.SINGLE_NODE
            if single or self.within or not memory.prefers(nodes):
                raise refusals.memory_misaligned(memory, home)
        aligned = policy.strategy is Strategy.ALIGNED
        if aligned and not (policy.topology.strict or nodes == mems or memory.is_safe(nodes)):
            # Memory that is further away is better than memory that a neighbour counts on.
            apart = MemoryHints(tables, self.request, self.room, policy, keep_apart=True)
            nodes = apart.nodes_for(home) if apart.possible else nodes
        self.why.append(f"Its memory is on {describe([nodes])}.")
        if not aligned or nodes.bit_count() == 1:
            return nodes, memory.book(list(bits(nodes)))
        # A shared container runs on all nodes.
        cpus = cpus or tables.cpus_of(nodes)
        order = [node for node in tables.outward(tables.nodes_of(cpus)) if node & nodes]
        return nodes, memory.book(order, cpus)
