"""Takes on containers that were already running: at Synchronize, or when we missed their creation.

The runtime is the truth about what runs, and at which size. Every container first gets back the
CPUs it is on; only then is anything resized or placed, so that nothing valid is ever moved.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nri_plugin.allocation import inits, pod_level
from nri_plugin.allocation.annotations import PodOptions
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.evidence import (
    Evidence,
    Rank,
    only_lost_shares,
    present_size,
    weigh_evidence,
)
from nri_plugin.allocation.last_boot import expect, welcome_back
from nri_plugin.allocation.lifecycle import make_way
from nri_plugin.allocation.reconcile import guarded, read_options, reconcile_all
from nri_plugin.allocation.records import ClaimRecord, PodRecord, restore_booking
from nri_plugin.allocation.settings import cpuset_for
from nri_plugin.allocation.state import NO_GRANT, Claim, Container, Grant, Pod
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    DeviceHints,
    Phase,
    PodSpec,
    Qos,
)
from nri_plugin.topology.cpuset import EMPTY

_Arrivals = Mapping[Container, ClaimRecord | None]
"""Containers that are new to the books, each with its own stored record if there is one."""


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
    ranked = (by_id[each] for each in (*by_id, *known, *(spec.sandbox for spec in live)))
    for sandbox in {sandbox.uid: sandbox for sandbox in ranked}.values():
        books.pod_for(sandbox)
    newest = {(by_id[spec.sandbox].uid, spec.name): spec for spec in live}

    for uid, record in records.items():
        if not record.expected and (pod := books.pods.get(uid)) and pod.spec.qos is Qos.GUARANTEED:
            _restore_holds(books, pod, record)
    for uid, record in records.items():
        if record.expected:
            expect(books, uid, record)
    arrivals = {}
    for (uid, name), spec in newest.items():
        stored = records[uid].claims.get(name) if uid in records else None
        welcome_back(books, books.pods[uid])
        container = _enter(books, books.pods[uid], spec)
        container.localities = hints.get(spec.id, NO_HINTS).localities
        arrivals[container] = stored if stored and stored.container == spec.id else None
    _take_on(books, arrivals, Cause.SYNCHRONIZED)
    for pod in books.pods.values():
        pod.maybe_stopped = not pod.containers
        inits.end_known_inits(books, pod)
        books.probe.record_cgroups(pod)


def carry_over(books: Books, previous: Books, stored: Iterable[str]) -> None:
    """Keep what only the `previous` books knew, and end the pods that are no longer there."""
    for uid, before in previous.pods.items():
        if pod := books.pods.get(uid):
            # A refused creation has been overcome if its container now runs.
            refusals = before.refused.items()
            pod.refused = {n: r for n, r in refusals if r.resize == (n in pod.containers)}
        else:
            books.changes.ended.append(before.spec)
    books.changes.pods.update(dict.fromkeys(stored))


def adopt(books: Books, pod_spec: PodSpec, spec: ContainerSpec) -> Container:
    """Take on one container of which we hear for the first time after its creation."""
    pod = books.pod_for(pod_spec)
    welcome_back(books, pod)
    make_way(books, pod, spec)
    container = _enter(books, pod, spec)
    _take_on(books, {container: None}, Cause.MISSED)
    books.probe.record_cgroups(pod)
    return container


def _restore_holds(books: Books, pod: Pod, record: PodRecord) -> None:
    """Enter every stored claim as a hold, until its container turns out to be there."""
    pod.within, pod.inits = record.within, dict(record.inits)
    pod.holds_until, pod.firm = record.holds_until, record.firm
    if record.sandbox == pod.spec.sandbox:
        pod.millicpus = record.millicpus or pod.millicpus
    books.book_hugepages(pod, restore_booking(record.hugepages))
    for name, stored in record.claims.items():
        books.assign(pod, stored.restore(name), None, stored.grant.restore())


def _enter(books: Books, pod: Pod, spec: ContainerSpec) -> Container:
    container = Container(pod, spec, PodOptions(books.rules.policy))
    read_options(books, container)
    books.enter(container)
    return container


def _take_on(books: Books, arrivals: _Arrivals, cause: Cause) -> None:
    guaranteed = {c: stored for c, stored in arrivals.items() if c.pod.spec.qos is Qos.GUARANTEED}
    by_pod: dict[Pod, dict[Container, ClaimRecord | None]] = {}
    for container, stored in guaranteed.items():
        by_pod.setdefault(container.pod, {})[container] = stored
    for pod, containers in by_pod.items():
        if newest := [each.spec for each in containers if inits.is_first_run(pod, each.spec)]:
            stopped = [
                each for each in inits.stopped_claims(pod) if each.name not in pod.containers
            ]
            inits.finish_inits(books, pod, stopped, newest[0].name)

    causes = _reinstate_all(books, guaranteed, cause)
    for pod, containers in by_pod.items():
        causes |= {each: causes.get(each, cause) for each in _judge_sizes(books, pod, containers)}
    found_on = {container: container.grant for container in guaranteed}
    can_wait = {c for c, stored in guaranteed.items() if stored and causes[c] is cause}
    reconcile_all(books, causes, can_wait)

    for container, grant in found_on.items():
        if container.claim and grant.cpus and grant.cpus == container.grant.cpus:
            # The spec of a container with hooks never learns of its CPUs.
            spec = container.spec
            was_pinned = spec.cpus == grant.active or (spec.hooked and arrivals[container])
            kind = Kind.RECOVERED if was_pinned else Kind.PINNED_LATE
            why = container.claim.why
            books.report(kind, causes[container], container.ref, "", grant.active, why)
    for container, stored in arrivals.items():
        if _spec_is_wrong(books, container, stored):
            books.outdate_spec(container)


def _judge_sizes(books: Books, pod: Pod, arrivals: _Arrivals) -> list[Container]:
    """Bring the pod's total up to date, and return the containers found to inherit their size."""
    if len(pod.claims) > 1:
        pod.memory = pod_level.memory_limit(books, pod)
    for container, stored in arrivals.items():
        claim, spec = container.claim, container.spec
        assert claim
        pod_level.note_size(books, pod, claim, spec)
        # Without a record, pinned CPUs and memory of its own are taken as proof enough.
        if not (stored or spec.bare) and claim.grant.cpus:
            claim.surely_own |= pod_level.has_own_memory(container)
    live = pod.containers.values()
    # With no record and no cgroup to tell the total, CPUs that were granted are not judged again.
    if not pod_level.measure_total(books, pod, [each.spec.size.millicpus for each in live]):
        pinned = sum(each.spec.size.millicpus for each in live if each.grant.cpus)
        pod.millicpus = max(pod.millicpus, pinned)
    found = pod_level.mark_inheritors(books, pod, live)
    pod_level.keep_quota(books, pod)
    return found


def _reinstate_all(books: Books, arrivals: _Arrivals, cause: Cause) -> dict[Container, Cause]:
    """Give each container the CPUs that it is on, the best evidence first."""
    found = {}
    for container, stored in arrivals.items():
        name = container.spec.name
        container.claim = container.pod.claims.get(name) or Claim(name)
        found[container] = Evidence(NO_GRANT, Rank.NONE)
        with guarded(container):
            container.spec.size = present_size(books, container, stored)
            container.spec.bare &= not only_lost_shares(container, stored)
            found[container] = weigh_evidence(books, container, stored)
    causes = {}
    for container in sorted(found, key=lambda each: (found[each].rank, found[each].doubts)):
        causes[container] = cause
        with guarded(container):
            grant = found[container].grant
            causes[container] = _reinstate(books, container, grant, arrivals[container]) or cause
    return causes


def _reinstate(
    books: Books, container: Container, grant: Grant, stored: ClaimRecord | None
) -> Cause | None:
    """Give the container as much of `grant` as is still there. Return why not all, if not."""
    claim, online = container.claim, books.usable
    assert claim
    cpus = (grant.cpus & online) - books.taken
    # A cpuset of all that is left is a shared pool, unless someone lifted the quota to go with it.
    size = container.spec.size = container.spec.size.holding(grant.cpus)
    pinned = stored or (len(grant.cpus) == size.whole_cpus and not size.quota)
    if not pinned and not books.shareable - books.taken - cpus:
        cpus = EMPTY
    if not cpus - grant.idle:
        cpus = EMPTY
    kept = grant.with_cpus(cpus) if grant.cpus else grant
    if stored:
        if stored.confined:
            container.override_spec()
        container.localities = container.localities or stored.localities
        container.own_devices = stored.own_devices
        if stored.notice and cpus == claim.grant.cpus:
            claim.notice = stored.notice.restore(books.probe.now(), books.probe.wall_time())
        if books.rules.policy.static_memory and stored.memory != size.memory:
            kept = kept._replace(booking={})
        if kept.mems != container.spec.mems and container.spec.cpus in (
            kept.active,
            stored.spec_cpus,
        ):
            kept = kept._replace(mems=container.spec.mems)  # It was booked, but never bound.
    books.assign(container.pod, claim, container, kept)
    if cpus == grant.cpus:
        return None
    return Cause.OVERLAP if grant.cpus <= online else Cause.OFFLINE


def _spec_is_wrong(books: Books, container: Container, stored: ClaimRecord | None) -> bool:
    spec, grant = container.spec, container.grant
    if grant.cpus:
        return spec.cpus != grant.active
    if not spec.cpus or container.pod.spec.qos is Qos.NONE:
        return False
    if stored and stored.confined and stored.spec_cpus == spec.cpus and not stored.grant.order:
        return False  # An old pool, which the setting on its cgroup overrides.
    return spec.cpus & books.rules.machine.online != cpuset_for(books, container, grant)
