"""The answers to `status` and `explain`, as they appear with `--json`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from nri_plugin import __version__
from nri_plugin.allocation.admission import offer
from nri_plugin.allocation.annotations import Exclusive, read_wishes
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.state import NO_GRANT, Container, Grant, Pod
from nri_plugin.allocation.workload import NOWHERE, ContainerSpec, Qos
from nri_plugin.errors import UserError
from nri_plugin.monitoring import census
from nri_plugin.monitoring.alignment import alignment, largest_free_blocks
from nri_plugin.monitoring.census import Standing
from nri_plugin.monitoring.history import History, Query
from nri_plugin.pacing import paced
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.wording import printable

if TYPE_CHECKING:
    from nri_plugin.node import Node

Report = dict[str, Any]

_HISTORY_SHOWN = 30
_SUGGESTED = 5
_OF_SIZE = (Reason.NOT_ENOUGH_CPUS, Reason.TOPOLOGY, Reason.SMT)


def encoded(value: object) -> msgspec.Raw:
    """Encoding each item within its slice leaves only copying for the end."""
    return msgspec.Raw(msgspec.json.encode(value))


async def status(node: Node, history: History, with_machine: bool, with_shared: bool) -> Report:
    books, vitals = node.books, node.vitals
    rules, pool = books.rules, str(books.pool)
    everyone, refusals = census.grants(books), census.standing_refusals(books)
    requests = census.shared_requests(everyone)
    holds = [(pod, hold.name, hold.grant.cpus) for hold, pod in books.holds.items()]
    report: Report = {
        "version": __version__,
        **msgspec.to_builtins(vitals),
        "history_failing": history.failing,
        "time": books.witness.now(),
        "cpus": {
            "online": str(rules.machine.online),
            "reserved": str(rules.reserved),
            "isolated": str(rules.isolated),
            "exclusive": str(books.taken),
            "shared": pool,
            "free": str(books.free),
        },
        "largest_free_block": largest_free_blocks(books),
        "shared_containers": len(requests),
        "shared_millicpus": sum(requests),
    }
    report["containers"] = [
        encoded(_container(books, container, grant, pool))
        async for container, grant in paced(everyone)
        if with_shared or grant.cpus.mask or container.problem
    ]
    report["held"] = [
        encoded(_names(pod, name) | {"cpus": str(cpus)}) async for pod, name, cpus in paced(holds)
    ]
    report["refused"] = [
        encoded(_names(each.pod, each.container) | _refusal(each)) async for each in paced(refusals)
    ]
    if with_machine:
        report["machine"] = [encoded(cpu) async for cpu in paced(rules.machine.cpus.values())]
    return report


def _names(pod: Pod, container: str) -> Report:
    return {
        "subject": pod.subject(container),
        "namespace": pod.spec.namespace,
        "pod": pod.spec.name,
        "container": container,
    }


def _container(books: Books, container: Container, grant: Grant, pool: str) -> Report:
    report = _names(container.pod, container.spec.name) | {
        "qos": container.pod.spec.qos,
        "millicpus": container.spec.size.millicpus,
        "exclusive": bool(grant.cpus),
        "cpus": str(grant.active) if grant.cpus else pool,
        "problem": container.problem,
    }
    if claim := container.claim:
        report |= {"idle": str(grant.idle), "mems": str(grant.mems), "keep": str(claim.keep)}
        if grant.cpus:
            report["numa_nodes"] = str(books.rules.machine.nodes_of(grant.cpus))
        if claim.pending:
            report["resizing_to"] = str(claim.pending.grant.active)
        if claim.notice and not claim.notice.withdrawn:
            coming, deadline = claim.notice.coming.active, claim.notice.deadline
            report["notice"] = {"cpus": str(coming), "deadline": deadline}
    return report


def _refusal(standing: Standing) -> Report:
    refused = standing.refused
    return {
        "operation": standing.operation,
        "millicpus": refused.size.millicpus,
        "reason": refused.refusal.reason,
        "problem": refused.refusal.problem,
        "advice": refused.refusal.advice,
        "since": refused.since,
    }


async def explain(node: Node, history: History, subject: str) -> Report:
    found = await history.find(Query(subject, limit=_HISTORY_SHOWN))
    books = node.books
    report: Report = {"subject": subject, "state": "stopped", "cpus": "", "why": ()}
    container = books.find(subject)
    standing = next(
        (e for e in census.standing_refusals(books) if e.pod.subject(e.container) == subject), None
    )
    if container:
        report |= _container(books, container, container.grant, str(books.pool))
        report |= _grounds(books, container)
    elif standing:
        report["state"] = "refused"
    elif held := [hold for hold, pod in books.holds.items() if pod.subject(hold.name) == subject]:
        report |= {"state": "held", "cpus": str(held[-1].grant.cpus), "why": held[-1].why}
    elif not found.entries:
        raise no_such_container(books, subject)
    if report["state"] == "exclusive":
        report["first_why"] = await _first_reasons(history, subject, report["why"])
    if standing:
        report["refusal"] = _refusal(standing) | {"largest_free_block": largest_free_blocks(books)}
        if standing.refused.refusal.reason in _OF_SIZE:
            report["refusal"]["cpus_that_fit"] = await _most_that_fit(node, standing)
    return report | {"time": books.witness.now(), "history": found.entries}


async def _first_reasons(history: History, subject: str, latest: Sequence[str]) -> Sequence[str]:
    """Why it began where it did, once a resize has replaced those reasons with its own."""
    query = Query(subject, (Kind.ALLOCATED,), (Cause.CREATED,), limit=1)
    first = [entry.why for entry in (await history.find(query)).entries]
    return first[0] if first and first[0] != tuple(latest) else ()


def _grounds(books: Books, container: Container) -> Report:
    grant, policy = container.grant, container.wishes.policy
    if not (container.claim and grant.cpus):
        return {"state": "shared", "why": [why_shared(container)]}
    spans = alignment(books.rules.machine, grant.cpus)
    return {
        "state": "exclusive",
        "why": container.claim.why or ["It was running on these CPUs when the daemon found it."],
        "policy": [policy.strategy, policy.topology, *sorted(policy.options)],
        "near": {each.name: str(each.nodes) for each in container.localities},
        "grant_order": [str(portion) for portion in grant.order],
        "alignment": {boundary: span._asdict() for boundary, span in spans.items()},
    }


def why_shared(container: Container) -> str:
    size, qos = container.spec.size, container.pod.spec.qos
    if container.problem:
        return f"It {container.problem}."
    if container.wishes.exclusive is Exclusive.NEVER:
        return "Its nri-cpuset/exclusive annotation is false."
    if qos is Qos.NONE:
        return "Its pod is outside kubelet's cgroups, so it is left alone."
    if qos is not Qos.GUARANTEED:
        return f"Its pod is {qos}, not Guaranteed."
    if not size.whole_cpus:
        return f"It requests {size.millicpus}m, which is not a whole number of CPUs."
    return "Its CPU limit comes from pod-level resources."


async def _most_that_fit(node: Node, standing: Standing) -> int:
    """The largest number of CPUs, up to its request, that it would be given now."""
    async for count in paced(_trials(node, standing)):
        if count:
            return count
    return 0


def _trials(node: Node, standing: Standing) -> Iterator[int]:
    """Each size from the largest down, or 0 in place of one that is refused."""
    books, (pod, name, refused) = node.books, standing
    container, start = pod.containers.get(name), NO_GRANT
    if container:
        start = container.grant
    else:
        spec = ContainerSpec("", name, refused.size)
        wishes = read_wishes(pod.spec.annotations, name, books.rules)
        known = node.locator.known(pod.spec, spec, wishes.near) or NOWHERE
        container = Container(pod, spec, wishes, pod.claims.get(name), known.localities)
    has = len(start.cpus)
    for count in range(min(refused.size.whole_cpus, has + len(books.free)), has, -1):
        try:
            offer(books, container, refused.size, count, start)
        except Refusal:
            yield 0
        else:
            yield count
    yield has


def no_such_container(books: Books, subject: str) -> UserError:
    words = set(subject.split("/"))
    alike = [c.subject for c in books.containers.values() if c.pod.spec.name in words]
    alike += [
        each.pod.subject(each.container)
        for each in census.standing_refusals(books)
        if each.pod.spec.name in words
    ]
    alike = [each for each in dict.fromkeys(alike) if each != subject][:_SUGGESTED]
    hint = (
        f"did you mean {' or '.join(alike)}?" if alike else "`nri-cpuset status --all` lists them"
    )
    return UserError(printable(f"no container {subject[:300]} runs on this node; {hint}"))
