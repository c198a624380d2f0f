"""Whether a request has room, by trying every set of nodes. It shares no search with placement."""

import math
from itertools import combinations

from nri_plugin.placement.policy import CpuOption, Strategy, TopologyPolicy
from nri_plugin.placement.request import Room
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def has_room(machine, request, room, policy, owned=EMPTY):
    """Whether the policy allows some answer. The time doubles with each NUMA node.

    `owned` is what a growing container has already, and has to keep.
    """
    search = _Search(machine, request, room, policy, owned)
    if search.finds(request.localities):
        return True
    declared = [each for each in request.localities if not each.inferred]
    if len(declared) == len(request.localities):
        return False
    # An inferred hint binds only if an empty machine could satisfy it.
    free = machine.online - room.reserved
    shared = room.shared | free - room.isolated
    empty = Room(free, room.reserved, room.isolated, shared, room.capacity)
    ever = _Search(machine, request, empty, policy, EMPTY).finds(request.localities)
    return not ever and search.finds(declared)


def _sets(members):
    members = list(members)
    return [CpuSet.of(each) for n in range(len(members)) for each in combinations(members, n + 1)]


class _Search:
    def __init__(self, machine, request, room, policy, owned):
        self.machine, self.request, self.room, self.policy = machine, request, room, policy
        self.owned = owned
        self.sets = _sets(machine.numa)
        self.need = Resources(0, max(request.memory, 1), request.hugepages)

    def finds(self, localities):
        machine, request, policy = self.machine, self.request, self.policy
        if not policy.topology.strict:
            return self.has_cpus(CpuSet.of(machine.numa)) and any(map(self.has_memory, self.sets))
        if not request.cpus and not policy.static_memory:
            return True
        own = machine.nodes_of(self.owned)
        if own and self.has_cpus(own) and self.has_memory(request.mems or own):
            return True
        if request.within:
            nodes = request.within
            return own <= nodes and self.has_cpus(nodes) and self.has_memory(nodes)
        places = [place for each in localities if (place := self.beside(each.nodes))]
        return any(
            own <= nodes
            and (len(nodes) == 1 or policy.topology is TopologyPolicy.RESTRICTED)
            and all(place == nodes for place in places)
            and self.has_cpus(nodes)
            and self.has_memory(nodes)
            and self.is_narrowest_for_cpus(nodes)
            and self.is_narrowest_for_memory(nodes)
            for nodes in self.sets
        )

    def beside(self, nodes):
        """Return the nodes with CPUs that stand for those of some devices."""
        numa, with_cpus = self.machine.numa, list(self.machine.cpus_by_node)
        return CpuSet.of(
            min(with_cpus, key=lambda it: (it != node, numa[it].distances.get(node, 20)))
            for node in nodes
            if node in numa
        )

    def has_cpus(self, nodes):
        machine, room, policy, owned = self.machine, self.room, self.policy, self.owned
        if policy.whole_cores and self.request.cpus % machine.threads_per_core:
            return False
        free = room.available & machine.cpus_of(nodes)
        ordinary, isolated = free - room.isolated, free & room.isolated
        if owned:
            kinds = [isolated if owned <= room.isolated else ordinary]
        else:
            kinds = [ordinary, *[isolated] * (CpuOption.PREFER_ISOLATED in policy.options)]
        # Some CPU of the shared pool has to stay there.
        spared = [CpuSet.of([cpu]) for cpu in room.shared] or [EMPTY]
        return any(self.adds_up(kind - spare) for kind in kinds for spare in spared)

    def adds_up(self, free):
        count = self.request.cpus - len(self.owned)
        if not self.policy.whole_cores:
            return len(free) >= count
        sums = {0}
        for core in self.machine.cores.values():
            if core <= free | self.owned:
                sums |= {each + len(core - self.owned) for each in sums}
        return count in sums

    def holds_memory(self, nodes, used):
        return all(
            amount <= sum(max(self.left(node, used).amount(name), 0) for node in nodes)
            for name, amount in self.need.amounts().items()
        )

    def left(self, node, used):
        return self.room.capacity.get(node, NOTHING) - used.get(node, NOTHING)

    def has_memory(self, nodes):
        if not self.policy.static_memory:
            return True
        if self.policy.strategy is Strategy.KUBELET and any(
            self.room.groups.get(node, nodes) != nodes for node in nodes
        ):
            return False
        return self.request.mems <= nodes and self.holds_memory(nodes, self.room.used)

    def is_narrowest_for_memory(self, nodes):
        if not self.policy.static_memory:
            return True
        least = min(len(each) for each in self.sets if self.holds_memory(each, {}))
        return len(nodes) == max(least, len(self.request.mems))

    def is_narrowest_for_cpus(self, nodes):
        machine, count = self.machine, self.request.cpus
        if not count:
            return True
        if not nodes <= CpuSet.of(machine.cpus_by_node):
            return False
        least = min(len(each) for each in self.sets if len(machine.cpus_of(each)) >= count)
        if len(nodes) == least or CpuOption.ALIGN_SOCKET not in self.policy.options:
            return len(nodes) == least
        sockets = {machine.cpus[cpu].socket for cpu in machine.cpus_of(nodes)}
        per_socket = max(len(machine.cpus_by_node) // len(machine.sockets), 1)
        return len(sockets) == math.ceil(least / per_socket)
