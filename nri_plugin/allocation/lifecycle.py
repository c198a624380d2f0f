"""Pods and containers coming and going. Every step may be told late, twice or never."""

from __future__ import annotations

from collections.abc import Sequence

from nri_plugin.allocation.annotations import Exclusive, read_pod_options
from nri_plugin.allocation.books import Books, Overwrite
from nri_plugin.allocation.eligibility import inherits_pod_total, wanted_cpus
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.offers import Offer, accept, note_refusal, offer, use_hints
from nri_plugin.allocation.reconcile import catch_up, reconcile_size
from nri_plugin.allocation.resize import settle
from nri_plugin.allocation.settings import Setting, write_spec
from nri_plugin.allocation.state import NO_GRANT, Claim, Container, Obstacle, Pod, SpecState
from nri_plugin.allocation.workload import ContainerSpec, DeviceHints, Phase, PodSpec, Qos
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY


def run_sandbox(books: Books, spec: PodSpec) -> None:
    books.probe.record_cgroups(books.pod_for(spec))


def create(books: Books, pod_spec: PodSpec, spec: ContainerSpec, hints: DeviceHints) -> Setting:
    """Return what goes into the new container's spec, or raise a Refusal."""
    pod = books.pod_for(pod_spec)
    if pod.containers:
        retire_predecessors(books, pod, spec)
    try:
        annotations, namespace = pod_spec.annotations, pod_spec.namespace
        options = read_pod_options(annotations, spec.name, books.rules, namespace=namespace)
        container = Container(pod, spec, options)
        if pod_spec.qos is Qos.GUARANTEED:
            _admit(books, container, hints)
        else:
            wanted_cpus(container, spec.size)
    except Refusal as refusal:
        note_refusal(books, pod, spec.name, spec.size, refusal, resize=False)
        raise
    books.enter(container)
    if container.grant is NO_GRANT and not spec.cpus:
        return Setting()
    return write_spec(books, container)


def retire_predecessors(books: Books, pod: Pod, spec: ContainerSpec) -> None:
    """Stop a new container's namesake, and neighbours that have exited: those stops can be late."""
    for other in list(pod.containers.values()):
        if other.spec.name == spec.name or (other.claim and books.probe.has_exited(other)):
            _release(books, other)


def finished_inits(pod: Pod, spec: ContainerSpec) -> list[Claim]:
    """Return the holds that end when the pod moves on to a container it has not run before."""
    if not spec.size.millicpus or spec.name in pod.claims:
        return []
    return [claim for claim in pod.claims.values() if not claim.container]


def _admit(books: Books, container: Container, hints: DeviceHints) -> None:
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
        use_hints(books, container, hints if count else hints._replace(unknown=""))
        if hold:
            made = _offer_to_successor(books, container, hold, count)
        else:
            made = offer(books, container, spec.size, count, ending=ending)
    except Refusal as refusal:
        # kubelet recreates a crashed container at a size that we refused. It ran before, so let it.
        if hints.refusal or not (hold and _can_return_to(books, container, hold)):
            raise
        made, shortfall = Offer(hold.grant, hold.why), Obstacle.of(refusal)
    for finished in ending:
        books.drop(pod, finished)
    if hold and not hold.keep <= made.grant.cpus:
        hold.keep = EMPTY
    accept(books, container, made)
    if made.grant.cpus:
        cause = Cause.RESTARTED if hold else Cause.CREATED
        books.report(Kind.ALLOCATED, cause, container.ref, "", made.grant.active, made.why)
    if shortfall and len(made.grant.cpus) * 1000 != spec.size.millicpus:
        books.set_waiting(container, shortfall)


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


def start(books: Books, container: Container) -> None:
    """Note that the runtime has made the container's cgroup from its spec, and will start it."""
    if container.spec.phase is Phase.CREATED:
        container.spec.phase = Phase.STARTING
    books.probe.record_cgroups(container.pod)
    books.note_overwrite(container.pod, Overwrite(container.spec.cgroup))


def started(books: Books, container: Container) -> None:
    if container.spec.phase is Phase.CREATED:
        start(books, container)  # We missed that, and so its cgroup.
    container.spec.phase = Phase.RUNNING
    if container.spec_state is SpecState.SENT_EARLY:
        books.outdate_spec(container)


def stop(books: Books, container_id: str) -> None:
    container = books.containers.get(container_id)
    if container is None:
        return
    later = _moved_on_to(books, container)
    _release(books, container)
    if container.claim and later:
        books.drop(container.pod, container.claim)
        for other in later:
            if other.claim and other.claim.pod_level:
                other.claim.pod_level = False
                reconcile_size(books, other, Cause.ROOM, take_held=False)
    catch_up(books)


def _moved_on_to(books: Books, container: Container) -> Sequence[Container]:
    """Return the containers that show this one to have been an init container."""
    live = list(container.pod.containers.values())
    unseen = not books.probe.has_seen_running(container)
    return [
        other
        for other in live[live.index(container) + 1 :]
        if other.claim and other.spec.size.millicpus and not other.successor
        if other.spec.phase is Phase.CREATED or (unseen and other.claim.pod_level)
    ]


def _release(books: Books, container: Container) -> None:
    if claim := container.claim:
        settle(books, container)
        claim.notice = None
        books.assign(container.pod, claim, None, claim.grant)
        if claim.grant.cpus:
            books.report(Kind.RELEASED, Cause.STOPPED, container.ref, "", claim.grant.cpus)
    books.remove(container)


def stop_sandbox(books: Books, uid: str, sandbox: str) -> None:
    """End a sandbox's containers, and its pod unless that has a newer sandbox."""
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
        books.remove_pod(pod)
    catch_up(books)
