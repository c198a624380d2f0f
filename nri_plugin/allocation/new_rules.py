"""Applies a changed machine or config to running containers. Only a lost CPU moves anything."""

from __future__ import annotations

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.reconcile import read_options, reconcile_all
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Claim, Container, Grant, Obstacle
from nri_plugin.placement.request import Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def follow_ancestors(books: Books) -> None:
    """Follow a cpuset above all pods, as if the CPUs outside it were offline."""
    if (allowed := books.probe.cpus_above(books.roots)) != books.allowed:
        books.allowed = allowed
        change_rules(books, books.rules)


def change_rules(books: Books, rules: Rules) -> None:
    added = rules.machine.online - books.rules.machine.online
    books.set_rules(rules)
    books.take_from_holds(books.held - books.usable)
    for pod in books.pods.values():
        books.touch(pod)
    # Those that wait already keep their turn.
    causes = dict.fromkeys(books.waiting, Cause.ROOM)
    for container in books.containers.values():
        spec, claim = container.spec, container.claim
        read_options(books, container)
        container.fault = ""
        books.review(container)
        if claim and not claim.cpus <= books.usable:
            _drop_offline_cpus(books, container, claim)
            causes[container] = Cause.OFFLINE
            continue
        if claim:
            causes.setdefault(container, Cause.ROOM)
        if spec.cpus and not container.grant.cpus and added and container.pod.spec.cgroup:
            books.outdate_spec(container)  # Its cpuset of all CPUs lacks the new ones.
    can_wait = {container for container, cause in causes.items() if cause is Cause.ROOM}
    reconcile_all(books, causes, can_wait)


def _drop_offline_cpus(books: Books, container: Container, claim: Claim) -> None:
    online = books.usable
    obstacle = Obstacle(Reason.NOT_ENOUGH_CPUS, f"CPUs {claim.cpus - online} can no longer be used")
    pending = claim.pending and claim.pending._replace(grant=_within(claim.target, online))
    books.assign(container.pod, claim, container, _within(claim.grant, online), pending)
    claim.notice = None
    books.outdate_spec(container)
    books.set_waiting(container, obstacle)


def _within(grant: Grant, online: CpuSet) -> Grant:
    return grant.with_cpus(grant.cpus & online if grant.active & online else EMPTY)
