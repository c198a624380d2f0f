"""Works out which CPUs a running container is on, from its record, its spec and its cgroup."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.pod_level import measure_total
from nri_plugin.allocation.records import ClaimRecord
from nri_plugin.allocation.state import NO_GRANT, Container, Grant
from nri_plugin.allocation.workload import ContainerSpec, Size
from nri_plugin.placement.policy import CpuOption
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class Rank(IntEnum):
    """How good the evidence is. Of two containers on one CPU, the lower rank keeps it."""

    STORED = 0
    """Our record agrees with the runtime's spec."""
    STORED_UNSENT = 1
    """Our record agrees with the cgroup, and has not reached the spec."""
    EXACT = 2
    """Its spec or its cgroup has as many CPUs as it asks for."""
    STORED_ALONE = 3
    """Only our record has these CPUs, and it may be out of date."""
    SPEC_ALONE = 4
    """Its spec has as many CPUs as it asks for, but its cgroup is elsewhere."""
    RESIZED_WHILE_AWAY = 5
    """Its spec has another number of CPUs, which are not a shared pool."""
    NONE = 6
    """It has no CPUs of its own, but may get those held for its name."""


class Evidence(NamedTuple):
    grant: Grant
    rank: Rank
    doubts: int = 0
    """Within `EXACT`, one each for a quota, a reserved CPU, and a spec unlike its cgroup."""


def present_size(books: Books, container: Container, stored: ClaimRecord | None) -> Size:
    """Return the container's size, where the runtime's list omits it or gives an older one."""
    spec, pod, size = container.spec, container.pod, container.spec.size
    known = _stored_millicpus(stored) if stored else None
    if stored and stored.memory != size.memory and books.probe.memory_of(spec) == stored.memory > 0:
        size = size._replace(memory=stored.memory)
    if stored and known is not None and _lists_first_size(books, container, stored):
        # A quota that the spec lacks stays lacking here, so that a shared container is given it.
        size = size._replace(millicpus=known)
        return size._replace(quota=size.quota and size.quota_of_request)
    if not spec.bare or (size.millicpus and known != 0):
        return size
    if known is not None:
        return size._replace(millicpus=known)
    if measure_total(books, pod):
        return size._replace(millicpus=pod.millicpus)
    own = spec.cpus <= books.grantable and not books.shareable <= spec.cpus
    return size._replace(millicpus=1000 * len(_charged(books, container, spec.cpus)) if own else 0)


def only_lost_shares(container: Container, stored: ClaimRecord | None) -> bool:
    """Whether a container that is listed without shares still has the size that was its own.

    A kubelet that has lost its record of a container drops the shares in one update, and puts
    them back in the next.
    """
    if not (stored and stored.surely_own and container.pod.spec.total.quota):
        return False
    return container.spec.size.millicpus == stored.millicpus


def _stored_millicpus(stored: ClaimRecord) -> int | None:
    if stored.millicpus is not None:
        return stored.millicpus
    return 1000 * sum(map(len, stored.grant.order)) or None


def _lists_first_size(books: Books, container: Container, stored: ClaimRecord) -> bool:
    """Whether the runtime has forgotten a resize, as CRI-O does when it restarts.

    A resize that was made while we were away differs: it leaves the spec's cpuset as it was, and
    puts a quota in the spec and on the cgroup.
    """
    spec = container.spec
    if spec.size.millicpus == _stored_millicpus(stored) or spec.bare or stored.pending:
        return False
    if 0 < spec.size.quota < spec.size.quota_of_request:
        return (
            True  # No limit is below its request: we have put the quota right, but not the shares.
        )
    lifted = container.pod.spec.total.quota and not spec.size.quota
    if spec.cpus == stored.spec_cpus and not lifted:
        return False
    found, active = books.probe.cpuset_of(spec), stored.grant.restore().active
    if active:
        return found == active and not books.probe.quota_of(spec)
    return bool(found) and found != spec.cpus and books.probe.quota_of(spec) != spec.size.quota


def weigh_evidence(books: Books, container: Container, stored: ClaimRecord | None) -> Evidence:
    """Return the CPUs that the container is on. `stored` is the record of this very container."""
    spec, claim = container.spec, container.claim
    assert claim
    found = books.probe.cpuset_of(spec)
    if stored and (evidence := _believe_record(spec, stored, claim.grant, found)):
        return evidence
    count, running_on = spec.size.whole_cpus, spec.cpus
    if found and found != spec.cpus:
        # An earlier run set its cgroup, and had no chance to tell the runtime.
        container.override_spec()
        if len(_charged(books, container, found)) == count:
            running_on = found
    charged = _charged(books, container, running_on)
    count = spec.size.holding(charged).whole_cpus
    grant = claim.grant.with_cpus(charged)._replace(idle=charged - running_on, mems=spec.mems)
    if count and len(charged) == count:
        doubts = spec.size.quota, charged & books.rules.reserved, running_on != spec.cpus
        if found and found != running_on:
            return Evidence(grant, Rank.SPEC_ALONE)
        return Evidence(grant, Rank.EXACT, sum(map(bool, doubts)))
    if stored and stored.confined and claim.grant.cpus and not (found and found == spec.cpus):
        return Evidence(claim.grant, Rank.STORED_ALONE)
    if count and charged and charged <= books.grantable and not books.shareable <= charged:
        return Evidence(grant, Rank.RESIZED_WHILE_AWAY)
    if count and claim.grant.cpus and claim.grant.cpus <= books.grantable:
        return Evidence(claim.grant, Rank.NONE)
    return Evidence(Grant(mems=spec.mems) if spec.mems else NO_GRANT, Rank.NONE)


def _believe_record(
    spec: ContainerSpec, stored: ClaimRecord, grant: Grant, found: CpuSet | None
) -> Evidence | None:
    """Return the record's CPUs, if the spec or the cgroup bears them out."""
    if stored.pending and spec.size.millicpus == stored.pending_millicpus:
        pending = stored.pending.restore()
        if not pending.cpus or spec.cpus == pending.active:
            return Evidence(pending, Rank.STORED)
    if not grant.cpus:
        return Evidence(grant, Rank.STORED) if spec.cpus in (stored.spec_cpus, EMPTY) else None
    if spec.cpus == grant.active:
        return Evidence(grant, Rank.STORED)
    if found == grant.active:
        return Evidence(grant, Rank.STORED_UNSENT)
    if found is None and stored.confined:
        return Evidence(grant, Rank.STORED_ALONE)
    return None


def _charged(books: Books, container: Container, running_on: CpuSet) -> CpuSet:
    """Return the CPUs that the container runs on, with their idle siblings if it has any."""
    idles = CpuOption.IDLE_SIBLINGS in container.policy.options
    if not idles or len(running_on) == container.spec.size.whole_cpus:
        return running_on
    return CpuSet.union(core for core in books.rules.machine.cores.values() if core & running_on)
