"""Pods and containers coming and going. Every step may be told late, twice or never."""

from __future__ import annotations

from nri_plugin.allocation import inits, pod_level, shaping
from nri_plugin.allocation.bookings import follow_limit, neighbours_giving_way
from nri_plugin.allocation.books import Books, Overwrite
from nri_plugin.allocation.container_options import read_pod_options
from nri_plugin.allocation.eligibility import wanted_cpus
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.last_boot import stop_expecting, welcome_back
from nri_plugin.allocation.offers import accept, note_refusal, use_hints
from nri_plugin.allocation.pod_scope import set_aside_rest
from nri_plugin.allocation.question import Offer
from nri_plugin.allocation.reconcile import catch_up, reconcile_size, take_back_guesses
from nri_plugin.allocation.resize import settle
from nri_plugin.allocation.settings import Setting, write_spec
from nri_plugin.allocation.shape import PodShape, Role
from nri_plugin.allocation.state import (
    NO_GRANT,
    REST_OF_POD,
    Claim,
    Container,
    Obstacle,
    Pod,
    Sizing,
    SpecState,
)
from nri_plugin.allocation.successors import (
    offer_despite_refusal,
    offer_to_newcomer,
    offer_to_successor,
)
from nri_plugin.allocation.workload import ContainerSpec, DeviceHints, Phase, PodSpec, Qos
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY

_NEIGHBOURS_CHECKED = 16
"""How many of a pod's latest containers a creation looks at. An init container is the last."""


def run_sandbox(books: Books, spec: PodSpec) -> None:
    books.probe.record_cgroups(books.pod_for(spec))


def create(
    books: Books, pod_spec: PodSpec, spec: ContainerSpec, hints: DeviceHints, shape: PodShape | None
) -> Setting:
    """Return what goes into the new container's spec, or raise a Refusal."""
    pod = books.pod_for(pod_spec)
    welcome_back(books, pod)
    if shape and pod_spec.qos is Qos.GUARANTEED:
        shaping.take_shape(books, pod, shape)
        inits.end_known_inits(books, pod)  # They may have stopped before the shape came.
    returning = spec.name in pod.inits
    make_way(books, pod, spec)
    if pod.claims:
        inits.note_unseen_init(pod, spec)
    try:
        annotations, namespace = pod_spec.annotations, pod_spec.namespace
        options = read_pod_options(annotations, spec.name, books.rules, namespace=namespace)
        container = Container(pod, spec, options)
        if pod_spec.qos is Qos.GUARANTEED:
            _grant(books, container, hints, returning=returning)
        else:
            wanted_cpus(container, spec.size)
    except Refusal as refusal:
        note_refusal(books, pod, spec.name, spec.size, refusal, resize=False)
        raise
    books.enter(container)
    if pod_level.may_exceed_share(container):
        pod_level.keep_quota(books, pod)
    if container.grant is NO_GRANT and not spec.cpus:
        return Setting()
    return write_spec(books, container)


def make_way(books: Books, pod: Pod, spec: ContainerSpec) -> None:
    """Bring a pod up to date before a container joins it: stops can be late, or lost."""
    if namesake := pod.containers.get(spec.name):
        _release(books, namesake)
    for other in list(pod.containers.values())[-_NEIGHBOURS_CHECKED:]:
        surely_ended = inits.proves_end(pod, spec.name, other.spec.name)
        if other.claim and (surely_ended or books.probe.has_exited(other)):
            _release(books, other)
    inits.correct_inits(pod, spec.name)


def _grant(books: Books, container: Container, hints: DeviceHints, *, returning: bool) -> None:
    """Give a new container of a Guaranteed pod its claim, or raise a Refusal."""
    pod, spec = container.pod, container.spec
    hold, first_run = pod.claims.get(spec.name), inits.is_first_run(pod, spec)
    stopped = inits.stopped_claims(pod) if first_run or spec.name in pod.inits else []
    if not hold and (rest := _rest_without_plan(pod, spec)):
        first_run, stopped = True, [rest]
    claim = container.claim = hold or Claim(spec.name)
    container.successor = not (hold is None or hold.from_last_boot or hold.unused)
    if claim.planned and (rest := _rest_for_inits(pod, spec)):
        books.drop(pod, rest)
    _judge_size(books, container, claim, returning=returning)
    if spec.hugepages is not None and not (pod.shape or claim.planned):
        _note_own_pages(books, container, claim)
    with neighbours_giving_way(books, container):
        made, shortfall = _offer(books, container, hints, hold, stopped)
        if first_run:
            inits.finish_inits(books, pod, stopped, spec.name)
        if not claim.keep <= made.grant.cpus:
            claim.keep = EMPTY
        accept(books, container, made)
    pod_level.note_size(books, pod, claim, spec)
    if pod.shape:
        shaping.take_total(books, pod)
    if first_run:
        set_aside_rest(books, container, stopped)
    if made.grant.cpus:
        cause = Cause.RESTARTED if container.successor else Cause.CREATED
        books.report(Kind.ALLOCATED, cause, container.ref, "", made.grant.active, made.why)
    if shortfall:
        follow_limit(books, container)
    if shortfall and len(made.grant.cpus) * 1000 != spec.size.millicpus:
        books.set_waiting(container, shortfall)


def _judge_size(books: Books, container: Container, claim: Claim, *, returning: bool) -> None:
    """Decide whether a new container's size is its own, and with that its neighbours'."""
    pod, spec = container.pod, container.spec
    if container.successor and spec.size.millicpus == claim.millicpus:
        return
    if pod.shape:
        shaping.describe_claim(books, pod, claim, spec)
    elif not claim.planned:
        if pod.claims:
            pod.memory = pod_level.memory_limit(books, pod)
        doubted = container.successor and claim.sizing is not Sizing.OWN
        if doubted and pod_level.has_own_memory(container):
            claim.sizing, claim.millicpus = Sizing.OWN, 0
        unseen_limit = not container.successor and pod_level.inherits_unseen_limit(container)
        if unseen_limit or spec.bare_sidecar or pod_level.shows_refused_total(books, container):
            claim.sizing = Sizing.INHERITED
        if pod.containers:
            # One that was taken for an init container has only crashed, and a debugger has come.
            favourite = container if returning else None
            take_back_guesses(books, pod, [*pod.containers.values(), container], favourite)


def _note_own_pages(books: Books, container: Container, claim: Claim) -> None:
    """Keep the huge pages that the runtime shows at a creation, since a resize erases them."""
    pod, claim.hugepages = container.pod, container.hugepages
    unshared = (each.hugepages is not None for each in pod.containers.values())
    if claim.hugepages and pod.hugepages and all(unshared):
        books.book_hugepages(pod, {})  # They were an init container's.


def _rest_without_plan(pod: Pod, spec: ContainerSpec) -> Claim | None:
    """Return the room that pod scope kept for this container before the pod's shape came."""
    rest = pod.claims.get(REST_OF_POD)
    return (
        rest if rest and not rest.planned and pod.shape and pod.shape.container(spec.name) else None
    )


def _rest_for_inits(pod: Pod, spec: ContainerSpec) -> Claim | None:
    """Return the hold that only init containers needed, if with this container they are done."""
    own = pod.shape and pod.shape.container(spec.name)
    last = not any(c.planned for c in pod.claims.values() if c.name not in (spec.name, REST_OF_POD))
    return pod.claims.get(REST_OF_POD) if last or (own and own.role is Role.APP) else None


def _offer(
    books: Books, container: Container, hints: DeviceHints, hold: Claim | None, stopped: list[Claim]
) -> tuple[Offer, Obstacle | None]:
    """Return what the container starts on, and what keeps it from its size if anything does."""
    size = container.spec.size
    try:
        count = wanted_cpus(container, size)
        use_hints(books, container, hints if count else hints._replace(unknown=""))
        if hold:
            return offer_to_successor(books, container, hold, count), None
        return offer_to_newcomer(books, container, stopped, count), None
    except Refusal as refusal:
        if hold and not hints.refusal and (made := offer_despite_refusal(books, container, hold)):
            return made, Obstacle.of(refusal)
        raise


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
    pod, later = container.pod, inits.moved_on_to(books, container)
    _release(books, container)
    if later and (claim := pod.claims.get(container.spec.name)):
        inits.finish_inits(books, pod, [claim], later[0].spec.name)
        _judge_again(books, later)
    catch_up(books)


def _judge_again(books: Books, containers: list[Container]) -> None:
    """Reconsider containers that gave way to an init container whose exit we had not seen."""
    doubted = [each for each in containers if each.claim and each.claim.sizing is not Sizing.OWN]
    for each in doubted:
        assert each.claim
        each.claim.sizing = Sizing.OWN
    if doubted:
        pod = doubted[0].pod
        take_back_guesses(books, pod, pod.containers.values())
        for each in doubted:
            if each.claim and not each.claim.pending:
                reconcile_size(books, each, Cause.ROOM, take_held=False)


def _release(books: Books, container: Container) -> None:
    pod = container.pod
    if claim := container.claim:
        settle(books, container)
        claim.notice, claim.resized = None, False
        books.assign(pod, claim, None, claim.grant)
        if claim.grant.cpus:
            books.report(Kind.RELEASED, Cause.STOPPED, container.ref, "", claim.grant.cpus)
        inits.end_known_inits(books, pod)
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


def remove_sandbox(books: Books, uid: str, sandbox: str) -> None:
    """End a sandbox for good. kubelet removes a pod's last one only when the pod is deleted."""
    stop_sandbox(books, uid, sandbox)
    if uid not in books.pods:
        stop_expecting(books, uid)
        books.changes.deleted.append(uid)
