"""The config as it applies to one machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from nri_plugin.placement.policy import Policy
from nri_plugin.placement.resources import Booking
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine


@dataclass(frozen=True, slots=True)
class Rules:
    machine: Machine
    reserved: CpuSet
    isolated: CpuSet = EMPTY
    policy: Policy = field(default_factory=Policy)
    capacity: Booking = field(default_factory=dict)
    """Each NUMA node's allocatable memory and huge pages."""
    allowed_annotations: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The namespaces, or patterns of them, that may use an annotation, if not its default ones."""
