"""The tightest fit, through a placement with default settings."""

import random
from itertools import combinations

import pytest

from nri_plugin.placement.placer import Placer
from nri_plugin.placement.request import Request
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import (
    FOUR_NODES,
    HYBRID,
    M8,
    SEEDS,
    SMALL,
    SNC,
    TWO_L3S,
    TWO_NODES,
    case,
    cpus,
    grid,
    place,
    policy,
    random_machine,
    room,
    some,
)


@pytest.mark.parametrize(
    ("machine", "taken", "count", "chosen"),
    [
        case("siblings go together", SMALL, "", 2, "0,6"),
        case("the fullest L3 that fits", TWO_L3S, "4,12", 4, "5-6,13-14"),
        case("the fullest node, not the lowest", TWO_NODES, "4,12", 4, "5-6,13-14"),
        case("an L3 that is too full is skipped", TWO_L3S, "0-2,8-10", 4, "4-5,12-13"),
        case("fewer cores beat a fuller L3", TWO_L3S, "0-3", 2, "4,12"),
        case("one L3 beats fewer cores", TWO_L3S, "0-6,12-14", 4, "8-11"),
        case("an odd thread joins a split core", M8, "3", 3, "0,4,7"),
        case("the roomier of two L3s is used up", TWO_L3S, "0,8", 10, "1,4-7,9,12-15"),
        case("so is the roomier of two nodes in an L3", SNC, "0,8", 10, "1,4-7,9,12-15"),
        case("an unused L3 of the fullest node", grid(2, 1, 2, 1), "2,6", 2, "3,7"),
        case("equally used L3s go by number", grid(2, 1, 2, 1), "0,2-3,7", 1, "4"),
        case("two nodes are the nearest two", FOUR_NODES, "0,8,2,10", 6, "4-6,12-14"),
        case("fast cores first", HYBRID, "", 3, "0-2"),
        case("slow cores rather than a mix", HYBRID, "0-1", 3, "4-6"),
        case("a mix has every fast core", HYBRID, "", 6, "0-5"),
    ],
)
def test_default_placement(machine, taken, count, chosen):
    assert place(machine, count, taken=taken).cpus == cpus(chosen)


@pytest.mark.parametrize(
    ("machine", "rooms", "resized", "chosen"),
    [
        case("nothing resized: the fullest", grid(1, 1, 2, 16, 1), [6, 8], [], 0),
        case("not in the L3 of a resized one", grid(1, 1, 2, 16, 1), [6, 8], [0], 1),
        case("unless no other L3 has the room", grid(1, 1, 2, 16, 1), [6, 1], [0], 0),
        case("or a block stays free there", grid(1, 1, 2, 64, 1), [18, 20], [0], 0),
        case("or the other L3 is unused", grid(1, 1, 2, 64, 1), [6, 64], [0], 0),
        case("or the other is mostly free", grid(1, 1, 2, 16, 1), [6, 12], [0], 0),
        case("or the other would lose its block", grid(1, 1, 2, 64, 1), [6, 17], [0], 0),
        case("not the last few of its node", grid(2, 1, 2, 16, 1), [0, 5, 8, 0], [0], 2),
        case("which outweigh an L3", grid(2, 1, 2, 16, 1), [0, 5, 8, 0], [0, 2], 2),
        case("more than a few may be taken", grid(2, 1, 2, 16, 1), [0, 6, 8, 0], [0], 1),
    ],
)
def test_resized_containers_are_left_room(machine, rooms, resized, chosen):
    """Each L3 has its `rooms` free, and a resized container if it is among `resized`."""
    l3s = [list(l3) for l3 in machine.l3s.values()]
    taken = CpuSet.of(cpu for l3, free in zip(l3s, rooms, strict=True) for cpu in l3[free:])
    grown = CpuSet.of(l3s[index][-1] for index in resized)
    assert place(machine, 2, taken=taken, resized=grown).cpus <= machine.l3s[chosen]


def width(machine, cpus):
    members = [machine.cpus[cpu] for cpu in cpus]
    return tuple(len({getattr(cpu, level) for cpu in members}) for level in ("numa", "l3", "core"))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_default_is_as_tight_as_a_brute_force_search(seed):
    chance = random.Random(seed)
    for _ in range(60):
        machine = random_machine(chance, most_nodes=4, most_cores=4)
        free = CpuSet.of(chance.sample(list(machine.online), min(len(machine.online), 10)))
        count = chance.randint(1, len(free))
        resized = some(chance, machine.online - free, chance.choice([0, 0.3]))
        left = room(machine, machine.online - free, resized=resized)
        cpus = Placer(machine).place(Request(count), left, policy()).cpus
        assert width(machine, cpus) == min(width(machine, c) for c in combinations(free, count))
