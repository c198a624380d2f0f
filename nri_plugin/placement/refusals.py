"""The words of each refusal: kubelet's own, then the numbers, then what would help."""

from __future__ import annotations

from collections.abc import Sequence

from nri_plugin.placement.hints import CpuHints, Hints, ListedHints, describe
from nri_plugin.placement.memory import MemoryHints
from nri_plugin.placement.policy import Policy, TopologyPolicy
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.placement.tables import CpuMask, NodeMask, Tables
from nri_plugin.topology.cpuset import CpuSet

_MOST_NODES_SHOWN = 8
_RELAX = "recreate the pod with the annotation nri-cpuset/topology-policy: best-effort"
_NO_LOCALITY = "Resources cannot be allocated with Topology locality"
_MAKE_ROOM = "lower the request, or remove a pod with exclusive CPUs from this node"


def is_lack_of_room(reason: Reason, advice: str) -> bool:
    """Whether a new container that was refused so could start on a node with more room."""
    if reason is Reason.SMT:
        return advice == _MAKE_ROOM
    return reason in (Reason.NOT_ENOUGH_CPUS, Reason.NOT_ENOUGH_MEMORY, Reason.TOPOLOGY)


def _too_few(count: int, available: int) -> str:
    return f"not enough cpus available to satisfy request: requested={count}, available={available}"


def not_enough_cpus(count: int, available: int) -> Refusal:
    """Refuse for want of CPUs. In a resize, `available` includes the CPUs owned."""
    return Refusal(Reason.NOT_ENOUGH_CPUS, _too_few(count, available), _MAKE_ROOM)


def not_whole_cores(count: int, threads: int) -> Refusal:
    below = count - count % threads
    sizes = f"{below} or {below + threads}" if below else str(threads)
    return Refusal(
        Reason.SMT,
        f"SMT Alignment Error: requested {count} cpus not multiple cpus per core = {threads}",
        f"request {sizes} CPUs",
    )


def not_enough_cores(count: int, physical: int, threads: int, available: int) -> Refusal:
    problem = (
        "SMT Alignment Error: not enough free physical CPUs: available physical CPUs ="
        f" {physical}, requested CPUs = {count}, CPUs per core = {threads}"
    )
    if count > available:
        problem += f" ({_too_few(count, available)})"
    return Refusal(Reason.SMT, problem, _MAKE_ROOM)


def cores_do_not_add_up(owned: CpuMask, count: int) -> Refusal:
    return Refusal(
        Reason.SMT,
        f"SMT Alignment Error: requested {count} cpus, but the cores of {CpuSet(owned)} differ in"
        " size, and no whole ones that include its must-keep set make that many",
        "request another number of CPUs, or recreate the pod",
    )


def misaligned(
    tables: Tables, policy: Policy, providers: Sequence[Hints], why: str = ""
) -> Refusal:
    """Refuse under a strict policy, saying what each resource has and what would help."""
    single = policy.topology is TopologyPolicy.SINGLE_NODE
    nodes = "one NUMA node" if single else "the same, fewest NUMA nodes"
    needs = why or f"needs {nodes} for everything"
    facts = "; ".join(_facts(tables, policy, provider) for provider in providers)
    advice = f"lower the request, make room on those nodes, or {_RELAX}"
    if _devices_are_too_far_apart(providers, single):
        advice = f"no room would help with devices that lie so far apart; {_RELAX}"
    return Refusal(Reason.TOPOLOGY, f"{_NO_LOCALITY}: {policy.topology} {needs}; {facts}", advice)


def memory_misaligned(memory: MemoryHints, home: NodeMask) -> Refusal:
    return Refusal(
        Reason.TOPOLOGY,
        f"{_NO_LOCALITY}: {memory.policy.topology} keeps its memory on {_shortage(memory, [home])}",
        f"lower the request, or {_RELAX}",
    )


def not_enough_memory(memory: MemoryHints) -> Refusal:
    advice = "lower the request, or remove a Guaranteed pod from this node"
    options = [memory.tables.all_nodes]
    if not memory.lacks(memory.tables.all_nodes):
        options = memory.usable()
        advice = f"a NUMA node in use can only be shared as the same set of nodes, so {advice}"
    return Refusal(Reason.NOT_ENOUGH_MEMORY, f"not enough on {_shortage(memory, options)}", advice)


def _shortage(memory: MemoryHints, options: list[NodeMask]) -> str:
    """Say what is requested, used and there, in the one of `options` that comes closest."""
    nodes = min(options, key=memory.missing)
    found = "; ".join(map(str, memory.lacks(nodes)))
    return f"NUMA {describe([nodes])}: {found or 'in use by containers on other sets of nodes'}"


def _devices_are_too_far_apart(providers: Sequence[Hints], single: bool) -> bool:
    places = {it.liked[0] for it in providers if isinstance(it, ListedHints)}
    widths = [1] if single else [it.width for it in providers if isinstance(it, CpuHints)]
    return len(places) > 1 or any(nodes.bit_count() > most for nodes in places for most in widths)


def _facts(tables: Tables, policy: Policy, provider: Hints) -> str:
    """Say where one resource could be served, or what it lacks."""
    single = policy.topology is TopologyPolicy.SINGLE_NODE
    if isinstance(provider, CpuHints):
        rooms = sorted(provider.amounts.items(), key=lambda item: -item[1])
        shown = sorted(rooms[:_MOST_NODES_SHOWN])
        free = ", ".join(f"{describe([node])} has {room}" for node, room in shown)
        if len(rooms) > len(shown):
            free += ", and no other has more"
        available = provider.free.bit_count()
        if provider.count > available:
            return f"{_too_few(provider.count, available)} ({free})"
        cpus = provider.free
        width = "one node" if provider.width == 1 else f"{provider.width} nodes"
        whole = " in whole cores" if policy.whole_cores and tables.cores.whole(cpus) == cpus else ""
        return f"CPUs: requested={provider.count}, a size for {width}; available{whole}: {free}"
    liked = [nodes for nodes in provider.preferred() if not single or nodes.bit_count() == 1]
    if isinstance(provider, MemoryHints) and not liked:
        return _shortage(provider, [provider.required] if provider.required else tables.every_node)
    return f"{provider.name}: {describe(provider.preferred())}"


def not_reusable(keep: CpuSet, reusable: CpuSet, remark: str, advice: str) -> Refusal:
    problem = f"requested CPUs to be retained {keep} are not a subset of reusable CPUs"
    return Refusal(Reason.MUST_KEEP, f"{problem} {reusable or 'none'}{remark}", advice)


def must_keep(keep: CpuMask, count: int, needed: int, reusable: CpuMask) -> Refusal:
    cores = " in whole cores" if needed > keep.bit_count() else ""
    return not_reusable(
        CpuSet(keep),
        CpuSet(reusable),
        f": requested={count}, must keep={needed}{cores}",
        f"request at least {needed} CPUs, or reduce the must-keep set with `nri-cpuset keep`",
    )
