"""Chooses among nodes: the tightest fit, then the smallest gap, then the fullest node.

Filling the smallest gap keeps large ones for large pods. Planning a pod takes far longer
than looking a node up, so nodes are planned on only while their prospects beat the best fit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import methodcaller

from nri_plugin.scheduler.demand import Demand, Fit, Misfit
from nri_plugin.scheduler.looseness import Looseness
from nri_plugin.scheduler.node import Node


def offers(
    nodes: Iterable[Node],
    demand: Demand,
    judge: Callable[[Node], Fit | Misfit],
    *,
    every: bool = False,
) -> dict[Node, Fit]:
    """Return the best node with its fit, or `every` one that is as tight, or none.

    For a pod without exclusive CPUs, all that fit are as good.
    """
    if not demand.exclusive:
        return {node: fit for node in nodes if isinstance(fit := judge(node), Fit)}
    best: dict[Node, Fit] = {}
    least: Looseness | None = None
    for node in sorted(nodes, key=methodcaller("prospect", demand.largest)):
        at_best = node.prospect(demand.largest).looseness
        if least and (at_best > least if every else at_best >= least):
            break
        if isinstance(fit := judge(node), Fit):
            if not least or fit.looseness < least:
                best, least = {node: fit}, fit.looseness
            elif every and fit.looseness == least:
                best[node] = fit
    return best
