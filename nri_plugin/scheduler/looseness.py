"""How far a pod's planned place falls short of the best that it could have."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.near import normalized
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.state import Container, Grant
from nri_plugin.allocation.whole_pod import PodPlan
from nri_plugin.placement.alignment import alignment
from nri_plugin.placement.policy import CpuOption


class Looseness(NamedTuple):
    """The lowest is the best. The last three count what is spanned beyond the size's need."""

    unmet_wishes: int = 0
    numa_nodes: int = 0
    l3s: int = 0
    cores: int = 0


TIGHT = Looseness()


def looseness_of(plan: PodPlan, rules: Rules) -> Looseness:
    """Add up the looseness of the containers that keep exclusive CPUs."""
    parts = [
        _of_container(each.container, each.grant, rules)
        for each in plan.containers
        if each.container and each.grant.cpus and each.shape.role is not Role.INIT
    ]
    return Looseness(*map(sum, zip(*parts, strict=True)))


def _of_container(container: Container, grant: Grant, rules: Rules) -> Looseness:
    options, spans = container.policy.options, alignment(rules.machine, grant.cpus)
    nodes, l3s, cores = rules.machine.nodes_of(grant.cpus), spans["l3"], spans["core"]
    beside = {each.name for each in container.localities if each.nodes & nodes}
    unmet = len(set(map(normalized, container.pod_options.near)) - beside)
    unmet += CpuOption.PREFER_ISOLATED in options and not grant.cpus <= rules.isolated
    split_cores = cores.spans - cores.needs
    if CpuOption.SPREAD_CORES in options and not container.policy.whole_cores:
        unmet, split_cores = unmet + (cores.spans < len(grant.cpus)), 0
    extra_nodes = len(nodes | grant.mems) - spans["numa_node"].needs
    return Looseness(unmet, extra_nodes, l3s.spans - l3s.needs, split_cores)
