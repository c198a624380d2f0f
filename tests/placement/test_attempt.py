import pytest

from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.request import Request
from nri_plugin.placement.tables import Tables
from tests.placement.support import FOUR_NODES, M8, case, cpus, near, policy, room


def attempt(machine, request, **state):
    return Attempt(Tables(machine), request, room(machine, **state), policy())


@pytest.mark.parametrize(
    ("count", "state", "isolated", "supply"),
    [
        case(
            "what is neither taken nor reserved", 2, {"taken": "1-2", "reserved": "0"}, False, "3-7"
        ),
        case("isolated CPUs are left out", 2, {"isolated": "6-7"}, False, "0-5"),
        case("or are all that there is", 2, {"isolated": "6-7"}, True, "6-7"),
        case(
            "the pool keeps a CPU, of a split core",
            7,
            {"reserved": "0", "strict": True},
            False,
            "1-3,5-7",
        ),
    ],
)
def test_supply(count, state, isolated, supply):
    assert attempt(M8, Request(count), **state).supply(isolated) == cpus(supply).mask


@pytest.mark.parametrize(
    ("devices", "homes"),
    [
        case("none without devices", {}, []),
        case("where any of its devices is", {"gpu": "0-1", "nic": "1-2"}, ["0-2"]),
    ],
)
def test_homes(devices, homes):
    request = Request(2, localities=near(**devices))
    assert attempt(FOUR_NODES, request).homes() == [cpus(each).mask for each in homes]
