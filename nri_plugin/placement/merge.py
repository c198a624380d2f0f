"""The topology manager's merge of hints, with kubelet's answers but without its product of lists.

A merged hint is preferred only if all its hints are preferred and their masks are equal. So the
preferred results are the masks that every provider prefers, and no product is needed to find them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nri_plugin.placement.hints import Hints
from nri_plugin.placement.policy import Policy, Strategy, TopologyPolicy
from nri_plugin.placement.subsets import best
from nri_plugin.placement.tables import NodeMask, Tables


@dataclass(slots=True)
class Merged:
    """The result of a merge, and whether the topology policy admits it."""

    masks: list[NodeMask]
    """Equally good sets of nodes, of which kubelet takes the lowest. Empty means no mask."""
    preferred: bool
    admitted: bool


def merge(tables: Tables, providers: Sequence[Hints], policy: Policy) -> Merged:
    """Find the best sets of nodes for all of `providers`, each of which has an opinion."""
    as_kubelet = policy.strategy is Strategy.KUBELET
    if as_kubelet and policy.topology is TopologyPolicy.NONE:
        return Merged([], preferred=False, admitted=True)
    single = policy.topology is TopologyPolicy.SINGLE_NODE
    if not providers:
        return Merged([] if single else [tables.all_nodes], preferred=True, admitted=True)
    masks = best(_agreed(providers), int.bit_count)
    if single and masks and masks[0].bit_count() > 1:
        masks = []
    preferred = bool(masks)
    if single and masks == [tables.all_nodes]:
        masks = []
    if not preferred and as_kubelet and not single:
        # The aligned strategy has no use for this: the mask may hold nothing that is needed.
        masks = _compromises(tables, providers)
    if policy.prefer_closest and not single:
        masks = best(masks, tables.span)
    return Merged(masks, preferred, admitted=preferred or not policy.topology.strict)


def _agreed(providers: Sequence[Hints]) -> list[NodeMask]:
    """List the masks that every provider prefers."""
    for source in providers:
        if source.complete:
            masks = source.preferred()
            judges = [provider for provider in providers if provider is not source]
            break
    else:
        masks = list({mask for provider in providers for mask in provider.preferred()})
        judges = list(providers) if len(providers) > 1 else []
    for judge in judges:
        masks = list(filter(judge.prefers, masks))
    return masks


def _compromises(tables: Tables, providers: Sequence[Hints]) -> list[NodeMask]:
    """List the intersections of hints that are nearest in size to the widest need."""
    reachable, target = {tables.all_nodes}, 0
    for provider in providers:
        if masks := provider.masks():
            reachable = {mask & other for mask in masks for other in reachable} - {0}
            target = max(target, min(map(int.bit_count, masks)))

    def misfit(mask: NodeMask) -> int:
        size = mask.bit_count()
        return target - size if size <= target else size

    return best(list(reachable), misfit) or [tables.all_nodes]
