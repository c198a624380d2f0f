"""A changed machine or config, under running containers. Only a lost CPU moves anything."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.annotations import read_pod_options
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.reconcile import catch_up, override_spec, reconcile_size
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Container, Grant
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_ON_RESERVED = "stays on reserved CPUs"


def change_rules(books: Books, rules: Rules) -> None:
    before, online = books.rules.machine.online, rules.machine.online
    books.set_rules(rules)
    books.take_from_holds(before - online)
    for pod in books.pods.values():
        books.touch(pod)
    lost_a_cpu = []
    for container in books.containers.values():
        pod, spec, claim = container.pod, container.spec, container.claim
        with suppress(Refusal):  # It keeps the wishes it was admitted with.
            container.pod_options = read_pod_options(pod.spec.annotations, spec.name, rules)
        if claim and not claim.cpus <= online:
            pending = claim.pending and claim.pending._replace(grant=_online(claim.target, online))
            books.assign(pod, claim, container, _online(claim.grant, online), pending)
            claim.notice = None
            override_spec(books, container)
            lost_a_cpu.append(container)
        elif spec.cpus and not container.grant.cpus and online - before and pod.spec.cgroup:
            books.stale[spec.id] = container  # Its cpuset of every CPU no longer is one.
        report_reserved(books, container)
    for container in lost_a_cpu:
        if container.claim and container.claim.pending:
            books.waiting[container.spec.id] = container
        else:
            reconcile_size(books, container, Cause.OFFLINE)
    catch_up(books)


def _online(grant: Grant, online: CpuSet) -> Grant:
    return grant.with_cpus(grant.cpus & online if grant.active & online else EMPTY)


def report_reserved(books: Books, container: Container) -> None:
    """Call after anything that could leave it on a CPU that is reserved, or no longer is."""
    reserved = container.grant.cpus & books.rules.reserved
    problem = f"{_ON_RESERVED} {reserved}" if reserved else ""
    if container.problem != problem and (reserved or container.problem.startswith(_ON_RESERVED)):
        container.problem = problem
        if reserved:
            cpus = container.grant.active
            books.report(Kind.DEGRADED, Cause.RESERVED, container.subject, problem, cpus)
