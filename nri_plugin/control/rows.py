"""Containers and refusals, as `--json` shows them."""

from __future__ import annotations

from typing import Any

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.conditions import conditions
from nri_plugin.allocation.eligibility import why_shared
from nri_plugin.allocation.events import ContainerRef
from nri_plugin.allocation.state import Container, StandingRefusal
from nri_plugin.allocation.workload import Qos
from nri_plugin.engine.snapshot import ContainerView, Snapshot
from nri_plugin.monitoring.limits import shortened
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine

Report = dict[str, Any]


def names(ref: ContainerRef) -> Report:
    return {
        "subject": str(ref),
        "namespace": ref.namespace,
        "pod": ref.pod,
        "container": ref.container,
    }


def container_row(machine: Machine, view: ContainerView, pool: CpuSet) -> Report:
    grant = view.grant
    row = names(view.ref) | {
        "qos": view.qos,
        "millicpus": view.millicpus,
        "exclusive": bool(grant.cpus),
        "cpus": str(grant.active or pool),
        "conditions": [
            each._asdict() | {"message": shortened(each.message)} for each in view.conditions
        ],
        "problem": shortened("; ".join(each.message for each in view.conditions)),
    }
    if view.qos is Qos.GUARANTEED:
        row |= {"idle": str(grant.idle), "mems": str(grant.mems), "keep": str(view.keep)}
    if grant.cpus:
        row["numa_nodes"] = str(machine.nodes_of(grant.cpus))
    if view.resizing_to is not None:
        row["resizing_to"] = str(view.resizing_to.active)
    if notice := view.notice:
        row["notice"] = {"cpus": str(notice.coming.active), "deadline": notice.shown_deadline}
    return row


def refusal_row(snapshot: Snapshot, refusal: StandingRefusal) -> Report:
    return {
        "operation": refusal.operation,
        "millicpus": refusal.size.millicpus,
        **refusal.obstacle._asdict(),
        "problem": shortened(refusal.obstacle.problem),
        "since": snapshot.time - snapshot.age(refusal),
    }


def sharing_reasons(books: Books, container: Container) -> list[str]:
    """Say in sentences why the container runs in the shared pool."""
    if found := conditions(books, container):
        return [f"It {each.message}." for each in found]
    reason = why_shared(container, container.spec.size) or "it is being resized"
    return [f"{reason[0].upper()}{reason[1:]}."]
