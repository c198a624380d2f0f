"""Works out which CPUs a running container is on, from its record, its spec and its cgroup."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.records import ClaimRecord
from nri_plugin.allocation.state import NO_GRANT, Container, Grant
from nri_plugin.placement.policy import CpuOption
from nri_plugin.topology.cpuset import CpuSet


class Rank(IntEnum):
    """How good the evidence is. Of two containers on one CPU, the lower rank keeps it."""

    STORED = 0
    """Our record and the runtime's spec agree."""
    STORED_UNSENT = 1
    """Our record has CPUs that we set on its cgroup, and that never reached the spec."""
    EXACT = 2
    """Its spec or its cgroup has as many CPUs as it asks for."""
    RESIZED_WHILE_AWAY = 3
    """Its spec has another number of CPUs, which are not a shared pool."""
    NONE = 4
    """It has no CPUs of its own, but may get those held for its name."""


class Evidence(NamedTuple):
    grant: Grant
    rank: Rank
    doubts: int = 0
    """Within `EXACT`, one each for a quota, a reserved CPU, and a spec unlike its cgroup."""


def weigh_evidence(books: Books, container: Container, stored: ClaimRecord | None) -> Evidence:
    """Return the CPUs that the container is on. `stored` is the record of this very container."""
    spec, claim = container.spec, container.claim
    assert claim
    if stored:
        if stored.pending and spec.size.millicpus == stored.pending_millicpus:
            pending = stored.pending.restore()
            if not pending.cpus or spec.cpus == pending.active:
                return Evidence(pending, Rank.STORED)
        if spec.cpus in (stored.spec_cpus, claim.grant.active):
            return Evidence(claim.grant, Rank.STORED)
        if stored.confined:
            return Evidence(claim.grant, Rank.STORED_UNSENT)
    count, running_on = spec.size.whole_cpus, spec.cpus
    if (found := books.probe.cpuset_of(spec)) and found != spec.cpus:
        # An earlier run set its cgroup, and had no chance to tell the runtime.
        container.override_spec()
        if len(_charged(books, container, found)) == count:
            running_on = found
    charged = _charged(books, container, running_on)
    count = spec.size.holding(charged).whole_cpus
    grant = claim.grant.with_cpus(charged)._replace(idle=charged - running_on, mems=spec.mems)
    if count and len(charged) == count:
        doubts = spec.size.quota, charged & books.rules.reserved, running_on != spec.cpus
        return Evidence(grant, Rank.EXACT, sum(map(bool, doubts)))
    if count and charged and charged <= books.grantable and not books.shareable <= charged:
        return Evidence(grant, Rank.RESIZED_WHILE_AWAY)
    usable = count and claim.grant.cpus <= books.grantable
    return Evidence(claim.grant if usable else NO_GRANT, Rank.NONE)


def _charged(books: Books, container: Container, running_on: CpuSet) -> CpuSet:
    """Return the CPUs that the container runs on, with their idle siblings if it has any."""
    idles = CpuOption.IDLE_SIBLINGS in container.policy.options
    if not idles or len(running_on) == container.spec.size.whole_cpus:
        return running_on
    return CpuSet.union(core for core in books.rules.machine.cores.values() if core & running_on)
