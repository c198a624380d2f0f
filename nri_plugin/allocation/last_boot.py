"""Holds, for a while after a reboot, the CPUs that each container had before it.

kubelet starts pods again in no set order, and in another order they might not all fit.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.records import ClaimRecord, PodRecord
from nri_plugin.allocation.state import REST_OF_POD, Pod
from nri_plugin.allocation.workload import PodSpec

HOLD_S = 600.0


def worth_remembering(record: PodRecord) -> PodRecord | None:
    """Return what of a pod's record means something after a reboot, if anything does."""
    claims = {
        name: ClaimRecord(
            claim.grant,
            keep=claim.keep,
            pod_level=claim.pod_level,
            inherited=claim.inherited,
            from_last_boot=True,
        )
        for name, claim in record.claims.items()
        if name != REST_OF_POD and name not in record.inits
    }
    if not any(claim.grant.order or claim.grant.booking for claim in claims.values()):
        return None
    return PodRecord(record.namespace, record.name, "", record.cgroup, claims, inits=record.inits)


def as_expected(records: Mapping[str, PodRecord], now: float) -> dict[str, PodRecord]:
    """Turn the last boot's records into those of pods that are expected back."""
    until = now + HOLD_S
    return {uid: replace(each, expected=True, holds_until=until) for uid, each in records.items()}


def expect(books: Books, uid: str, record: PodRecord) -> None:
    """Hold the CPUs of a pod that has not come back yet."""
    spec = PodSpec(uid, record.namespace, record.name, cgroup=record.cgroup)
    pod = Pod(spec, inits=dict(record.inits), holds_until=record.holds_until, firm=False)
    books.expected[uid] = pod
    for name, stored in record.claims.items():
        grant = stored.grant.restore()
        grant = grant.with_cpus(grant.cpus & books.free - books.held)
        books.assign(pod, stored.restore(name), None, grant)


def welcome_back(books: Books, pod: Pod) -> None:
    """Give a pod the holds that were kept for it, if any were."""
    if expected := books.expected.pop(pod.spec.uid, None):
        pod.inits = expected.inits
        pod.booked_memory += sum(claim.grant.memory for claim in expected.claims.values())
        for claim in list(expected.claims.values()):
            books.assign(pod, claim, None, claim.grant)


def give_up_waiting(books: Books) -> None:
    for uid, pod in list(books.expected.items()):
        if books.probe.now() >= pod.holds_until:
            stop_expecting(books, uid)


def stop_expecting(books: Books, uid: str) -> None:
    if pod := books.expected.pop(uid, None):
        for claim in list(pod.claims.values()):
            books.drop(pod, claim)
