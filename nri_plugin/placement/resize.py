"""Which CPUs a container grows into, and which it retains when it shrinks."""

from __future__ import annotations

from collections.abc import Sequence

from nri_plugin.placement import refusals
from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.hints import describe
from nri_plugin.placement.narrow import Narrower, countable, nearest_nodes
from nri_plugin.placement.policy import CpuOption, TopologyPolicy
from nri_plugin.placement.request import Owned
from nri_plugin.placement.tables import CpuMask, NodeMask


def grow(attempt: Attempt, owned: CpuMask) -> CpuMask:
    """Add free CPUs to `owned`, of the same kind, isolated or not. Raises Refusal."""
    policy, cores = attempt.policy, attempt.tables.cores
    isolated = not owned & ~attempt.room.isolated.mask
    free = attempt.supply(isolated, owned)
    if isolated:
        attempt.note = "it has isolated CPUs, which are not mixed with others"
    supplies = [free]
    if policy.whole_cores:
        whole = cores.whole(free | owned)
        attempt.check_cores(whole | owned, free | owned)
        supplies = [whole & free, whole & free & cores.full_sized]
    attempt.check_count(free | owned)
    homes = [*attempt.homes(), attempt.request.mems.mask]
    extra = attempt.request.cpus - owned.bit_count()
    for supply in supplies:
        if supply.bit_count() >= extra:
            cpus = _extend(attempt, owned, supply, extra, homes)
            if not policy.whole_cores or not cpus & ~owned & ~cores.whole(cpus):
                if policy.topology.strict:
                    _check_further_nodes(attempt, owned, cpus, supply)
                return cpus
    raise attempt.too_few_cores(supplies[-1] | owned, free | owned)


def _check_further_nodes(attempt: Attempt, owned: CpuMask, cpus: CpuMask, free: CpuMask) -> None:
    """Refuse growth onto further nodes, unless a new container would be admitted there."""
    own, nodes = attempt.tables.nodes_of(owned), attempt.tables.nodes_of(cpus)
    if nodes == own:
        return
    providers = attempt.providers(free | owned)
    if attempt.policy.topology is TopologyPolicy.RESTRICTED and (
        not nodes & ~attempt.within or all(provider.prefers(nodes) for provider in providers)
    ):
        attempt.nodes = nodes
        return
    raise attempt.misaligned(providers, f"does not let it grow beyond {describe([own])}")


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
    if chosen := _adding_up(optional, count - required.bit_count()):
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
        further = nearest_nodes(tables, counted & ~own_cpus, beyond, homes, anchor)
        candidates = [own | nodes for nodes in further]
    return owned | Narrower(tables, policy, anchor & ~own).take(candidates, free, count, owned)


def _adding_up(cores: list[CpuMask], count: int) -> CpuMask:
    """Choose the earliest of `cores` that have exactly `count` CPUs together, or none."""
    # Bit n of an entry says that the cores after it can make n.
    sums = [1]
    for core in reversed(cores[1:]):
        sums.append(sums[-1] | sums[-1] << core.bit_count())
    chosen = 0
    for core, later in zip(cores, reversed(sums), strict=True):
        rest = count - core.bit_count()
        if rest >= 0 and later >> rest & 1:
            chosen, count = chosen | core, rest
    return chosen
