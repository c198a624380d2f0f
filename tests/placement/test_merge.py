import random

import pytest

from nri_plugin.placement.hints import CpuHints
from nri_plugin.placement.memory import MemoryHints
from nri_plugin.placement.merge import merge
from nri_plugin.placement.request import Request, Room
from nri_plugin.placement.resources import Resources
from nri_plugin.placement.tables import Tables
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.placement import kubelet_model
from tests.placement.support import SEEDS, grid, policy, random_machine, some


@pytest.mark.parametrize("seed", SEEDS)
def test_cpu_and_memory_hints_merge_as_a_walk_over_all_subsets_does(seed):
    chance = random.Random(seed)
    for _ in range(40):
        with_memory = chance.random() < 0.5
        machine = random_machine(chance, 5 if with_memory else 8, most_cores=4)
        if chance.random() < 0.3:
            machine = grid(sockets=2, nodes=2 if with_memory else 4, cores=2)
        free = some(chance, machine.online, chance.choice([0.5, 0.9]))
        count = chance.randint(1, len(free) // chance.choice([1, 3]) + 1)
        by_socket, closest = chance.random() < 0.4, chance.random() < 0.5
        rules = policy(strategy="kubelet", prefer_closest=closest, static_memory=True)
        tables = Tables(machine)
        ours = [CpuHints(tables, free.mask, count, by_socket)]
        theirs = [kubelet_model.cpu_hints(machine, free, count, by_socket)]
        if with_memory:
            group = some(chance, machine.numa, 0.3)
            groups = {node: CpuSet.of([node]) for node in some(chance, machine.numa, 0.2)}
            groups |= dict.fromkeys(group, group)
            capacity = {node: chance.choice([0, 10, 10, 14]) for node in machine.numa}
            used = {n: chance.randint(0, capacity[n]) * (n in groups) for n in machine.numa}
            books = [{n: Resources(0, each[n]) for n in each} for each in (capacity, used)]
            request = Request(count, chance.randint(1, 25))
            left = Room(free, EMPTY, EMPTY, EMPTY, *books, groups)
            if hints := kubelet_model.memory_hints(capacity, used, groups, request.memory):
                ours.append(MemoryHints(tables, request, left, rules, keep_apart=True))
                theirs.append(hints)
        merged = merge(tables, ours, rules)
        expected = kubelet_model.best_hint(machine, theirs, closest)
        assert (min(merged.masks), merged.preferred) == expected
