"""Rules that hold for every answer, on random machines under random policies."""

import random
from dataclasses import replace

import pytest

from nri_plugin.placement.conflicts import conflict
from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption, Strategy, TopologyPolicy
from nri_plugin.placement.request import Locality, Owned, Reason, Refusal, Request, Room
from nri_plugin.placement.resources import NOTHING, Resources, shortfalls
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.placement.brute_force import has_room
from tests.placement.support import SEEDS, policy, random_machine, some

PAGES = "hugepages-2Mi"


def random_policy(chance, machine):
    while True:
        rules = policy(
            *(option for option in CpuOption if chance.random() < 0.22),
            topology=chance.choice(list(TopologyPolicy)),
            strategy=chance.choice(list(Strategy)),
            prefer_closest=chance.random() < 0.3,
            static_memory=chance.random() < 0.3,
        )
        if not conflict(rules, machine):
            return rules


class Node:
    """Containers on a random machine under a random policy."""

    def __init__(self, chance, sizes=(2, 4, 14)):
        self.chance = chance
        self.machine = machine = random_machine(
            chance, chance.choice(sizes), most_cores=6, hybrid=chance.random() < 0.2
        )
        self.placer = Placer(machine)
        self.rules = random_policy(chance, machine)
        self.reserved = some(chance, machine.online, 0.05)
        self.isolated = some(chance, machine.online - self.reserved, chance.choice([0, 0, 0.3]))
        self.capacity = {
            node: Resources(0, chance.choice([0, 20, 30]), {PAGES: chance.choice([0, 8])})
            for node in machine.numa
        }
        self.running = []

    def room(self, own=EMPTY):
        free = self.machine.online - self.reserved - own
        used, groups = {}, {}
        for placement, *_ in self.running:
            free -= placement.cpus
            used |= {n: used.get(n, NOTHING) + part for n, part in placement.booking.items()}
            groups |= {n: groups.get(n, EMPTY) | placement.mems for n in placement.mems}
        strict = CpuOption.STRICT_RESERVATION in self.rules.options
        shared = (free if strict else free | self.reserved) - self.isolated
        return Room(free, self.reserved, self.isolated, shared, self.capacity, used, groups)

    def request(self):
        chance = self.chance
        count = chance.randint(0, max(2, len(self.machine.online) // chance.choice([2, 6])))
        if self.rules.whole_cores and chance.random() < 0.9:
            count -= count % self.machine.threads_per_core
        devices = [some(chance, self.machine.numa, 0.3) for _ in range(chance.choice([0, 0, 1, 2]))]
        return Request(
            count,
            chance.choice([1, 2, 5, 35]),
            {PAGES: chance.choice([0, 0, 0, 3, 10])},
            tuple(Locality("device", nodes, chance.random() < 0.5) for nodes in devices),
        )

    def check(self, request, left, placement, owned=EMPTY):
        machine, rules, cpus = self.machine, self.rules, placement.cpus
        assert len(cpus) == request.cpus
        assert cpus <= left.available | owned
        assert not left.shared or left.shared - cpus
        assert cpus <= self.isolated or not cpus & self.isolated
        assert CpuOption.PREFER_ISOLATED in rules.options or not cpus & self.isolated
        cores = [core for core in machine.cores.values() if core & cpus]
        if rules.whole_cores:
            assert CpuSet.union(cores) == cpus
        idle_siblings = CpuOption.IDLE_SIBLINGS in rules.options
        assert len(cpus - placement.idle) == (len(cores) if idle_siblings else len(cpus))
        if rules.topology is TopologyPolicy.SINGLE_NODE:
            assert len(machine.nodes_of(cpus) | placement.mems) <= 1, (
                request,
                left,
                rules,
                placement,
            )
        booked = sum(placement.booking.values(), NOTHING)
        for node, part in placement.booking.items():
            assert not shortfalls(part, CpuSet.of([node]), left.capacity, left.used)
        if rules.static_memory:
            assert booked == NOTHING + Resources(0, request.memory, request.hugepages)
            assert CpuSet.of(placement.booking) | request.mems <= placement.mems
            assert rules.strategy is Strategy.ALIGNED or all(
                left.groups.get(node, placement.mems) == placement.mems for node in placement.mems
            )
        else:
            assert (placement.mems, booked.memory) == (EMPTY, 0)

    def check_refusal(self, request, left, refusal, owned=EMPTY):
        rules = self.rules
        assert refusal.advice
        if refusal.reason is Reason.NOT_ENOUGH_CPUS:
            kind = self.isolated if owned & self.isolated else self.machine.online - self.isolated
            assert request.cpus >= len((left.available | owned) & kind)
        else:
            assert {
                Reason.TOPOLOGY: rules.topology.strict,
                Reason.SMT: rules.whole_cores,
                Reason.NOT_ENOUGH_MEMORY: rules.static_memory,
            }[refusal.reason]

    def arrive(self):
        request, left = self.request(), self.room()
        try:
            if self.chance.random() < 0.2:
                request.within = self.placer.pod_nodes(request, left, self.rules)
                # A container of that pod, which may ask for less or, after a resize, for more.
                request = replace(self.request(), within=request.within)
            placement = self.placer.place(request, left, self.rules)
        except Refusal as refusal:
            self.check_refusal(request, left, refusal)
        else:
            self.check(request, left, placement)
            self.running.append((placement, (placement.cpus,), request.within))

    def resize(self):
        before, grants, within = self.running.pop(self.chance.randrange(len(self.running)))
        request = replace(self.request(), mems=before.mems, within=within, booked=before.booking)
        left = self.room(before.cpus)
        pinned = tuple(some(self.chance, before.cpus, 0.3) for _ in range(self.chance.randrange(3)))
        try:
            after = self.placer.resize(request, left, self.rules, Owned(grants, pinned=pinned))
        except Refusal as refusal:
            self.check_refusal(request, left, refusal, before.cpus)
            self.running.append((before, grants, within))
            return
        self.check(request, left, after, before.cpus)
        assert before.cpus <= after.cpus or after.cpus <= before.cpus
        assert not after.idle & (before.cpus - before.idle)
        grants = (*(grant & after.cpus for grant in grants), after.cpus - before.cpus)
        self.running.append((after, grants, within))

    def churn(self):
        for _ in range(25):
            roll = self.chance.random()
            if roll < 0.5 or not self.running:
                self.arrive()
            elif roll < 0.8:
                self.resize()
            else:
                self.running.pop(self.chance.randrange(len(self.running)))


class SearchedNode(Node):
    """A small node, whose every refusal is checked against a search of all sets of nodes."""

    def __init__(self, chance):
        super().__init__(chance, sizes=(2, 3, 4))
        self.rules = replace(self.rules, static_memory=chance.random() < 0.5)

    def check(self, request, left, placement, owned=EMPTY):
        super().check(request, left, placement, owned)
        # The search must not pass by finding nothing.
        if self.rules.strategy is Strategy.ALIGNED and not (
            owned or request.within or request.mems
        ):
            assert has_room(self.machine, request, left, self.rules), (request, left, self.rules)

    def check_refusal(self, request, left, refusal, owned=EMPTY):
        super().check_refusal(request, left, refusal, owned)
        # A shrink is bound by the order of retention, which the search does not know.
        if request.cpus >= len(owned):
            found = has_room(self.machine, request, left, self.rules, owned)
            assert not found, (refusal, request, left, self.rules, owned)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_answer_is_the_right_size_free_and_within_the_policy(seed):
    chance = random.Random(seed)
    for _ in range(60):
        Node(chance).churn()


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_refused_for_which_a_search_finds_room(seed):
    chance = random.Random(seed)
    for _ in range(100):
        SearchedNode(chance).churn()
