"""Containers and refusals, as the reports describe them."""

from __future__ import annotations

from typing import Any

import msgspec

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.state import Container, Grant, Pod
from nri_plugin.allocation.workload import Qos
from nri_plugin.engine.snapshot import StandingRefusal
from nri_plugin.topology.machine import Machine

Report = dict[str, Any]


def encoded(value: object) -> msgspec.Raw:
    """Encoding each item within its slice leaves only copying for the end."""
    return msgspec.Raw(msgspec.json.encode(value))


def names(pod: Pod, container: str) -> Report:
    return {
        "subject": pod.subject(container),
        "namespace": pod.spec.namespace,
        "pod": pod.spec.name,
        "container": container,
    }


def container_row(machine: Machine, container: Container, grant: Grant, pool: str) -> Report:
    row = names(container.pod, container.spec.name) | {
        "qos": container.pod.spec.qos,
        "millicpus": container.spec.size.millicpus,
        "exclusive": bool(grant.cpus),
        "cpus": str(grant.active) if grant.cpus else pool,
        "problem": container.problem,
    }
    if claim := container.claim:
        row |= {"idle": str(grant.idle), "mems": str(grant.mems), "keep": str(claim.keep)}
        if grant.cpus:
            row["numa_nodes"] = str(machine.nodes_of(grant.cpus))
        if claim.pending:
            row["resizing_to"] = str(claim.pending.grant.active)
        if notice := claim.live_notice:
            row["notice"] = {"cpus": str(notice.coming.active), "deadline": notice.deadline}
    return row


def refusal_row(standing: StandingRefusal) -> Report:
    refused = standing.refused
    return {
        "operation": standing.operation,
        "millicpus": refused.size.millicpus,
        "reason": refused.refusal.reason,
        "problem": refused.refusal.problem,
        "advice": refused.refusal.advice,
        "since": refused.since,
    }


def why_shared(container: Container) -> str:
    size, qos = container.spec.size, container.pod.spec.qos
    if container.problem:
        return f"It {container.problem}."
    if container.pod_options.exclusive is Exclusive.NEVER:
        return "Its nri-cpuset/exclusive annotation is false."
    if qos is Qos.NONE:
        return "Its pod is outside kubelet's cgroups, so it is left alone."
    if qos is not Qos.GUARANTEED:
        return f"Its pod is {qos}, not Guaranteed."
    if not size.whole_cpus:
        return f"It requests {size.millicpus}m, which is not a whole number of CPUs."
    return "Its CPU limit comes from pod-level resources."
