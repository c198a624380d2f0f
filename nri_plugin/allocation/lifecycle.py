"""Pods and containers coming and going. Every step may be told late, twice or never."""

from __future__ import annotations

from collections.abc import Sequence

from nri_plugin.allocation.annotations import Exclusive, read_pod_options
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.offers import (
    Offer,
    accept,
    admit_without_hints,
    inherits_pod_total,
    note_refusal,
    offer,
    wanted_cpus,
)
from nri_plugin.allocation.reconcile import catch_up, mark_short
from nri_plugin.allocation.resize import settle
from nri_plugin.allocation.settings import Setting, write_spec
from nri_plugin.allocation.state import NO_GRANT, Claim, Container, Pod
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    DeviceHints,
    Phase,
    PodSpec,
    Qos,
    Seen,
)
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY


def create(
    books: Books, pod_spec: PodSpec, spec: ContainerSpec, hints: DeviceHints = NO_HINTS
) -> Setting:
    """Return what goes into the new container's spec, or raise a Refusal."""
    pod = books.pod_for(pod_spec)
    if pod.containers:
        retire_predecessors(books, pod, spec)
    try:
        pod_options = read_pod_options(pod_spec.annotations, spec.name, books.rules)
        container = Container(pod, spec, pod_options, localities=hints.localities)
        if pod_spec.qos is Qos.GUARANTEED:
            _admit(books, container, hints.unknown)
        else:
            wanted_cpus(container, spec.size)
    except Refusal as refusal:
        note_refusal(books, pod, spec.name, spec.size, refusal, resize=False)
        raise
    pod.refused.pop(spec.name, None)
    pod.containers[spec.name] = books.containers[spec.id] = container
    if container.grant is NO_GRANT and not spec.cpus:
        return Setting()
    return write_spec(books, container)


def retire_predecessors(books: Books, pod: Pod, spec: ContainerSpec) -> None:
    """Stop its namesake, and any neighbour that has exited: those stops may be on their way."""
    for other in list(pod.containers.values()):
        if other.spec.name == spec.name or (other.claim and books.probe.has_exited(other.spec)):
            _release(books, other)


def finished_inits(pod: Pod, spec: ContainerSpec) -> list[Claim]:
    """A pod that moves on to a container it has not run before has finished with its holds."""
    if not spec.size.millicpus or spec.name in pod.claims:
        return []
    return [claim for claim in pod.claims.values() if not claim.container]


def _admit(books: Books, container: Container, unknown: str) -> None:
    pod, spec = container.pod, container.spec
    hold = pod.claims.get(spec.name)
    ending = finished_inits(pod, spec) if pod.claims else []
    claim = container.claim = hold or Claim(spec.name)
    container.successor = hold is not None
    if not hold and pod.containers:
        claim.pod_level = inherits_pod_total(container)
    shortfall = None
    try:
        count = wanted_cpus(container, spec.size)
        if unknown and count:
            admit_without_hints(books, container, unknown)
        if hold:
            made = _offer_to_successor(books, container, hold, count)
        else:
            made = offer(books, container, spec.size, count, ending=ending)
    except Refusal as refusal:
        # kubelet recreates a crashed container at a size that we refused. It ran before, so let it.
        if not (hold and _can_return_to(books, container, hold)):
            raise
        made, shortfall = Offer(hold.grant, hold.why), refusal
    for finished in ending:
        books.drop(pod, finished)
    if hold and not hold.keep <= made.grant.cpus:
        hold.keep = EMPTY
    accept(books, container, made)
    if made.grant.cpus:
        cause = Cause.RESTARTED if hold else Cause.CREATED
        books.report(Kind.ALLOCATED, cause, container.subject, "", made.grant.active, made.why)
    if shortfall and len(made.grant.cpus) * 1000 != spec.size.millicpus:
        mark_short(books, container, shortfall)
    elif claim.pod_level and spec.size.whole_cpus:
        container.problem = "runs shared: with pod-level resources, a neighbour has the pod's CPUs"
        books.report(Kind.DEGRADED, Cause.POD_LEVEL, container.subject, container.problem)


def _offer_to_successor(books: Books, container: Container, hold: Claim, count: int) -> Offer:
    size = container.spec.size
    if _is_whole(books, hold):
        return offer(books, container, size, count, hold.grant)
    rest = hold.grant.cpus & books.grantable
    try:
        start = hold.grant.with_cpus(rest if books.shareable - books.taken - rest else EMPTY)
        return offer(books, container, size, count, start._replace(mems=EMPTY))
    except Refusal:
        return offer(books, container, size, count)


def _is_whole(books: Books, hold: Claim) -> bool:
    cpus = hold.grant.cpus
    return (
        not hold.broken and cpus <= books.grantable and bool(books.shareable - books.taken - cpus)
    )


def _can_return_to(books: Books, container: Container, hold: Claim) -> bool:
    may_share = container.pod_options.exclusive is not Exclusive.REQUIRED
    return _is_whole(books, hold) and (bool(hold.grant.cpus) or may_share)


def advance(books: Books, container: Container, phase: Phase) -> None:
    """It is about to start, or has started."""
    if container.spec.phase is not Phase.RUNNING:
        container.spec.phase = phase
    if container.resend and phase is Phase.RUNNING:
        books.stale[container.spec.id] = container


def stop(books: Books, container_id: str) -> None:
    container = books.containers.get(container_id)
    if container is None:
        return
    later = _moved_on_to(container)
    _release(books, container)
    if container.claim and later:
        books.drop(container.pod, container.claim)
        for successor in later:
            if successor.claim and successor.claim.pod_level:
                successor.claim.pod_level = False
                books.waiting[successor.spec.id] = successor
    catch_up(books)


def _moved_on_to(container: Container) -> Sequence[Container]:
    """The containers that show it to have been an init container, whose exit we did not see."""
    live = list(container.pod.containers.values())
    unseen = container.spec.seen is not Seen.POPULATED
    return [
        other
        for other in live[live.index(container) + 1 :]
        if other.claim and other.spec.size.millicpus and not other.successor
        if other.spec.phase is Phase.CREATED or (unseen and other.claim.pod_level)
    ]


def _release(books: Books, container: Container) -> None:
    pod, spec, claim = container.pod, container.spec, container.claim
    if claim:
        settle(books, container)
        claim.notice = None
        books.assign(pod, claim, None, claim.grant)
        if claim.grant.cpus:
            books.report(Kind.RELEASED, Cause.STOPPED, container.subject, "", claim.grant.cpus)
    del pod.containers[spec.name], books.containers[spec.id]
    pod.refused.pop(spec.name, None)
    books.remember_end(spec.id)
    books.waiting.pop(spec.id, None)
    books.stale.pop(spec.id, None)


def stop_sandbox(books: Books, uid: str, sandbox: str) -> None:
    """A pod can outlive a sandbox, so an earlier one takes only its own containers with it."""
    pod = books.pods.get(uid)
    if pod is None:
        return
    books.remember_end(sandbox)
    last = sandbox == pod.spec.sandbox
    for container in list(pod.containers.values()):
        if last or container.spec.sandbox == sandbox:
            _release(books, container)
    if last:
        for claim in list(pod.claims.values()):
            books.drop(pod, claim)
        if pod.hugepages:
            books.book_hugepages(pod, {})
        books.touch(pod)
        del books.pods[uid]
    catch_up(books)
