"""A new container's CPUs: merge the hints, then narrow or, as kubelet does, only pack."""

from __future__ import annotations

from nri_plugin.placement.attempt import Admission
from nri_plugin.placement.hints import CpuHints, describe
from nri_plugin.placement.merge import merge
from nri_plugin.placement.narrow import Narrower, countable, nearest_nodes
from nri_plugin.placement.packer import pack
from nri_plugin.placement.policy import CpuOption, Strategy, TopologyPolicy
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.subsets import best


def create(admission: Admission) -> int:
    """Its CPUs, which are none for a shared container. Raises Refusal."""
    if not admission.request.cpus:
        if admission.memory:
            admission.nodes = min(_candidates(admission, 0) or admission.homes() or [0])
        return 0
    if CpuOption.PREFER_ISOLATED in admission.policy.options:
        try:
            cpus = _choose(admission, admission.supply(isolated=True))
        except Refusal:
            admission.why = ["The free isolated CPUs cannot serve it, so it has ordinary ones."]
        else:
            admission.why.append("They are isolated CPUs.")
            return cpus
    return _choose(admission, admission.supply(isolated=False))


def _choose(admission: Admission, free: int) -> int:
    as_kubelet = admission.policy.strategy is Strategy.KUBELET
    if not admission.policy.whole_cores:
        return _as_kubelet(admission, free) if as_kubelet else _aligned(admission, free)
    cores = admission.layout.cores
    whole = cores.whole(free)
    # A result that splits a core is decided again. Past the first, that takes uneven cores.
    attempts = [(_aligned, whole), (_aligned, whole & cores.full_sized)]
    if as_kubelet:
        attempts = [(_as_kubelet, free), (_as_kubelet, whole), *attempts]
    told = len(admission.why)
    for number, (choose, supply) in enumerate(attempts):
        if number or not as_kubelet:
            admission.check_cores(supply, free)
        cpus = choose(admission, supply)
        if cores.whole(cpus) == cpus:
            return cpus
        del admission.why[told:]
    raise admission.too_few_cores(whole & cores.full_sized, free)


def _candidates(admission: Admission, free: int) -> list[int]:
    """The equally good sets of nodes that the policy admits. Empty if hints leave it open."""
    layout, policy, count = admission.layout, admission.policy, admission.request.cpus
    if within := admission.within:
        admission.why.append(f"Its pod was given {describe([within])}.")
        if policy.topology.strict and count:
            cpu = CpuHints(layout, free, count)
            if not cpu.offers(within & layout.cpu_nodes):
                raise admission.misaligned([cpu], f"keeps it with its pod on {describe([within])}")
        return [within] if policy.strategy is Strategy.KUBELET else []
    providers = admission.providers(free)
    if not providers or not (count or policy.static_memory):
        return []
    merged = merge(layout, providers, policy)
    if not merged.admitted:
        raise admission.misaligned(providers)
    if merged.preferred:
        names = ", ".join([provider.name for provider in providers])
        admission.why.append(f"The hints ({names}) prefer {describe(merged.masks)}.")
    elif policy.topology is not TopologyPolicy.NONE:
        wishes = "; ".join(f"{it.name}: {describe(it.preferred())}" for it in providers)
        admission.why.append(f"The hints share no preferred nodes ({wishes}).")
    return merged.masks


def _steer(admission: Admission, candidates: list[int]) -> list[int]:
    """Memory that cannot refuse a container still breaks ties."""
    layout, before = admission.layout, len(candidates)
    if anchor := admission.request.mems.mask & layout.all_nodes:
        candidates = layout.nearest(candidates, anchor)
    if admission.memory and len(candidates) > 1:
        candidates = admission.memory.steer(candidates)
    if len(candidates) < before:
        admission.why.append(f"Its memory or huge pages favour {describe(candidates)}.")
    return candidates


def _aligned(admission: Admission, free: int) -> int:
    layout, policy, count = admission.layout, admission.policy, admission.request.cpus
    counted = countable(layout, policy, free, count)
    candidates = _candidates(admission, counted)
    admission.check_count(free)
    if not candidates or policy.strategy is Strategy.KUBELET:
        homes = admission.homes()
        anchor = homes[-1] if homes else 0
        candidates = nearest_nodes(layout, counted, count, [*candidates, *homes], anchor)
        if policy.prefer_closest:
            candidates = best(candidates, layout.span)
        admission.why.append(f"The fewest, nearest nodes with room: {describe(candidates)}.")
    candidates = _steer(admission, candidates)
    anchor = admission.anchor() if candidates[0].bit_count() > 1 else 0
    resized = admission.room.resized.mask
    cpus = Narrower(layout, policy, anchor, resized).take(candidates, free, count)
    nodes = admission.nodes = layout.nodes_of(cpus)
    l3s = layout.l3s.touching(cpus)
    room = (sum(l3s) & layout.cpus_of(nodes) & free).bit_count()
    admission.why.append(
        f"The tightest fit was on {describe([nodes])}, in {len(l3s)} L3"
        f" cache{'s' if len(l3s) > 1 else ''} with {room} free CPUs there."
    )
    if resized:
        admission.why.append("It left resized containers room to grow if it could.")
    return cpus


def _as_kubelet(admission: Admission, free: int) -> int:
    layout, options, count = admission.layout, admission.policy.options, admission.request.cpus
    candidates = _candidates(admission, free)
    nodes = min(candidates, default=0)
    # Where its memory manager can serve kubelet's choice, that choice stands.
    if admission.request.mems or not (admission.memory and admission.memory.can_include(nodes)):
        nodes = min(_steer(admission, candidates), default=0)
    admission.nodes = nodes
    if admission.policy.whole_cores:
        admission.check_cores(free & ~layout.cores.around(admission.room.reserved.mask), free)
        options = options - {CpuOption.SPREAD_CORES} | {CpuOption.FULL_CORES}
    admission.check_count(free)
    aligned = layout.cpus_of(nodes)
    if CpuOption.ALIGN_SOCKET in options:
        aligned = layout.sockets.around(aligned)
    aligned &= free
    cpus = pack(layout, aligned, min(count, aligned.bit_count()), options)
    cpus |= pack(layout, free & ~cpus, count - cpus.bit_count(), options)
    where = f"from {describe([nodes])}" if nodes else "from the whole machine"
    admission.why.append(f"They were packed by kubelet's rules, {where}.")
    return cpus
