import pytest

from nri_plugin.placement.conflicts import conflict
from tests.placement.support import FULL, IDLE, L3, SOCKET, SPREAD, SPREAD_NUMA, bundled, policy


@pytest.mark.parametrize(
    ("rules", "alternative"),
    [
        pytest.param(policy(FULL, SPREAD), IDLE, id="every thread and one thread"),
        pytest.param(
            policy(SOCKET, topology="single-numa-node"), "restricted", id="socket or node"
        ),
        pytest.param(policy(L3, SPREAD, strategy="kubelet"), "aligned", id="kubelet: L3, cores"),
        pytest.param(
            policy(L3, SPREAD_NUMA, strategy="kubelet"), "aligned", id="kubelet: L3, nodes"
        ),
        pytest.param(
            policy(SPREAD, SPREAD_NUMA, strategy="kubelet"), "aligned", id="kubelet: both"
        ),
    ],
)
def test_a_contradiction_names_the_options_and_the_alternative(rules, alternative):
    assert all(word in conflict(rules, None) for word in (*rules.options, alternative))


def test_the_aligned_strategy_composes_the_rest():
    assert conflict(policy(L3, SPREAD, SPREAD_NUMA, SOCKET, IDLE), bundled("snc2-96")) is None


def test_sockets_cannot_be_aligned_where_nodes_span_them():
    assert conflict(policy(SOCKET), None) is None
    assert "more sockets (4) than NUMA nodes (2)" in conflict(
        policy(SOCKET), bundled("vm-4s-2numa-64")
    )
