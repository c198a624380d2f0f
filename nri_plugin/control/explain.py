"""Why a container has its CPUs, or what would make it fit."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.admission import needs_plan
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.container_options import read_pod_options
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.offers import offer
from nri_plugin.allocation.state import NO_GRANT, Container, StandingRefusal
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec
from nri_plugin.control.lookup import look_up, require_active
from nri_plugin.control.rows import Report, container_row, refusal_row, sharing_reasons
from nri_plugin.devices.locator import Locator
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.snapshot import ContainerView
from nri_plugin.monitoring.history import History, Query
from nri_plugin.monitoring.limits import shortened_why
from nri_plugin.pacing import paced
from nri_plugin.placement.alignment import alignment
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_HISTORY_SHOWN = 30
_OF_SIZE = (Reason.NOT_ENOUGH_CPUS, Reason.TOPOLOGY, Reason.SMT)


async def explain(engine: Engine, locator: Locator, history: History, subject: str) -> Report:
    events = (await history.find(Query(subject, limit=_HISTORY_SHOWN))).entries
    first_why = await _first_reasons(history, subject)
    books, snapshot = engine.books, engine.snapshot()
    container, refusal, hold, not_found = look_up(books, subject)
    report: Report = {"subject": subject, "state": "stopped", "cpus": "", "why": ()}
    if container:
        view = ContainerView.of(books, container)
        report |= container_row(books.rules.machine, view, books.pool) | _grounds(books, container)
    elif refusal:
        report["state"] = "refused"
    elif hold:
        report |= {"state": "held", "cpus": str((hold.whole or hold).grant.cpus), "why": hold.why}
    elif not engine.mode.enforcing:
        require_active(engine.mode)  # The books are empty, and it may well be running.
    elif not events:
        raise not_found
    if report["state"] == "exclusive":
        report["first_why"] = () if first_why == shortened_why(report["why"]) else first_why
    if container and (tighter := _tighter_fit(books, container, refusal)):
        report["tighter_fit"] = str(tighter)
    if refusal:
        report["refusal"] = refusal_row(snapshot, refusal)
        report["refusal"]["largest_free_block"] = snapshot.largest_free_blocks
        pod = books.pods[refusal.ref.uid]
        # A pod that waits as a whole may be short of room for another of its containers.
        whole = needs_plan(books, pod.spec, pod.shape, refusal.ref.container)
        if refusal.obstacle.reason in _OF_SIZE and not whole:
            report["refusal"]["cpus_that_fit"] = await _most_that_fit(books, locator, refusal)
    return report | {"time": snapshot.time, "history": events}


def _grounds(books: Books, container: Container) -> Report:
    grant, policy = container.grant, container.policy
    if not (container.claim and grant.cpus):
        return {"state": "shared", "why": sharing_reasons(books, container)}
    spans = alignment(books.rules.machine, grant.cpus)
    return {
        "state": "exclusive",
        "why": container.claim.why or ["It was running on these CPUs when the daemon found it."],
        "policy": [policy.strategy, policy.topology, *sorted(policy.options)],
        "near": {each.name: str(each.nodes) for each in container.localities},
        "grant_order": [str(portion) for portion in grant.order],
        "alignment": {boundary: span._asdict() for boundary, span in spans.items()},
    }


def _tighter_fit(books: Books, container: Container, refusal: StandingRefusal | None) -> CpuSet:
    """Return where `retain: "false"` would put the container, at the size that it last asked for.

    That is nowhere, unless it would be tighter than it is or a refused resize would pass.
    """
    claim, size = container.claim, refusal.size if refusal else container.spec.size
    if not (claim and claim.grant.cpus and container.pod_options.retain) or claim.pending:
        return EMPTY
    if refusal and refusal.obstacle.reason is not Reason.TOPOLOGY:
        return EMPTY
    count = size.whole_cpus if refusal else len(claim.grant.cpus)
    with suppress(Refusal):
        made = offer(books, container, size, count, claim.grant, keep=claim.keep, move=True)
        if claim.grant.cpus - made.grant.cpus:
            return made.grant.active
    return EMPTY


async def _first_reasons(history: History, subject: str) -> tuple[str, ...]:
    """Find in the history why the container began where it did, before any resize."""
    entries = (await history.find(Query(subject, (Kind.ALLOCATED, Kind.RELEASED)))).entries
    # A release that no restart followed was the end of an earlier pod of the same name.
    while entries and entries[-1].reason == Cause.RESTARTED:
        del entries[-2:]
    return entries[-1].why if entries and entries[-1].reason == Cause.CREATED else ()


async def _most_that_fit(books: Books, locator: Locator, refusal: StandingRefusal) -> int:
    """Return the largest number of CPUs, up to its request, that the container would get now."""
    pod, name, size = books.pods[refusal.ref.uid], refusal.ref.container, refusal.size
    container = pod.containers.get(name)
    start = container.grant if container else NO_GRANT
    if container is None:
        spec = ContainerSpec("", name, size)
        options = read_pod_options(
            pod.spec.annotations, name, books.rules, namespace=pod.spec.namespace
        )
        known = locator.known(pod.spec, spec, options.near) or NO_HINTS
        container = Container(pod, spec, options, pod.claims.get(name), known.localities)
    has = len(start.cpus)
    async for count in paced(range(min(size.whole_cpus, has + len(books.free)), has, -1)):
        with suppress(Refusal):
            offer(books, container, size, count, start)
            return count
    return has
