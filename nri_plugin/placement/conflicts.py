"""Which settings contradict each other."""

from __future__ import annotations

from nri_plugin.placement.policy import CpuOption, Policy, Strategy, TopologyPolicy
from nri_plugin.topology.machine import Machine

_ONLY_WHEN_ALIGNED = (
    (CpuOption.SPREAD_NUMA, CpuOption.SPREAD_CORES),
    (CpuOption.ALIGN_L3, CpuOption.SPREAD_CORES),
    (CpuOption.ALIGN_L3, CpuOption.SPREAD_NUMA),
)


def conflict(policy: Policy, machine: Machine | None) -> str | None:
    """Say why `policy` has no clear meaning, and what to use instead. None if it is sound."""
    options = policy.options
    if {CpuOption.FULL_CORES, CpuOption.SPREAD_CORES} <= options:
        return (
            f"{CpuOption.FULL_CORES} and {CpuOption.SPREAD_CORES} can not be used at the same time:"
            " one takes every thread of a core, the other one thread of each;"
            f" for whole cores that run one thread each, use {CpuOption.IDLE_SIBLINGS}"
        )
    if policy.strategy is Strategy.KUBELET:
        for first, second in _ONLY_WHEN_ALIGNED:
            if {first, second} <= options:
                return (
                    f"{first} and {second} can not be used at the same time under"
                    " placement: kubelet, which has no rule for the pair;"
                    " drop one, or use placement: aligned, which combines them"
                )
    if CpuOption.ALIGN_SOCKET in options:
        if policy.topology is TopologyPolicy.SINGLE_NODE:
            return (
                f"{CpuOption.ALIGN_SOCKET} is incompatible with {policy.topology}: one admits any"
                " nodes of a socket, the other only one node;"
                f" drop the option, or use the policy {TopologyPolicy.RESTRICTED}"
            )
        if machine and len(machine.sockets) > len(machine.cpus_by_node):
            return (
                f"{CpuOption.ALIGN_SOCKET} is not compatible with a machine that has more sockets"
                f" ({len(machine.sockets)}) than NUMA nodes ({len(machine.cpus_by_node)}): a node"
                " already covers whole sockets; drop the option"
            )
    return None
