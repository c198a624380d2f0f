import pytest

from nri_plugin.placement.resources import NOTHING, Resources, shortfalls
from tests.placement.support import GI, cpus

GPU, PAGES = "nvidia.com/gpu", "hugepages-1Gi"
CAPACITY = dict.fromkeys((0, 1), Resources(4000, 8 * GI, {PAGES: 2 * GI, GPU: 1}))
USED = {0: Resources(1500, 2 * GI, {GPU: 1})}


@pytest.mark.parametrize(
    ("need", "nodes", "lacking"),
    [
        pytest.param(Resources(2500, 6 * GI, {PAGES: 2 * GI}), "0", [], id="an exact fit"),
        pytest.param(
            Resources(2501), "0", ["cpu: requested=2501m, used=1500m, capacity=4"], id="one over"
        ),
        pytest.param(Resources(0, 14 * GI, {GPU: 1}), "0-1", [], id="nodes add up"),
        pytest.param(
            Resources(scalars={"example.com/fpga": 1}),
            "0-1",
            ["example.com/fpga: requested=1, used=0, capacity=0"],
            id="an unknown resource has no capacity",
        ),
        pytest.param(Resources(scalars={"example.com/fpga": 0}), "0", [], id="none of it fits"),
        pytest.param(
            Resources(0, 7 * GI, {PAGES: 3 * GI, GPU: 1}),
            "0",
            [
                "memory: requested=7Gi, used=2Gi, capacity=8Gi",
                "hugepages-1Gi: requested=3Gi, used=0, capacity=2Gi",
                "nvidia.com/gpu: requested=1, used=1, capacity=1",
            ],
            id="several shortfalls at once",
        ),
    ],
)
def test_fit(need, nodes, lacking):
    assert list(map(str, shortfalls(need, cpus(nodes), CAPACITY, USED))) == lacking


def test_what_is_added_and_taken_away_leaves_no_trace():
    assert NOTHING + USED[0] - USED[0] == NOTHING
