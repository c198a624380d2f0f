"""Notice that CPUs will be taken: announce the coming ones, and refuse until the delay is over."""

from __future__ import annotations

from datetime import UTC, datetime

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.offers import offer
from nri_plugin.allocation.room import held_for_others, leaves_pool
from nri_plugin.allocation.state import Claim, Container, Notice, Sizing
from nri_plugin.allocation.workload import Size
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.topology.cpuset import CpuSet

SILENCE_S = 10.0
"""kubelet repeats a refused resize every second or two, and says nothing when it is reverted."""
_LONGEST_SILENCE_S = 300.0


def keep_after_notice(
    books: Books, container: Container, size: Size, count: int, keep: CpuSet
) -> CpuSet:
    """Return the CPUs that a change to `count` has to keep. Raises a Refusal during its notice."""
    claim, delay = container.claim, container.pod_options.notice_s
    may_move = not container.pod_options.retain
    if not (delay and claim and (count < len(claim.grant.cpus) or may_move)):
        return keep
    if claim.sizing is not Sizing.OWN:
        return keep  # They were given on a wrong guess, and would take the pod over its total.
    now, notice, active = books.probe.now(), claim.notice, claim.grant.active
    shown = books.probe.wall_time() + delay
    standing = notice and len(notice.coming.cpus) == count and keep <= notice.coming.cpus
    standing = standing and notice and _can_have(books, claim, notice.coming.cpus)
    if notice and standing and not notice.withdrawn:
        notice = notice._replace(asked=now, deadline=min(notice.deadline, now + delay))
        if books.probe.announced_cpus(container) not in (None, notice.coming.active):
            # Its file could not be written, so the container has had no notice yet.
            notice = notice._replace(deadline=now + delay, shown_deadline=shown)
    else:
        coming = offer(books, container, size, count, claim.grant, keep=keep).grant
        if claim.grant.cpus <= coming.cpus:
            withdraw_notice(books, container)
            return keep
        # A kubelet that asks less often than we wait would otherwise never get its shrink.
        gap = now - notice.asked if notice and standing else 0
        patience = min(max(SILENCE_S, 2 * gap), _LONGEST_SILENCE_S)
        notice = Notice(coming, now + delay, shown, now, patience)
        message = f"{active} will become {coming.active or 'the shared pool'}"
        books.report(Kind.NOTICE_GIVEN, Cause.RESIZED, container.ref, message, active)
    claim.notice = notice._replace(millicpus=size.millicpus)
    books.touch(container.pod)
    if now < notice.deadline:
        until = datetime.fromtimestamp(notice.shown_deadline, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        change = "shrink" if notice.coming.cpus <= claim.grant.cpus else "move"
        raise Refusal(
            Reason.NOTICE,
            f"the {change} from {active} to {notice.coming.active or 'the shared pool'} "
            f"is put off until {until}, to give the container {delay:g}s of notice",
            "kubelet will try again",
        )
    return notice.coming.cpus


def _can_have(books: Books, claim: Claim, cpus: CpuSet) -> bool:
    """Whether the CPUs that a container is to move to are still to be had. Nothing holds them."""
    added, left = cpus - claim.grant.cpus, books.free - held_for_others(books, [claim], firm=True)
    return not added or (added <= left and leaves_pool(books, claim, added))


def withdraw_notice(books: Books, container: Container) -> None:
    claim = container.claim
    if claim and (notice := claim.live_notice):
        claim.notice = notice._replace(withdrawn=True)
        books.touch(container.pod)
        books.report(Kind.NOTICE_WITHDRAWN, Cause.REVERTED, container.ref, "", claim.grant.active)
