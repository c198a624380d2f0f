import pytest

from tests.placement.support import (
    FOUR_NODES,
    FULL,
    RESTRICTED,
    SINGLE,
    TWO_NODES,
    case,
    near,
    place,
    policy,
    refusal,
)


@pytest.mark.parametrize(
    ("rules", "count", "state", "words"),
    [
        case(
            "too large",
            policy(),
            16,
            {"reserved": "0"},
            ["not enough cpus available to satisfy request: requested=16, available=15"],
        ),
        case("isolated CPUs do not count", policy(), 15, {"isolated": "0-1"}, ["available=14"]),
        case("but are named", SINGLE, 7, {"isolated": "0-1,4-5"}, ["4 more are isolated"]),
        case(
            "the last shared core",
            policy(FULL),
            14,
            {"reserved": "0,8", "strict": True},
            ["physical CPUs = 12", "shared pool"],
        ),
        case(
            "split cores do not count",
            policy(FULL, topology="restricted"),
            8,
            {"taken": "0,4"},
            ["a size for one node; available in whole cores: node 0 has 6"],
        ),
        case(
            "the last shared CPU",
            policy(),
            15,
            {"reserved": "0", "strict": True},
            ["available=14", "shared pool"],
        ),
        case("half a core", policy(FULL), 3, {}, ["SMTAlignmentError", "request 2 or 4 CPUs"]),
        case("too few whole cores", policy(FULL), 4, {"taken": "0-6"}, ["physical CPUs = 2,"]),
        case(
            "no single node",
            SINGLE,
            7,
            {"taken": "0-1,4-6"},
            ["TopologyAffinityError", "requested=7", "node 0 has 6, node 1 has 5"],
        ),
        case("wider than on paper", RESTRICTED, 8, {"reserved": "0,4"}, ["TopologyAffinityError"]),
        case(
            "too large for any policy", SINGLE, 17, {}, ["Topology", "requested=17, available=16"]
        ),
    ],
)
def test_a_refusal_gives_the_reason_and_the_numbers(rules, count, state, words):
    message = refusal(place, TWO_NODES, count, rules, **state)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("devices", "taken", "room_helps"),
    [
        case("kinds apart", near(gpu="3", nic="2"), "", False),
        case("devices wider than its CPUs", near(gpu="2-3"), "", False),
        case("its node is full", near(gpu="3"), "6-7,14", True),
    ],
)
def test_a_refusal_advises_making_room_only_where_that_helps(devices, taken, room_helps):
    message = refusal(place, FOUR_NODES, 2, RESTRICTED, {"localities": devices}, taken=taken)
    assert ("make room" in message) == room_helps
    assert "nri-cpuset/topology-policy: best-effort" in message


def test_a_refusal_is_short_whatever_it_quotes():
    names = near(**{f"{number}{'x' * 200}": str(number % 2) for number in range(500)})
    message = refusal(place, TWO_NODES, 2, SINGLE, {"localities": names})
    assert len(message) < 2600
    assert "nri-cpuset/topology-policy: best-effort" in message
