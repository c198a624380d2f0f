"""Acts on what the runtime has left unsaid: exits, and resizes that were never confirmed."""

from __future__ import annotations

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.bookings import follow_limits
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.last_boot import give_up_waiting
from nri_plugin.allocation.new_rules import follow_ancestors
from nri_plugin.allocation.notice import withdraw_notice
from nri_plugin.allocation.pod_level import (
    beyond_total,
    keep_quota,
    left_behind,
    measure_total,
    note_size,
)
from nri_plugin.allocation.pod_scope import release_rest
from nri_plugin.allocation.reconcile import reconcile_size, take_back_guesses
from nri_plugin.allocation.resize import settle
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.workload import Qos

UNCONFIRMED_S = 30.0


def catch_node_changes(books: Books) -> None:
    """Act on what concerns no pod that is there."""
    books.find_roots()
    follow_ancestors(books)
    give_up_waiting(books)


def may_have_missed_events(books: Books, pod: Pod) -> bool:
    """Whether a step is worth taking. Of a pod without claims, only its end matters."""
    return pod.spec.qos is Qos.GUARANTEED or _has_ended(books, pod)


def catch_missed_events(books: Books, pod: Pod) -> None:
    spec, probe = pod.spec, books.probe
    if _has_ended(books, pod):
        lifecycle.stop_sandbox(books, spec.uid, spec.sandbox)
    elif spec.qos is Qos.GUARANTEED:
        _expire(books, pod)
        _follow_unseen_resize(books, pod)
        if left_behind(books, pod) or beyond_total(books, pod, pod.containers.values()):
            take_back_guesses(books, pod, pod.containers.values())
        keep_quota(books, pod)  # kubelet can change the total without updating any container.
        for container in list(pod.containers.values()):
            if probe.has_exited(container):
                lifecycle.stop(books, container.spec.id)
        follow_limits(books, pod)


def _has_ended(books: Books, pod: Pod) -> bool:
    cgroup = pod.spec.cgroup
    listed_though_stopped = pod.maybe_stopped and cgroup and not books.probe.exists(cgroup)
    return bool(listed_though_stopped) or books.probe.has_vanished(pod)


def _follow_unseen_resize(books: Books, pod: Pod) -> None:
    """Resize the containers that inherit the pod's total, where kubelet sends no CPU limits."""
    bare = [] if pod.spec.total.quota else [c for c in pod.containers.values() if c.spec.bare]
    for container in bare if bare and measure_total(books, pod) else ():
        spec, claim = container.spec, container.claim
        if claim and not claim.pending and spec.size.millicpus != pod.millicpus:
            spec.size = spec.size._replace(millicpus=pod.millicpus)
            note_size(books, pod, claim, spec)
            books.touch(pod)
            reconcile_size(books, container, Cause.MISSED)


def _expire(books: Books, pod: Pod) -> None:
    """Settle the resizes, notices and refusals that have gone unanswered for too long."""
    now = books.probe.now()
    for claim in pod.claims.values():
        if claim.container and claim.pending and now - claim.pending.since >= UNCONFIRMED_S:
            settle(books, claim.container)
        overdue = claim.notice and now - claim.notice.asked >= claim.notice.patience
        if claim.container and overdue and not claim.pending:
            withdraw_notice(books, claim.container)
    if now >= pod.holds_until:
        release_rest(books, pod)
    for name, refused in list(pod.refused.items()):
        if refused.resize and now - refused.last >= UNCONFIRMED_S:
            del pod.refused[name]
