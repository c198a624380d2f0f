import random
from contextlib import suppress

import pytest

from nri_plugin.placement.request import Owned, Refusal, Request
from nri_plugin.placement.resources import Resources
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import (
    FULL,
    GI,
    SEEDS,
    SINGLE,
    TWO_L3S,
    TWO_NODES,
    case,
    cpus,
    grid,
    near,
    placer,
    policy,
    random_machine,
    resize,
    room,
    some,
    spanned,
)

STATIC = {
    "rules": policy(static_memory=True),
    "capacity": {node: Resources(memory=GI) for node in (0, 1)},
}


@pytest.mark.parametrize(
    ("machine", "count", "state", "expected"),
    [
        case("it grows where it is if it can", TWO_L3S, 4, {}, "0-1,8-9"),
        case("else it moves to one L3", TWO_L3S, 4, {"taken": "1-3,9-11"}, "4-5,12-13"),
        case("but never for no gain", TWO_L3S, 4, {"taken": "1-6,9-14"}, "0,7-8,15"),
        case(
            "a must-keep set holds it", TWO_L3S, 4, {"taken": "1-3,9-11", "keep": "0"}, "0,4,8,12"
        ),
        case(
            "a strict policy no longer refuses",
            TWO_NODES,
            4,
            {"taken": "1-3,9-11", "rules": SINGLE},
            "4-5,12-13",
        ),
        case(
            "it stays beside its devices",
            TWO_NODES,
            4,
            {"taken": "1-3,9-11", "request": {"localities": near(nic="0")}},
            "0,4,8,12",
        ),
        case(
            "it stays with its bound memory",
            TWO_NODES,
            4,
            {"taken": "1-3,9-11", "request": {"mems": cpus("0")}, **STATIC},
            "0,4,8,12",
        ),
        case(
            "ordinary CPUs are not traded for isolated ones",
            TWO_L3S,
            4,
            {"taken": "1-3,9-11", "isolated": "4-6,12-14", "rules": policy("prefer-isolated-cpus")},
            "0,7-8,15",
        ),
    ],
)
def test_growth(machine, count, state, expected):
    assert resize(machine, ["0,8"], count, movable=True, **state).cpus == cpus(expected)


def test_its_own_node_comes_before_a_fuller_l3_elsewhere():
    machine, taken = grid(sockets=2, l3s=2), "1-3,8-9,17-19,24-25"
    assert resize(machine, ["0,16"], 4, taken=taken, movable=True).cpus == cpus("4-5,20-21")


def test_a_shrink_keeps_the_tighter_part_rather_than_the_older():
    grants, taken = ["0,8", "4-5,12-13"], "1-3,9-11"
    assert resize(TWO_L3S, grants, 4, taken=taken).cpus == cpus("0,4,8,12")
    assert resize(TWO_L3S, grants, 4, taken=taken, movable=True).cpus == cpus("4-5,12-13")


def test_the_pool_keeps_a_cpu_while_it_has_both_sets():
    state = {"taken": "1-3,6-7,9-11,14-15", "strict": True}
    assert resize(TWO_L3S, ["0,8"], 4, movable=True, **state).cpus == cpus("0,4,8,12")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_move_is_valid_and_as_tight_as_either_a_new_container_or_an_ordinary_resize(seed):
    chance, moved = random.Random(seed), 0
    for _ in range(150):
        machine = random_machine(chance, 4, 5)
        rules = policy(*[FULL] * chance.randrange(2))
        units = machine.cores.values() if rules.whole_cores else map(cpus, map(str, machine.online))
        owned = CpuSet.union(unit for unit in units if chance.random() < 0.3)
        taken, keep = some(chance, machine.online - owned, 0.2), some(chance, owned, 0.1)
        request, decide = Request(chance.randint(1, len(owned) + 4)), placer(machine)
        left, others, found = room(machine, taken | owned), [], None
        with suppress(Refusal):
            others.append(decide.resize(request, left, rules, Owned((owned,), keep)).cpus)
        with suppress(Refusal):
            others += [] if keep else [decide.place(request, room(machine, taken), rules).cpus]
        with suppress(Refusal):
            found = decide.resize(request, left, rules, Owned((owned,), keep, movable=True)).cpus
        assert found or not others
        if not (found and owned and others):
            continue
        assert len(found) == request.cpus
        assert keep <= found <= machine.online - taken
        if rules.whole_cores:
            assert all(core <= found for core in machine.cores.values() if core & found)
        levels = (machine.cpus_by_node, machine.l3s, machine.cores)
        spans = [[spanned(level, each) for level in levels] for each in (found, *others)]
        assert spans[0] == min(spans)
        moved += not (owned <= found or found <= owned)
    assert moved


@pytest.mark.parametrize(
    ("machine", "own", "free", "keep", "expected"),
    [
        case("an L3", grid(sockets=2, l3s=2, cores=2), "6", "3,11,13", "6", "3,6,11"),
        case("a core", TWO_L3S, "10", "7,11,15", "10", "7,10,15"),
        case("its own CPU", TWO_L3S, "10", "5,8,13", "", "5,10,13"),
    ],
)
def test_what_is_left_beside_it_is_passed_over_if_it_would_cost(machine, own, free, keep, expected):
    taken = machine.online - cpus(own) - cpus(free) - cpus("0")
    found = resize(machine, [own], 3, keep=keep, taken=str(taken), reserved="0", movable=True)
    assert found.cpus == cpus(expected)
    assert not any("moved" in each for each in found.why)
