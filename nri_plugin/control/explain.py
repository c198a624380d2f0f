"""Why a container has its CPUs, or what would make it fit."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.annotations import read_pod_options
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.offers import offer
from nri_plugin.allocation.state import NO_GRANT, Container
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec
from nri_plugin.control.lookup import look_up, require_charge
from nri_plugin.control.rows import Report, container_row, refusal_row, why_shared
from nri_plugin.engine.engine import Node
from nri_plugin.engine.snapshot import StandingRefusal
from nri_plugin.monitoring.history import History, Query
from nri_plugin.pacing import paced
from nri_plugin.placement.alignment import alignment, largest_free_blocks
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.topology.machine import Machine

_HISTORY_SHOWN = 30
_OF_SIZE = (Reason.NOT_ENOUGH_CPUS, Reason.TOPOLOGY, Reason.SMT)


async def explain(node: Node, history: History, subject: str) -> Report:
    events = (await history.find(Query(subject, limit=_HISTORY_SHOWN))).entries
    container, standing, hold, not_found = await look_up(node, subject)
    books, machine = node.books, node.books.rules.machine
    report: Report = {"subject": subject, "state": "stopped", "cpus": "", "why": ()}
    if container:
        report |= container_row(machine, container, container.grant, str(books.pool))
        report |= _grounds(machine, container)
    elif standing:
        report["state"] = "refused"
    elif hold:
        report |= {"state": "held", "cpus": str(hold.grant.cpus), "why": hold.why}
    elif node.health.standby or not node.health.connections:
        require_charge(node)  # The books are empty, and it may well be running.
    elif not events:
        raise not_found
    if report["state"] == "exclusive":
        first = await _first_reasons(history, subject)
        report["first_why"] = () if first == report["why"] else first
    if standing:
        report["refusal"] = refusal_row(standing)
        report["refusal"]["largest_free_block"] = largest_free_blocks(
            books.rules.machine, books.free - books.rules.isolated
        )
        if standing.refused.refusal.reason in _OF_SIZE:
            report["refusal"]["cpus_that_fit"] = await _most_that_fit(node, standing)
    return report | {"time": books.probe.now(), "history": events}


def _grounds(machine: Machine, container: Container) -> Report:
    grant, policy = container.grant, container.pod_options.policy
    if not (container.claim and grant.cpus):
        return {"state": "shared", "why": [why_shared(container)]}
    spans = alignment(machine, grant.cpus)
    return {
        "state": "exclusive",
        "why": container.claim.why or ["It was running on these CPUs when the daemon found it."],
        "policy": [policy.strategy, policy.topology, *sorted(policy.options)],
        "near": {each.name: str(each.nodes) for each in container.localities},
        "grant_order": [str(portion) for portion in grant.order],
        "alignment": {boundary: span._asdict() for boundary, span in spans.items()},
    }


async def _first_reasons(history: History, subject: str) -> tuple[str, ...]:
    """Why it began where it did: a resize replaces those reasons with its own."""
    entries = (await history.find(Query(subject, (Kind.ALLOCATED, Kind.RELEASED)))).entries
    # A release that no restart followed was the end of an earlier pod of the same name.
    while entries and entries[-1].reason == Cause.RESTARTED:
        del entries[-2:]
    return entries[-1].why if entries and entries[-1].reason == Cause.CREATED else ()


async def _most_that_fit(node: Node, standing: StandingRefusal) -> int:
    """The largest number of CPUs, up to its request, that it would be given now."""
    books, (pod, name, refused) = node.books, standing
    container, start = pod.containers.get(name), NO_GRANT
    if container:
        start = container.grant
    else:
        spec = ContainerSpec("", name, refused.size)
        pod_options = read_pod_options(pod.spec.annotations, name, books.rules)
        known = node.locator.known(pod.spec, spec, pod_options.near) or NO_HINTS
        container = Container(pod, spec, pod_options, pod.claims.get(name), known.localities)
    has = len(start.cpus)
    sizes = range(min(refused.size.whole_cpus, has + len(books.free)), has, -1)
    async for count in paced(sizes):
        with suppress(Refusal):
            offer(books, container, refused.size, count, start)
            return count
    return has
