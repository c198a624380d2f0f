"""Which CPUs a container grows into, and which it retains when it shrinks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nri_plugin.placement import refusals
from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.hints import describe
from nri_plugin.placement.narrow import Narrower, countable, nearest_nodes
from nri_plugin.placement.policy import CpuOption, TopologyPolicy
from nri_plugin.placement.request import Owned
from nri_plugin.placement.subsets import adding_up
from nri_plugin.placement.tables import CpuMask, NodeMask


def grow(attempt: Attempt, owned: CpuMask) -> CpuMask:
    """Add free CPUs to `owned`, of the same kind, isolated or not. Raises Refusal."""
    policy, cores = attempt.policy, attempt.tables.cores
    isolated = not owned & ~attempt.room.isolated.mask
    free = attempt.supply(isolated, owned)
    if isolated:
        attempt.note = "it has isolated CPUs, which are not mixed with others"
    supply = free
    if policy.whole_cores:
        supply &= cores.whole(free | owned)
        attempt.check_cores(supply | owned, free | owned)
    attempt.check_count(free | owned)
    misaligned = False
    for cpus in _extensions(attempt, owned, supply):
        if not policy.whole_cores or not cpus & ~owned & ~cores.whole(cpus):
            if _may_grow_to(attempt, owned, cpus, supply):
                return cpus
            misaligned = True
    if misaligned:
        own = describe([attempt.tables.nodes_of(owned)])
        providers = attempt.providers(supply | owned)
        raise attempt.misaligned(providers, f"does not let it grow beyond {own}")
    raise attempt.too_few_cores(supply & cores.full_sized | owned, free | owned)


def _extensions(attempt: Attempt, owned: CpuMask, free: CpuMask) -> Iterator[CpuMask]:
    """Yield ways to grow: the nearest CPUs, and then others in case those are not allowed."""
    tables, policy = attempt.tables, attempt.policy
    extra = attempt.request.cpus - owned.bit_count()
    homes = [*attempt.homes(), attempt.request.mems.mask]
    yield _extend(attempt, owned, free, extra, homes)
    own = tables.nodes_of(owned)
    for nodes in (own, *attempt.allowed_nodes(free | owned)):
        if own & ~nodes:
            continue
        there = free & tables.cpus_of(nodes)
        for supply in (there, there & tables.cores.full_sized) if policy.whole_cores else (there,):
            if supply.bit_count() >= extra:
                yield _extend(attempt, owned, supply, extra, homes)
        if policy.whole_cores and (added := adding_up(tables.cores.largest_first(there), extra)):
            yield owned | added


def _may_grow_to(attempt: Attempt, owned: CpuMask, cpus: CpuMask, free: CpuMask) -> bool:
    """Whether the policy allows `cpus`. A strict one must admit a new container on their nodes."""
    topology, nodes = attempt.policy.topology, attempt.tables.nodes_of(cpus)
    if not topology.strict or nodes == attempt.tables.nodes_of(owned):
        return True
    if topology is TopologyPolicy.SINGLE_NODE:
        return False
    if all(provider.prefers(nodes) for provider in attempt.providers(free | owned)):
        allowed = [nodes]
    else:
        allowed = [each for each in attempt.allowed_nodes(free | owned) if not nodes & ~each]
    if allowed:
        attempt.nodes = nodes if attempt.within else allowed[0]
    return bool(allowed)


def shrink(attempt: Attempt, before: Owned, owned: CpuMask) -> CpuMask:
    """Choose those of `owned` that the retention order keeps. Raises Refusal."""
    count, cores = attempt.request.cpus, attempt.tables.cores
    whole_cores = attempt.policy.whole_cores
    required, ranks = before.keep.mask & owned, _ranks(before, owned)
    units = ranks
    if whole_cores:
        attempt.check_cores(owned, owned)
        required = cores.around(required) & owned
        units = [cores.around(rank) for rank in ranks]
    if required.bit_count() > count:
        reusable = _extend(attempt, 0, required, count)
        raise refusals.must_keep(before.keep.mask & owned, count, required.bit_count(), reusable)

    # A rank that fits is kept whole. In one that does not, the later ranks break the tie.
    kept, undecided = required, owned ^ required
    for unit in units:
        cpus = unit & undecided
        if (kept | cpus).bit_count() <= count:
            kept, undecided = kept | cpus, undecided ^ cpus
        else:
            undecided = cpus
    if missing := count - kept.bit_count():
        homes = [*attempt.homes(), attempt.anchor()]
        kept = _extend(attempt, kept, undecided, missing, homes)
    if not whole_cores or cores.around(kept) & owned == kept:
        return kept

    # Cores differ in size, and those that came first leave room for only part of another.
    optional = [core & owned for core in cores.touching(owned ^ required)]
    optional.sort(key=lambda core: ([not core & rank for rank in (*ranks, kept)], core))
    if chosen := adding_up(optional, count - required.bit_count()):
        return required | chosen
    raise refusals.cores_do_not_add_up(owned, count)


def _ranks(before: Owned, owned: CpuMask) -> list[CpuMask]:
    """Rank the CPUs to retain: pinned ones, narrowest masks first, then grants, oldest first."""
    pinned_by_width: dict[int, int] = {}
    for affinity in before.pinned:
        if (cpus := affinity.mask & owned) != owned:
            width = cpus.bit_count()
            pinned_by_width[width] = pinned_by_width.get(width, 0) | cpus
    pinned = map(pinned_by_width.__getitem__, sorted(pinned_by_width))
    return [*pinned, *[grant.mask & owned for grant in before.grants]]


def _extend(
    attempt: Attempt, owned: CpuMask, free: CpuMask, count: int, homes: Sequence[NodeMask] = ()
) -> CpuMask:
    """Add the nearest `count` of `free` to `owned`. Further nodes come from `homes` if possible."""
    if not count:
        return owned
    tables, policy = attempt.tables, attempt.policy
    own = tables.nodes_of(owned or free)
    if not owned and own.bit_count() > 1:
        own = 0
    own_cpus = tables.cpus_of(own)
    counted = countable(tables, policy, free, count, owned)
    beyond = count - (counted & own_cpus).bit_count()
    candidates, anchor = [own], own or next(filter(None, homes), 0)
    if beyond > 0:
        if CpuOption.ALIGN_SOCKET in policy.options:
            homes = [*homes, tables.nodes_of(tables.sockets.around(owned))]
        further = nearest_nodes(attempt, counted & ~own_cpus, beyond, homes, anchor)
        candidates = [own | nodes for nodes in further]
    candidates = attempt.spread_to_devices(candidates, free)
    return owned | Narrower(tables, policy, anchor & ~own).take(candidates, free, count, owned)
