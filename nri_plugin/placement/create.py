"""A new container's CPUs: merge the hints, then narrow or, as kubelet does, only pack."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.placement.attempt import Attempt
from nri_plugin.placement.hints import CpuHints, describe
from nri_plugin.placement.merge import merge
from nri_plugin.placement.narrow import Narrower, countable, nearest_nodes
from nri_plugin.placement.packer import pack
from nri_plugin.placement.policy import CpuOption, Strategy, TopologyPolicy
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.subsets import adding_up, best
from nri_plugin.placement.tables import CpuMask, NodeMask


def create(attempt: Attempt) -> CpuMask:
    """Choose a new container's CPUs, which are none for a shared one. Raises Refusal."""
    if not attempt.request.cpus:
        if attempt.policy.static_memory:
            attempt.nodes = min(_candidates(attempt, 0) or attempt.homes()[:1] or [0])
        return 0
    if CpuOption.PREFER_ISOLATED in attempt.policy.options:
        try:
            cpus = _choose(attempt, attempt.supply(isolated=True))
        except Refusal:
            attempt.why = ["The free isolated CPUs cannot serve it, so it has ordinary ones."]
        else:
            attempt.why.append("They are isolated CPUs.")
            return cpus
    return _choose(attempt, attempt.supply(isolated=False))


def _choose(attempt: Attempt, free: CpuMask) -> CpuMask:
    """Choose among `free` by the policy's strategy, in whole cores if it demands them."""
    as_kubelet = attempt.policy.strategy is Strategy.KUBELET
    if not attempt.policy.whole_cores:
        return _as_kubelet(attempt, free) if as_kubelet else _aligned(attempt, free)
    cores = attempt.tables.cores
    whole = cores.whole(free)
    told = len(attempt.why)
    ways = [(_as_kubelet, free), (_as_kubelet, whole)] if as_kubelet else []
    # A result that splits a core is decided again. Past the first, that takes uneven cores.
    for number, (choose, supply) in enumerate([*ways, (_aligned, whole)]):
        if number or not as_kubelet:
            attempt.check_cores(supply, free)
        cpus = choose(attempt, supply)
        if cores.whole(cpus) == cpus:
            return cpus
        del attempt.why[told:]
    with suppress(Refusal):
        return _aligned(attempt, whole & cores.full_sized)
    del attempt.why[told:]
    return _uneven_cores(attempt, whole)


def _uneven_cores(attempt: Attempt, free: CpuMask) -> CpuMask:
    """Take whole cores of different sizes that add up, on any nodes that the policy admits."""
    tables, count = attempt.tables, attempt.request.cpus
    for nodes in attempt.allowed_nodes(free):
        if cpus := adding_up(tables.cores.largest_first(free & tables.cpus_of(nodes)), count):
            attempt.nodes = nodes if attempt.policy.topology.strict else tables.nodes_of(cpus)
            attempt.why.append("They are whole cores of different sizes that add up.")
            return cpus
    raise attempt.too_few_cores(free & tables.cores.full_sized, free)


def _candidates(attempt: Attempt, free: CpuMask) -> list[NodeMask]:
    """List the equally good sets of nodes that the policy admits; none if the hints are open."""
    tables, policy, count = attempt.tables, attempt.policy, attempt.request.cpus
    if within := attempt.within:
        attempt.why.append(f"Its pod was given {describe([within])}.")
        if policy.topology.strict and count:
            cpu = CpuHints(tables, free, count)
            if not cpu.offers(within & tables.cpu_nodes):
                raise attempt.misaligned([cpu], f"keeps it with its pod on {describe([within])}")
        return [within] if policy.strategy is Strategy.KUBELET else []
    providers = attempt.providers(free)
    if not providers:
        return []
    merged = merge(tables, providers, policy)
    if not merged.admitted:
        raise attempt.misaligned(providers)
    if merged.preferred:
        names = ", ".join([provider.name for provider in providers])
        attempt.why.append(f"The hints ({names}) prefer {describe(merged.masks)}.")
    elif policy.topology is not TopologyPolicy.NONE:
        each_prefers = "; ".join(f"{it.name}: {describe(it.preferred())}" for it in providers)
        attempt.why.append(f"The hints share no preferred nodes ({each_prefers}).")
    return attempt.nearest(merged.masks, attempt.device_nodes) if attempt.lenient else merged.masks


def _steer(attempt: Attempt, candidates: list[NodeMask]) -> list[NodeMask]:
    """Narrow `candidates` to those nearest to the container's memory and huge pages."""
    tables, before = attempt.tables, len(candidates)
    if anchor := attempt.request.mems.mask & tables.all_nodes:
        candidates = tables.nearest(candidates, anchor)
    if attempt.memory and len(candidates) > 1:
        candidates = attempt.memory.steer(candidates)
    if len(candidates) < before:
        attempt.why.append(f"Its memory or huge pages favour {describe(candidates)}.")
    return candidates


def _aligned(attempt: Attempt, free: CpuMask) -> CpuMask:
    """Take the tightest fit in the sets of nodes that the hints allow."""
    tables, policy, count = attempt.tables, attempt.policy, attempt.request.cpus
    counted = countable(tables, policy, free, count)
    candidates = _candidates(attempt, counted)
    attempt.check_count(free)
    if not candidates or policy.strategy is Strategy.KUBELET:
        homes = attempt.homes()
        anchor = homes[-1] if homes else 0
        candidates = nearest_nodes(attempt, counted, count, [*candidates, *homes], anchor)
        if policy.prefer_closest:
            candidates = best(candidates, tables.span)
        attempt.why.append(f"The fewest, nearest nodes with room: {describe(candidates)}.")
    candidates = _steer(attempt, attempt.spread_to_devices(candidates, free))
    anchor = attempt.anchor() if candidates[0].bit_count() > 1 else 0
    resized = attempt.room.resized.mask
    cpus = Narrower(tables, policy, anchor, resized).take(candidates, free, count)
    nodes = attempt.nodes = tables.nodes_of(cpus)
    l3s = tables.l3s.touching(cpus)
    room = (sum(l3s) & tables.cpus_of(nodes) & free).bit_count()
    attempt.why.append(
        f"The tightest fit was on {describe([nodes])}, in {len(l3s)} L3"
        f" cache{'s' if len(l3s) > 1 else ''} with {room} free CPUs there."
    )
    if resized:
        attempt.why.append("It left resized containers room to grow if it could.")
    return cpus


def _as_kubelet(attempt: Attempt, free: CpuMask) -> CpuMask:
    """Take the lowest set of nodes that the hints allow, and pack it as kubelet does."""
    tables, options, count = attempt.tables, attempt.policy.options, attempt.request.cpus
    candidates = _candidates(attempt, free)
    nodes = min(candidates, default=0)
    # Where its memory manager can serve kubelet's choice, that choice stands.
    if attempt.request.mems or not (attempt.memory and attempt.memory.can_include(nodes)):
        nodes = min(_steer(attempt, candidates), default=0)
    attempt.nodes = nodes
    if attempt.policy.whole_cores:
        attempt.check_cores(free & ~tables.cores.around(attempt.room.reserved.mask), free)
        options = options - {CpuOption.SPREAD_CORES} | {CpuOption.FULL_CORES}
    attempt.check_count(free)
    aligned = tables.cpus_of(nodes)
    if CpuOption.ALIGN_SOCKET in options:
        aligned = tables.sockets.around(aligned)
    aligned &= free
    cpus = pack(tables, aligned, min(count, aligned.bit_count()), options)
    cpus |= pack(tables, free & ~cpus, count - cpus.bit_count(), options)
    where = f"from {describe([nodes])}" if nodes else "from the whole machine"
    attempt.why.append(f"They were packed by kubelet's rules, {where}.")
    return cpus
