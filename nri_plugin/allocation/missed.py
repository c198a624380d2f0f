"""Acts on what the runtime has left unsaid: exits, and resizes that were never confirmed."""

from __future__ import annotations

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.notice import withdraw_notice
from nri_plugin.allocation.resize import settle
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.workload import Qos

UNCONFIRMED_S = 30.0


def may_have_missed_events(books: Books, pod: Pod) -> bool:
    """Whether a step is worth taking. Of a pod without claims, only its end matters."""
    return pod.spec.qos is Qos.GUARANTEED or _has_ended(books, pod)


def catch_missed_events(books: Books, pod: Pod) -> None:
    spec, probe = pod.spec, books.probe
    if _has_ended(books, pod):
        lifecycle.stop_sandbox(books, spec.uid, spec.sandbox)
    elif spec.qos is Qos.GUARANTEED:
        _expire(books, pod)
        for container in list(pod.containers.values()):
            if probe.has_exited(container):
                lifecycle.stop(books, container.spec.id)


def _has_ended(books: Books, pod: Pod) -> bool:
    cgroup = pod.spec.cgroup
    listed_though_stopped = pod.maybe_stopped and cgroup and not books.probe.exists(cgroup)
    return bool(listed_though_stopped) or books.probe.has_vanished(pod)


def _expire(books: Books, pod: Pod) -> None:
    """Settle the resizes, notices and refusals that have gone unanswered for too long."""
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
