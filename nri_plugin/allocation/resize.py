"""Resizes, in two phases: we accept one, and hold old and new until the runtime confirms it."""

from __future__ import annotations

from itertools import islice

from nri_plugin.allocation.bookings import follow_limit
from nri_plugin.allocation.books import Books, Overwrite
from nri_plugin.allocation.eligibility import wanted_cpus, why_shared
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.notice import keep_after_notice, withdraw_notice
from nri_plugin.allocation.offers import accept, note_refusal, offer, use_hints
from nri_plugin.allocation.pod_level import keep_quota, may_exceed_share, measure_total, note_size
from nri_plugin.allocation.question import Offer
from nri_plugin.allocation.reconcile import catch_up, reconcile_size, take_back_guesses
from nri_plugin.allocation.settings import UNLIMITED, Setting, cpuset_for
from nri_plugin.allocation.state import REST_OF_POD, Claim, Container, Pending, Sizing, SpecState
from nri_plugin.allocation.workload import ContainerSpec, DeviceHints, ResizeRequest, Size
from nri_plugin.placement import refusals
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def request(
    books: Books, container: Container, asked: ResizeRequest, hints: DeviceHints
) -> Setting:
    """Return what to lay over kubelet's new resources, or raise a Refusal."""
    pod, spec, claim = container.pod, container.spec, container.claim
    settle(books, container, asked.reported)
    # Whoever else names a cpuset gets it overwritten with the right one.
    spec.cpus = spec.cpus or asked.cpus
    if claim is None:
        books.set_spec_state(container, SpecState.AGREES)
        return Setting(books.rules.machine.online if spec.cpus else EMPTY)
    # kubelet puts the pod's quota back whenever it tries a resize.
    books.note_overwrite(pod, Overwrite(pod.spec.cgroup, only_quota=True))
    pod.restores_quota = False
    size = _size_asked(books, container, asked)
    if asked.bare and size.millicpus and not spec.bare:
        spec.bare = True  # Whatever comes of the resize, this shows that its size is inherited.
        take_back_guesses(books, pod, pod.containers.values())
    try:
        use_hints(books, container, hints)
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
    pending = Pending(grant, size, named, books.probe.now(), made.why, asked.bare)
    accept(books, container, made, pending)
    return Setting(named, grant.mems, quota)


def _size_asked(books: Books, container: Container, asked: ResizeRequest) -> Size:
    """Return the size after the resize, also where it has no shares to tell it."""
    pod, before, size = container.pod, container.spec.size, asked.applied_to(container.spec.size)
    if not asked.bare:
        return size
    if not before.millicpus:
        return size._replace(millicpus=0)  # Its request is too small for shares, and stays so.
    if size.millicpus:
        return size
    # kubelet sends no CPU limits. A change of memory comes by itself, and a growth is in the
    # pod's cgroup by now. A shrink gets there later, and is left to the self-check.
    if size.memory != before.memory:
        return size._replace(millicpus=before.millicpus)
    showed_total = before.millicpus == pod.millicpus or container.spec.bare
    if showed_total and measure_total(books, pod):
        return size._replace(millicpus=pod.millicpus)
    return size


def _offer(books: Books, container: Container, claim: Claim, size: Size) -> Offer:
    owned, before = len(claim.grant.cpus), container.spec.size
    same = (size.millicpus, size.bursts) == (before.millicpus, before.bursts)
    count = owned if same else wanted_cpus(container, size)
    may_move = count > owned and not container.pod_options.retain
    if size.whole_cpus >= owned and not (size.bursts or may_move):
        withdraw_notice(books, container)
    if count < len(claim.keep):
        # Here, to spare each of kubelet's retries a scan of the container's threads.
        reusable = CpuSet.of(islice(claim.keep, count))
        raise refusals.must_keep(claim.keep.mask, count, len(claim.keep), reusable.mask)
    if count == owned and not (size.memory != before.memory and container.policy.static_memory):
        return Offer(claim.grant, claim.why)
    keep = keep_after_notice(books, container, size, count, claim.keep)
    # What pod scope keeps for the rest of its pod is its own pod's to use.
    rest = container.pod.claims.get(REST_OF_POD)
    borrowing = [rest] if rest and not rest.planned else []
    return offer(books, container, size, count, claim.grant, keep=keep, borrowing=borrowing)


def confirm(books: Books, container: Container, reported: ContainerSpec) -> None:
    """Enter an update that the runtime has applied. `reported` is the container's spec now."""
    spec, claim = container.spec, container.claim
    books.note_overwrite(container.pod, Overwrite(spec.cgroup))
    if claim and claim.pending:
        _complete(books, container, claim, claim.pending)
    else:
        # We had given up on this resize, or never heard of it.
        size = reported.size.holding(container.grant.cpus)
        if reported.bare and not (size.millicpus and spec.size.millicpus):
            size = size._replace(millicpus=spec.size.millicpus)
        resized = (size.millicpus, size.bursts) != (spec.size.millicpus, spec.size.bursts)
        spec.size, spec.cpus, spec.bare = size, reported.cpus, reported.bare
        if claim and resized:
            _follow_in_pod(books, container, claim)
            reconcile_size(books, container, Cause.MISSED)
        if claim and claim.grant.cpus and spec.cpus != claim.grant.active:
            books.outdate_spec(container)
        follow_limit(books, container)
    catch_up(books)


def _complete(books: Books, container: Container, claim: Claim, pending: Pending) -> None:
    spec, before, (grant, size, named, _, why, bare) = container.spec, claim.grant, pending
    books.assign(container.pod, claim, container, grant)
    earned = 0 if why_shared(container, size) else size.whole_cpus
    if size.millicpus != spec.size.millicpus and len(grant.cpus) == earned:
        books.set_waiting(container, None)
    spec.size, spec.cpus, spec.mems = size, named, grant.mems or spec.mems
    spec.bare, claim.why = bare and bool(size.millicpus), why
    _follow_in_pod(books, container, claim)
    follow_limit(books, container)
    books.review(container)
    if container in books.outdated and (not grant.cpus or named == grant.active):
        books.set_spec_state(container, SpecState.OVERRIDDEN)
    if grant.cpus != before.cpus:
        claim.notice = None
        kind = Kind.GROWN if len(grant.cpus) > len(before.cpus) else Kind.SHRUNK
        message = f"was on {before.active or 'the shared pool'}"
        books.report(kind, Cause.RESIZED, container.ref, message, grant.active, why)


def _follow_in_pod(books: Books, container: Container, claim: Claim) -> None:
    """Draw from a container's new size what it says about its pod."""
    pod, spec = container.pod, container.spec
    changed = spec.size.millicpus != claim.millicpus
    got_own_size = changed and claim.sizing is not Sizing.OWN and not spec.bare
    if got_own_size:
        claim.sizing, claim.millicpus = Sizing.OWN, spec.size.millicpus
    note_size(books, pod, claim, spec)
    if changed:
        take_back_guesses(books, pod, pod.containers.values())
    if got_own_size:
        reconcile_size(books, container, Cause.POD_LEVEL)
    if may_exceed_share(container):
        keep_quota(books, pod)


def settle(books: Books, container: Container, reported: Size | None = None) -> None:
    """Decide any unconfirmed resize by the container's cgroup, or else by its `reported` size."""
    claim = container.claim
    if not (claim and claim.pending):
        return
    found, pending = books.probe.cpuset_of(container.spec), claim.pending
    applied = found == pending.named and found != container.spec.cpus
    if container.overridden or pending.named == container.spec.cpus:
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
        subject = container.ref
        books.report(Kind.RESIZE_ABANDONED, Cause.UNCONFIRMED, subject, message, claim.grant.active)
    if found is not None and found != container.spec.cpus and pending.named:
        # The spec may have our cpuset after all, so assume that it needs the old one back.
        container.spec.cpus = pending.named
        books.outdate_spec(container)
    books.assign(container.pod, claim, container, claim.grant)
