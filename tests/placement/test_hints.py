import pytest

from nri_plugin.placement.hints import CpuHints, describe
from nri_plugin.placement.tables import Tables
from tests.placement.support import FOUR_NODES, case, cpus


def masks(text):
    return [cpus(each).mask for each in text.split()]


@pytest.mark.parametrize(
    ("free", "count", "by_socket", "preferred"),
    [
        case("each node that has enough", "0-4,8-11", 3, False, "0 1"),
        case("as few nodes as an empty machine needs", "0-4,8-11", 6, False, "0-1"),
        case("none, if it takes more than that", "0-7", 4, False, ""),
        case("by socket, also the nodes of one socket", "0-4", 4, True, "0-1"),
        case("none, if too few are free", "0-1", 6, False, ""),
    ],
)
def test_preferred_nodes(free, count, by_socket, preferred):
    hints = CpuHints(Tables(FOUR_NODES), cpus(free).mask, count, by_socket)
    assert sorted(hints.preferred()) == masks(preferred)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        case("none", "", "no node"),
        case("one set", "0-1", "nodes 0-1"),
        case("single nodes are joined", "0 1 3", "any one of nodes 0-1,3"),
        case(
            "many sets are cut short",
            "0-1 1-2 2-3 3-4 4-5",
            "nodes 0-1 or 1-2 or 2-3 or 3-4 or others",
        ),
    ],
)
def test_describe(nodes, words):
    assert describe(masks(nodes)) == words
