"""The placement benchmark, which is seeded, keeps its targets."""

from dataclasses import replace

import pytest

from benchmarks import placement
from benchmarks.placement import ALIGNED, KUBELET_AT_BEST, STANDARD, measure, percent


@pytest.mark.parametrize(("machine", "target"), placement.TARGETS.items())
def test_few_placements_are_wide_and_none_needlessly(machine, target):
    counts = measure(machine, ALIGNED, STANDARD)
    assert percent(counts, "wide") <= target
    assert (counts["forced"], counts["refused"]) == (counts["wide"], 0)


def test_the_benchmark_sees_a_needlessly_wide_placement():
    counts = measure("epyc-genoa-nps1-384", KUBELET_AT_BEST, STANDARD, seeds=[0])
    assert 0 < counts["forced"] < counts["wide"]


@pytest.mark.parametrize("machine", placement.TARGETS)
def test_room_left_for_resized_containers_keeps_more_growth_in_its_l3(machine):
    elastic = replace(STANDARD, elastic=placement.ELASTIC)
    on, off = (
        measure(machine, ALIGNED, replace(elastic, headroom=headroom), seeds=[0, 1])
        for headroom in (True, False)
    )
    assert on["left L3"] < off["left L3"]


@pytest.mark.parametrize("machine", placement.TARGETS)
def test_growth_that_may_move_seldom_leaves_its_l3(machine):
    counts = measure(machine, ALIGNED, replace(STANDARD, elastic=placement.ELASTIC, retain=False))
    assert percent(counts, "left L3", "grown") <= placement.MOVING_TARGET


def test_large_pods_on_two_vast_l3s_are_no_wider_than_under_kubelets_first_fit():
    (large,) = (each for each in placement.WORKLOADS if each.name == "large pods")
    ours, theirs = (measure("xeon-2s-128", rules, large) for rules in (ALIGNED, KUBELET_AT_BEST))
    assert ours["wide"] <= theirs["wide"]
