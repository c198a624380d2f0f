"""Must-keep sets: the CPUs that no shrink may take from a container."""

from __future__ import annotations

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.state import Container
from nri_plugin.placement import refusals
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def set_keep(books: Books, container: Container, cpus: CpuSet) -> None:
    """Set the container's must-keep set, or raise a Refusal. The empty set clears it."""
    claim = container.claim
    reusable = claim.grant.cpus & claim.target.cpus if claim else EMPTY
    if not cpus <= reusable:
        remark = "" if reusable else " (it runs in the shared pool)"
        advice = "a container can keep only CPUs that it holds"
        raise refusals.not_reusable(cpus, reusable, remark, advice)
    if claim:
        claim.keep = cpus
        books.touch(container.pod)
        message = f"must keep {cpus}" if cpus else "cleared"
        books.report(Kind.KEEP_SET, Cause.REQUESTED, container.ref, message, claim.grant.active)
