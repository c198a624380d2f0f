"""The settings that decide where a container goes. Values are spelled as kubelet spells them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property


class CpuOption(StrEnum):
    FULL_CORES = "full-pcpus-only"
    SPREAD_CORES = "distribute-cpus-across-cores"
    SPREAD_NUMA = "distribute-cpus-across-numa"
    ALIGN_L3 = "prefer-align-cpus-by-uncorecache"
    ALIGN_SOCKET = "align-by-socket"
    STRICT_RESERVATION = "strict-cpu-reservation"
    PREFER_ISOLATED = "prefer-isolated-cpus"
    IDLE_SIBLINGS = "idle-siblings"


class TopologyPolicy(StrEnum):
    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NODE = "single-numa-node"

    @cached_property
    def strict(self) -> bool:
        """Whether it refuses what it cannot align."""
        return self in (TopologyPolicy.RESTRICTED, TopologyPolicy.SINGLE_NODE)


class Scope(StrEnum):
    CONTAINER = "container"
    POD = "pod"


class Strategy(StrEnum):
    ALIGNED = "aligned"
    KUBELET = "kubelet"


@dataclass(frozen=True)
class Policy:
    """The rules for one container: the node's settings, with its pod's annotations applied."""

    options: frozenset[CpuOption] = frozenset()
    topology: TopologyPolicy = TopologyPolicy.BEST_EFFORT
    scope: Scope = Scope.CONTAINER
    prefer_closest: bool = False
    strategy: Strategy = Strategy.ALIGNED
    static_memory: bool = False

    @cached_property
    def whole_cores(self) -> bool:
        """Whether a container is given only cores that it has to itself."""
        return not self.options.isdisjoint(_WHOLE_CORES)

    @cached_property
    def spread_cores(self) -> bool:
        """Whether a container is given one thread of each core before a second of any."""
        return CpuOption.SPREAD_CORES in self.options and not self.whole_cores


_WHOLE_CORES = frozenset({CpuOption.FULL_CORES, CpuOption.IDLE_SIBLINGS})
