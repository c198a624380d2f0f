"""What a Placer adds to a choice of CPUs: idle siblings, pod scope and reserved CPUs."""

import pytest

from nri_plugin.placement.request import Request
from nri_plugin.topology.cpuset import EMPTY
from tests.placement.support import (
    IDLE,
    M8,
    SMALL,
    SPREAD,
    TWO_NODES,
    cpus,
    place,
    placer,
    policy,
    refusal,
    room,
)


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
def test_idle_siblings_are_charged_but_do_not_run(strategy):
    placement = place(M8, 4, policy(IDLE, strategy=strategy), reserved="0")
    assert (placement.cpus, placement.idle) == (cpus("1-2,5-6"), cpus("5-6"))


@pytest.mark.parametrize("strategy", ["aligned", "kubelet"])
def test_the_containers_of_a_pod_share_the_nodes_that_hold_its_total(strategy):
    rules = policy(topology="single-numa-node", strategy=strategy)
    nodes = placer(TWO_NODES).pod_nodes(Request(8), room(TWO_NODES, "0"), rules)
    assert place(TWO_NODES, 2, rules, {"within": nodes}, taken="0").cpus == cpus("4,12")
    assert "keeps it with its pod" in refusal(
        place, TWO_NODES, 6, rules, {"within": nodes}, taken="4-7"
    )
    too_large = refusal(placer(TWO_NODES).pod_nodes, Request(9), room(TWO_NODES), rules)
    assert all(word in too_large for word in ("Topology", "requested=9", "the pod's total"))


def test_a_pod_total_that_does_not_fit_binds_nothing_under_best_effort():
    assert placer(TWO_NODES).pod_nodes(Request(99), room(TWO_NODES), policy()) == EMPTY


@pytest.mark.parametrize(("options", "chosen"), [([], "0,6"), ([SPREAD], "0,2")])
def test_reserved_cpus_are_kubelets_pick(options, chosen):
    assert placer(SMALL).reserve(2, policy(*options)) == cpus(chosen)
