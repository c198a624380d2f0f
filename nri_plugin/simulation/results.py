"""What came of a simulation, and its JSON form."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.workload import Qos
from nri_plugin.placement.alignment import alignment
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet


class Action(StrEnum):
    START = "start"
    RESIZE = "resize"
    REPLACE = "replace"
    DELETE = "delete"
    RETRY = "retry"


class Standing(StrEnum):
    EXCLUSIVE = "exclusive"
    SHARED = "shared"
    REFUSED = "refused"
    WAITING = "waiting"
    """For an init container or a sidecar that is refused."""
    NOT_ADMITTED = "not admitted"
    FINISHED = "finished"


@dataclass(frozen=True, slots=True)
class ContainerResult:
    pod: str
    name: str
    qos: Qos
    millicpus: int
    standing: Standing
    cpus: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    quota: int | None = None
    problem: str = ""
    """Why it does not run, or does not have the size that it asks for."""


@dataclass(frozen=True, slots=True)
class ScenarioStep:
    action: Action
    pod: str
    containers: tuple[ContainerResult, ...]
    """Just after the step, or just before a deletion."""


@dataclass(frozen=True, slots=True)
class ScenarioResult:
    rules: Rules
    steps: list[ScenarioStep]
    containers: list[ContainerResult]
    shared: CpuSet


def outcome_json(name: str, outcome: ScenarioResult) -> dict[str, Any]:
    rules = outcome.rules

    def container(result: ContainerResult) -> dict[str, Any]:
        spans = alignment(rules.machine, result.cpus)
        return {
            "pod": result.pod,
            "container": result.name,
            "qos": result.qos,
            "millicpus": result.millicpus,
            "state": result.standing,
            "cpus": str(result.cpus),
            "mems": str(result.mems),
            "numa_nodes": str(rules.machine.nodes_of(result.cpus)),
            "l3s": spans["l3"].spans,
            "cores": spans["core"].spans,
            "quota": result.quota,
            "problem": result.problem,
        }

    return {
        "machine": name,
        "placement": rules.policy.strategy,
        "reserved": str(rules.reserved),
        "isolated": str(rules.isolated),
        "shared": str(outcome.shared),
        "containers": list(map(container, outcome.containers)),
        "steps": [
            {"action": s.action, "pod": s.pod, "containers": list(map(container, s.containers))}
            for s in outcome.steps
        ],
    }
