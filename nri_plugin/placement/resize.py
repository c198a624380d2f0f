"""Which CPUs a container grows into, and which it retains when it shrinks."""

from __future__ import annotations

from collections.abc import Sequence

from nri_plugin.placement import refusals
from nri_plugin.placement.attempt import Admission
from nri_plugin.placement.hints import describe
from nri_plugin.placement.narrow import Narrower, countable, nearest_nodes
from nri_plugin.placement.policy import CpuOption, TopologyPolicy
from nri_plugin.placement.request import Holding


def grow(admission: Admission, held: int) -> int:
    """`held` and more of the same kind, isolated or not. Raises Refusal."""
    policy, cores = admission.policy, admission.layout.cores
    isolated = not held & ~admission.room.isolated.mask
    free = admission.supply(isolated, held)
    if isolated:
        admission.note = "it has isolated CPUs, which are not mixed with others"
    supplies = [free]
    if policy.whole_cores:
        whole = cores.whole(free | held)
        admission.check_cores(whole | held, free | held)
        supplies = [whole & free, whole & free & cores.full_sized]
    admission.check_count(free | held)
    homes = [*admission.homes(), admission.request.mems.mask]
    extra = admission.request.cpus - held.bit_count()
    for supply in supplies:
        if supply.bit_count() >= extra:
            cpus = _extend(admission, held, supply, extra, homes)
            if not policy.whole_cores or not cpus & ~held & ~cores.whole(cpus):
                if policy.topology.strict:
                    _check_further_nodes(admission, held, cpus, supply)
                return cpus
    raise admission.too_few_cores(supplies[-1] | held, free | held)


def _check_further_nodes(admission: Admission, held: int, cpus: int, free: int) -> None:
    """A strict policy lets it onto further nodes only if it would admit it there afresh."""
    own, nodes = admission.layout.nodes_of(held), admission.layout.nodes_of(cpus)
    if nodes == own:
        return
    providers = admission.providers(free | held)
    if admission.policy.topology is TopologyPolicy.RESTRICTED and (
        not nodes & ~admission.within or all(provider.prefers(nodes) for provider in providers)
    ):
        admission.nodes = nodes
        return
    raise admission.misaligned(providers, f"does not let it grow beyond {describe([own])}")


def shrink(admission: Admission, holding: Holding, held: int) -> int:
    """Those of `held` that the retention order keeps. Raises Refusal."""
    count, cores = admission.request.cpus, admission.layout.cores
    whole_cores = admission.policy.whole_cores
    required, ranks = holding.keep.mask & held, _ranks(holding, held)
    units = ranks
    if whole_cores:
        admission.check_cores(held, held)
        required = cores.around(required) & held
        units = [cores.around(rank) for rank in ranks]
    if required.bit_count() > count:
        reusable = _extend(admission, 0, required, count)
        raise refusals.must_keep(holding.keep.mask & held, count, required.bit_count(), reusable)

    # A rank that fits is kept whole. In one that does not, the later ranks break the tie.
    kept, undecided = required, held ^ required
    for unit in units:
        cpus = unit & undecided
        if (kept | cpus).bit_count() <= count:
            kept, undecided = kept | cpus, undecided ^ cpus
        else:
            undecided = cpus
    if missing := count - kept.bit_count():
        homes = [*admission.homes(), admission.anchor()]
        kept = _extend(admission, kept, undecided, missing, homes)
    if not whole_cores or cores.around(kept) & held == kept:
        return kept

    # Cores differ in size, and those that came first leave room for only part of another.
    optional = [core & held for core in cores.touching(held ^ required)]
    optional.sort(key=lambda core: ([not core & rank for rank in (*ranks, kept)], core))
    if chosen := _adding_up(optional, count - required.bit_count()):
        return required | chosen
    raise refusals.cores_do_not_add_up(held, count)


def _ranks(holding: Holding, held: int) -> list[int]:
    """The CPUs of pinned threads, narrowest masks first, and then the grants, oldest first."""
    pinned_by_width: dict[int, int] = {}
    for affinity in holding.pinned:
        if (cpus := affinity.mask & held) != held:
            width = cpus.bit_count()
            pinned_by_width[width] = pinned_by_width.get(width, 0) | cpus
    pinned = map(pinned_by_width.__getitem__, sorted(pinned_by_width))
    return [*pinned, *[grant.mask & held for grant in holding.grants]]


def _extend(
    admission: Admission, held: int, free: int, count: int, homes: Sequence[int] = ()
) -> int:
    """`held` and the nearest `count` of `free`. Further nodes come from `homes` if they can."""
    if not count:
        return held
    layout, policy = admission.layout, admission.policy
    own = layout.nodes_of(held or free)
    if not held and own.bit_count() > 1:
        own = 0
    own_cpus = layout.cpus_of(own)
    counted = countable(layout, policy, free, count, held)
    beyond = count - (counted & own_cpus).bit_count()
    candidates, anchor = [own], own or next(filter(None, homes), 0)
    if beyond > 0:
        if CpuOption.ALIGN_SOCKET in policy.options:
            homes = [*homes, layout.nodes_of(layout.sockets.around(held))]
        further = nearest_nodes(layout, counted & ~own_cpus, beyond, homes, anchor)
        candidates = [own | nodes for nodes in further]
    return held | Narrower(layout, policy, anchor & ~own).take(candidates, free, count, held)


def _adding_up(cores: list[int], count: int) -> int:
    """The earliest of `cores` that have exactly `count` CPUs together, or none."""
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
