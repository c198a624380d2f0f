"""Resizes, in two phases: we accept one, and hold old and new until the runtime confirms it."""

from __future__ import annotations

from itertools import islice

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.notice import keep_after_notice, withdraw_notice
from nri_plugin.allocation.offers import (
    Offer,
    accept,
    admit_without_hints,
    note_refusal,
    offer,
    wanted_cpus,
)
from nri_plugin.allocation.reconcile import catch_up, mark_at_size, override_spec, reconcile_size
from nri_plugin.allocation.settings import UNLIMITED, Setting, cpuset_for
from nri_plugin.allocation.state import Claim, Container, Pending, Pod
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec, DeviceHints, Size
from nri_plugin.placement import refusals
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet

UNCONFIRMED_S = 30.0


def request(
    books: Books, container: Container, size: Size, hints: DeviceHints = NO_HINTS
) -> Setting:
    """Return what to lay over kubelet's new resources, or raise a Refusal."""
    pod, spec, claim = container.pod, container.spec, container.claim
    if claim is None:
        books.stale.pop(spec.id, None)
        return Setting(books.rules.machine.online if spec.cpus else EMPTY)
    settle(books, container)
    books.touch(pod, save=False)
    try:
        container.localities = hints.localities or container.localities
        if hints.unknown:
            admit_without_hints(books, container, hints.unknown)
        made = _offer(books, container, claim, size)
    except Refusal as refusal:
        note_refusal(books, pod, spec.name, size, refusal, resize=True)
        raise
    pod.refused.pop(spec.name, None)
    grant, quota = made.grant, 0
    if grant.cpus and size.millicpus == spec.size.millicpus and not spec.size.quota:
        # The pod's status needs to see a quota only when the limit changes.
        quota, size = UNLIMITED, size._replace(quota=0)
    needs_cpuset = grant.cpus or spec.cpus or claim.grant.cpus
    named = cpuset_for(books, container, grant) if needs_cpuset else EMPTY
    accept(books, container, made, Pending(grant, size, named, books.probe.now(), made.why))
    return Setting(named, grant.mems, quota)


def _offer(books: Books, container: Container, claim: Claim, size: Size) -> Offer:
    held, before = len(claim.grant.cpus), container.spec.size
    count = held if size.millicpus == before.millicpus else wanted_cpus(container, size)
    if size.whole_cpus >= held:
        withdraw_notice(books, container)
    if count < len(claim.keep):
        # Here, to spare each of kubelet's retries a scan of the container's threads.
        reusable = CpuSet.of(islice(claim.keep, count))
        raise refusals.must_keep(claim.keep.mask, count, len(claim.keep), reusable.mask)
    if count == held and not (
        size.memory != before.memory and container.pod_options.policy.static_memory
    ):
        return Offer(claim.grant, claim.why)
    keep = keep_after_notice(books, container, size, count, claim.keep)
    return offer(books, container, size, count, claim.grant, keep=keep)


def confirm(books: Books, container: Container, reported: ContainerSpec) -> None:
    """The runtime has applied an update, and `reported` is its spec now."""
    spec, claim = container.spec, container.claim
    if claim and claim.pending:
        _complete(books, container, claim, claim.pending)
    else:
        # We had given up on this resize, or never heard of it.
        size = reported.size.holding(container.grant.cpus)
        resized = size.millicpus != spec.size.millicpus
        spec.size, spec.cpus = size, reported.cpus
        books.touch(container.pod)
        if claim and resized:
            reconcile_size(books, container, Cause.MISSED)
        if claim and claim.grant.cpus and spec.cpus != claim.grant.active:
            override_spec(books, container)
    catch_up(books)


def _complete(books: Books, container: Container, claim: Claim, pending: Pending) -> None:
    spec, before, (grant, size, named, _, why) = container.spec, claim.grant, pending
    books.assign(container.pod, claim, container, grant)
    if size.millicpus != spec.size.millicpus and len(grant.cpus) in (size.whole_cpus, 0):
        mark_at_size(books, container)
    spec.size, spec.cpus, spec.mems = size, named, grant.mems or spec.mems
    claim.why = why
    if not grant.cpus or named == grant.active:
        books.stale.pop(spec.id, None)
    if grant.cpus != before.cpus:
        claim.notice = None
        kind = Kind.GROWN if len(grant.cpus) > len(before.cpus) else Kind.SHRUNK
        message = f"was on {before.active or 'the shared pool'}"
        books.report(kind, Cause.RESIZED, container.subject, message, grant.active, why)


def settle(books: Books, container: Container, reported: Size | None = None) -> None:
    """Decide any unconfirmed resize by the container's cgroup, or else by its `reported` size."""
    claim = container.claim
    if not (claim and claim.pending):
        return
    found, pending = books.probe.cpuset_of(container.spec), claim.pending
    applied = found == pending.named and found != container.spec.cpus
    if container.confined or pending.named == container.spec.cpus:
        # Its cpuset may be our own doing, or no different. Its quota can only be the runtime's.
        applied = books.probe.quota_of(container.spec) == pending.size.quota > 0
    if found is None and reported:
        applied = (reported.millicpus, reported.memory) == (
            pending.size.millicpus,
            pending.size.memory,
        )
    if applied:
        _complete(books, container, claim, pending)
        return
    if claim.target.cpus != claim.grant.cpus:
        message = "the runtime did not apply it"
        subject = container.subject
        books.report(Kind.RESIZE_ABANDONED, Cause.UNCONFIRMED, subject, message, claim.grant.active)
    if found is not None and found != container.spec.cpus and pending.named:
        container.spec.cpus = pending.named  # It may be, so it has to be overwritten.
        override_spec(books, container)
    books.assign(container.pod, claim, container, claim.grant)


def expire(books: Books, pod: Pod) -> None:
    """Act on whatever has gone unanswered for too long."""
    now = books.probe.now()
    for claim in pod.claims.values():
        if claim.container and claim.pending and abs(now - claim.pending.since) >= UNCONFIRMED_S:
            settle(books, claim.container)
        overdue = claim.notice and now - claim.notice.asked >= claim.notice.patience
        if claim.container and overdue and not claim.pending:
            withdraw_notice(books, claim.container)
    for name, refused in list(pod.refused.items()):
        if refused.resize and now - refused.last >= UNCONFIRMED_S:
            del pod.refused[name]


def set_keep(books: Books, container: Container, cpus: CpuSet) -> None:
    """Name the CPUs that no shrink may take. The empty set clears them."""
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
        books.report(Kind.KEEP_SET, Cause.REQUESTED, container.subject, message, claim.grant.active)
