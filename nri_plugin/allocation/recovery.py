"""Takes on containers that were already running: at Synchronize, or when we missed their creation.

The runtime is the truth about what runs, and at which size. Every container first gets back the
CPUs it is on; only then is anything resized or placed, so that nothing valid is ever moved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from nri_plugin.allocation.annotations import PodOptions, read_pod_options
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.lifecycle import finished_inits, retire_predecessors
from nri_plugin.allocation.new_rules import report_reserved
from nri_plugin.allocation.offers import accept, inherits_pod_total, offer
from nri_plugin.allocation.reconcile import override_spec, reconcile_size
from nri_plugin.allocation.records import ClaimRecord, PodRecord, restore_booking
from nri_plugin.allocation.settings import cpuset_for
from nri_plugin.allocation.state import NO_GRANT, Claim, Container, Grant, Pod
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec, DeviceHints, Phase, PodSpec, Qos
from nri_plugin.placement.policy import CpuOption
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def synchronize(
    books: Books,
    sandboxes: Iterable[PodSpec],
    containers: Iterable[ContainerSpec],
    records: Mapping[str, PodRecord],
    hints: Mapping[str, DeviceHints],
) -> None:
    """Fill empty books from the runtime's lists and what we had stored."""
    by_id = {sandbox.sandbox: sandbox for sandbox in sandboxes}
    live = sorted(
        (spec for spec in containers if spec.sandbox in by_id),
        key=lambda spec: (spec.phase is Phase.RUNNING, spec.restarts),
    )
    # Stopped sandboxes are listed too, and look the same. For each pod the last one here wins.
    known = [record.sandbox for record in records.values() if record.sandbox in by_id]
    for sandbox in (*by_id, *known, *(spec.sandbox for spec in live)):
        books.pod_for(by_id[sandbox])
    newest = {(by_id[spec.sandbox].uid, spec.name): spec for spec in live}

    for uid, record in records.items():
        if (pod := books.pods.get(uid)) and pod.spec.qos is Qos.GUARANTEED:
            _restore_holds(books, pod, record)
    arrivals = []
    for (uid, name), spec in newest.items():
        stored = records[uid].claims.get(name) if uid in records else None
        mine = stored if stored and stored.container == spec.id else None
        container = _enter(books, books.pods[uid], spec)
        container.localities = hints.get(spec.id, NO_HINTS).localities
        arrivals.append((container, mine))
    _take_on(books, arrivals, Cause.SYNCHRONIZED)
    for pod in books.pods.values():
        pod.maybe_stopped = not pod.containers


def adopt(books: Books, pod_spec: PodSpec, spec: ContainerSpec) -> Container:
    """Take on one container of which we hear for the first time after its creation."""
    pod = books.pod_for(pod_spec)
    retire_predecessors(books, pod, spec)
    container = _enter(books, pod, spec)
    _take_on(books, [(container, None)], Cause.MISSED)
    return container


def _restore_holds(books: Books, pod: Pod, record: PodRecord) -> None:
    """Every stored claim starts as a hold, until its container turns out to be there."""
    pod.within = record.within
    books.book_hugepages(pod, restore_booking(record.hugepages))
    for name, stored in record.claims.items():
        claim = Claim(name, keep=stored.keep, why=stored.why, pod_level=stored.pod_level)
        claim.broken = stored.broken
        books.assign(pod, claim, None, stored.grant.restore())


def _enter(books: Books, pod: Pod, spec: ContainerSpec) -> Container:
    container = Container(pod, spec, PodOptions(books.rules.policy))
    try:
        container.pod_options = read_pod_options(pod.spec.annotations, spec.name, books.rules)
    except Refusal as refusal:
        message = f"runs with the node's settings: {refusal.problem}"
        books.report(Kind.DEGRADED, refusal.reason, container.subject, message)
    pod.containers[spec.name] = books.containers[spec.id] = container
    pod.refused.pop(spec.name, None)
    return container


def _take_on(
    books: Books, arrivals: list[tuple[Container, ClaimRecord | None]], cause: Cause
) -> None:
    guaranteed = [pair for pair in arrivals if pair[0].pod.spec.qos is Qos.GUARANTEED]
    new = [
        container for container, _ in guaranteed if container.spec.name not in container.pod.claims
    ]
    for container in new:
        for finished in finished_inits(container.pod, container.spec):
            if finished.name not in container.pod.containers:
                books.drop(container.pod, finished)

    # Where two want the same CPU, the one with the better title keeps it.
    found = []
    for container, stored in guaranteed:
        name = container.spec.name
        container.claim = container.pod.claims.get(name) or Claim(name)
        found.append((*_current_grant(books, container, stored), container, stored))
    found.sort(key=lambda each: each[0])
    causes = {
        container: _reinstate(books, container, grant, stored) or cause
        for _, grant, container, stored in found
    }

    # Shrinks first, since they make room.
    unknown = set(new)
    # One that still has all it had can wait, as it may have before, and so leaves holds alone.
    can_wait = {
        container for container, stored in guaranteed if stored and causes[container] is cause
    }
    for container in sorted(causes, key=lambda c: c.spec.size.whole_cpus > len(c.grant.cpus)):
        step = partial(
            _finish,
            books,
            container,
            causes[container],
            unknown=container in unknown,
            take_held=container not in can_wait,
        )
        _guarded(books, container, step)
    for container, stored in arrivals:
        if _spec_is_wrong(books, container, stored):
            books.stale[container.spec.id] = container
            if container.grant.cpus:
                override_spec(books, container)


def _current_grant(
    books: Books, container: Container, stored: ClaimRecord | None
) -> tuple[int, Grant]:
    """The CPUs it is on, if it has any of its own, and the rank of its title to them."""
    spec, claim = container.spec, container.claim
    assert claim
    if stored:
        if stored.pending and spec.size.millicpus == stored.pending_millicpus:
            pending = stored.pending.restore()
            if not pending.cpus or spec.cpus == pending.active:
                return 0, pending
        if spec.cpus in (stored.spec_cpus, claim.grant.active):
            return 0, claim.grant
        if stored.confined:
            return 1, claim.grant  # Our last update did not reach the spec.
    count, running_on = spec.size.whole_cpus, spec.cpus
    if (found := books.probe.cpuset_of(spec)) and found != spec.cpus:
        # An earlier run set its cgroup, and had no chance to tell the runtime.
        container.confined = True
        if len(_charged(books, container, found)) == count:
            running_on = found
    charged = _charged(books, container, running_on)
    count = spec.size.holding(charged).whole_cpus
    grant = claim.grant.with_cpus(charged)._replace(idle=charged - running_on, mems=spec.mems)
    if count and len(charged) == count:
        doubts = spec.size.quota, charged & books.rules.reserved, running_on != spec.cpus
        return 2 + sum(map(bool, doubts)), grant
    # It was resized while we were away, unless this is some manager's shared pool.
    if count and charged and charged <= books.grantable and not books.shareable <= charged:
        return 6, grant
    return 7, claim.grant if count and claim.grant.cpus <= books.grantable else NO_GRANT


def _charged(books: Books, container: Container, running_on: CpuSet) -> CpuSet:
    """With the idle siblings, if it has any."""
    idles = CpuOption.IDLE_SIBLINGS in container.pod_options.policy.options
    if not idles or len(running_on) == container.spec.size.whole_cpus:
        return running_on
    return CpuSet.union(core for core in books.rules.machine.cores.values() if core & running_on)


def _reinstate(
    books: Books, container: Container, grant: Grant, stored: ClaimRecord | None
) -> Cause | None:
    """Give it back as much of `grant` as is still there, and say why not all."""
    claim, online = container.claim, books.rules.machine.online
    assert claim
    cpus = (grant.cpus & online) - books.taken
    # A cpuset of all that is left is a shared pool, unless someone lifted the quota to go with it.
    size = container.spec.size = container.spec.size.holding(grant.cpus)
    pinned = stored or (len(grant.cpus) == size.whole_cpus and not size.quota)
    if not pinned and not books.shareable - books.taken - cpus:
        cpus = EMPTY
    if not cpus - grant.idle:
        cpus = EMPTY
    if stored:
        container.confined |= stored.confined
        container.localities = container.localities or stored.localities
        if stored.notice and cpus == claim.grant.cpus:
            claim.notice = stored.notice.restore(books.probe.now())
    books.assign(container.pod, claim, container, grant.with_cpus(cpus) if grant.cpus else grant)
    if books.rules.policy.static_memory and stored and stored.memory != container.spec.size.memory:
        books.assign(container.pod, claim, container, claim.grant._replace(booking={}))
    if cpus == grant.cpus:
        return None
    return Cause.OVERLAP if grant.cpus <= online else Cause.OFFLINE


def _finish(
    books: Books, container: Container, cause: Cause, *, unknown: bool, take_held: bool
) -> None:
    claim, spec = container.claim, container.spec
    assert claim
    before = claim.grant
    if unknown and not before.cpus:
        claim.pod_level = inherits_pod_total(container)
    reconcile_size(books, container, cause, take_held=take_held)
    if claim.grant.cpus != before.cpus:
        return
    if before.cpus and spec.cpus == before.active:
        books.report(Kind.RECOVERED, cause, container.subject, "", before.active, claim.why)
    elif before.cpus:
        books.report(Kind.PINNED_LATE, cause, container.subject, "", before.active, claim.why)
    report_reserved(books, container)
    needs_booking = (
        books.rules.policy.static_memory or spec.hugepages or container.pod.spec.hugepages
    )
    if needs_booking and not before.booking:
        with suppress(Refusal):  # It is running, whether or not it fits.
            start = before._replace(mems=before.mems or spec.mems)
            made = offer(books, container, spec.size, len(before.cpus), start)
            accept(books, container, made._replace(why=claim.why))


def _guarded(books: Books, container: Container, step: Callable[[], None]) -> None:
    """One container's bug must not cost all the others their recovery."""
    try:
        step()
    except Exception as error:
        container.problem = f"could not be taken on: {error!r}"
        books.report(Kind.DEGRADED, Reason.INTERNAL, container.subject, container.problem)


def _spec_is_wrong(books: Books, container: Container, stored: ClaimRecord | None) -> bool:
    spec, grant = container.spec, container.grant
    if grant.cpus:
        return spec.cpus != grant.active
    if not spec.cpus or container.pod.spec.qos is Qos.NONE:
        return False
    if stored and stored.confined and stored.spec_cpus == spec.cpus and not stored.grant.order:
        return False  # An old pool, which the setting on its cgroup overrides.
    return spec.cpus & books.rules.machine.online != cpuset_for(books, container, grant)
