"""The answers to `nodes` and `plan --cluster`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby

from nri_plugin.allocation.forecast import forecast
from nri_plugin.allocation.published import PublishedNode, Unreadable
from nri_plugin.control.plan import plan_row
from nri_plugin.control.rows import Report
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.policy import TopologyPolicy
from nri_plugin.placement.resources import Resources
from nri_plugin.scheduler.demand import Demand, Fit
from nri_plugin.scheduler.node import Node
from nri_plugin.scheduler.rehearsal import Applicant, Seat, Site
from nri_plugin.scheduler.survey import Survey

MOST_REPLICAS = 1000
_MOST_REPLICAS_IN_ALL = 20_000


def nodes_report(found: Survey) -> Report:
    return {
        "nodes": [_node_row(site.node) for site in found.sites],
        "waiting": sorted(f"{pod.namespace}/{pod.name}" for pod in found.waiting),
    }


def plan_report(sites: Sequence[Site], pods: Sequence[PodManifest]) -> Report:
    """Place the pods in turn, and then count for each workload how many more would fit."""
    rows: list[Report] = []
    workloads = []
    # The replicas of one document share their very containers.
    for _, group in groupby(pods, lambda pod: id(pod.containers)):
        replicas = list(group)
        applicant, placed = Applicant(replicas[0]), 0
        for pod in replicas:
            seat = applicant.choose(sites)
            rows += _plan_rows(pod, applicant.demand, seat)
            if isinstance(seat, Seat):
                applicant.take(seat, pod.key)
                placed += 1
        workloads.append((applicant, replicas, placed))
    most = max(min(MOST_REPLICAS, _MOST_REPLICAS_IN_ALL // max(len(workloads), 1)), 1)
    return {
        "containers": rows,
        "workloads": [
            {
                "first_pod": replicas[0].key,
                "replicas": len(replicas),
                "placed": placed,
                "more": applicant.how_many_fit(sites, most),
                "counted_up_to": most,
                "not_considered": applicant.constraints.unjudged,
            }
            for applicant, replicas, placed in workloads
        ],
    }


def _plan_rows(pod: PodManifest, demand: Demand | None, seat: Seat | str) -> Iterator[Report]:
    name = "" if isinstance(seat, str) else seat.site.node.name
    room = None if isinstance(seat, str) else seat.site.node.room
    if demand and isinstance(room, PublishedNode):
        spec = replace(demand.spec, uid=pod.key)
        plan = forecast(room, spec, demand.shape).plan
        yield from (plan_row(spec, plan, e, waits=False) | {"node": name} for e in plan.containers)
        return
    for each in pod.containers:
        yield {
            "subject": f"{pod.key}/{each.name}",
            "role": each.role,
            "cpus": "",
            "millicpus": pod.enforced(each)[0].millicpus,
            "state": "shared" if name else "unscheduled",
            "why": [seat if isinstance(seat, str) else f"Its pod is {pod.qos}, and is not pinned."],
            "node": name,
        }


def _node_row(node: Node) -> Report:
    row: Report = {"name": node.name, "mode": node.mode}
    room = node.room
    if not isinstance(room, PublishedNode):
        return row | {"why": room.message}
    refused = []
    with suppress(Unreadable):
        refused = room.refused
    return row | {
        "policy": room.rules.policy.topology,
        "exclusive_cpus": len(room.taken),
        "free_cpus": len(room.free),
        "free_by_numa_node": room.free_by_node,
        "largest_fit": _largest_fit(node, room),
        "refused": [
            {"pod": f"{each.namespace}/{each.name}", "reason": each.reason, "resize": each.resize}
            for each in refused
        ],
    }


def _largest_fit(node: Node, room: PublishedNode) -> int:
    """Return the most CPUs that one container without annotations would get."""
    policy, most = room.rules.policy.topology, len(room.free)
    if policy is TopologyPolicy.SINGLE_NODE:
        most = max(room.free_by_node.values())
    counts = range(most, 0, -1)
    return next((count for count in counts if isinstance(node.fit(_plain(count)), Fit)), 0)


@cache
def _plain(count: int) -> Demand:
    size = Resources(1000 * count, 1 << 20)
    return Demand(PodManifest("", (ContainerManifest("app", size, size),)))
