"""The machine, as sysfs describes it.

Any file may be missing, and ids repeat or read -1 on some platforms. So the lists of siblings
decide what belongs together, and the kernel's ids only name the groups, where they can.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path

from nri_plugin.config.paths import HostPaths
from nri_plugin.errors import UserError
from nri_plugin.host.kernelfile import names_in, read_text
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode, default_distance

_CPU = "sys/devices/system/cpu"
_NODE = "sys/devices/system/node"
# Cores of one kind differ by a few percent in capacity; efficiency cores have a quarter less.
_SLOW_BELOW = 0.8


def read_machine(host_root: Path) -> Machine:
    base = _at(host_root, _CPU)
    online = _online(host_root)
    if not online:
        raise UserError(f"found no online CPUs in {base}")

    socket_of = _sockets(base, online)
    node_dirs = _numbered(_at(host_root, _NODE), "node")
    node_of = _nodes(node_dirs, socket_of)
    l3_of = _l3s(base, online, socket_of)

    def core_id(cpu: int) -> Hashable:
        number = _number(f"{base}/cpu{cpu}/topology/core_id")
        return cpu if number is None else (socket_of[cpu], node_of[cpu], number)

    cores = _groups(
        online, lambda cpu: _siblings(base, cpu, "thread_siblings_list", "core_cpus_list"), core_id
    )
    slow = _slow(host_root, cores)
    cpus = (
        Cpu(cpu, core.lowest, l3_of[cpu], node_of[cpu], socket_of[cpu], cpu in slow)
        for core in cores
        for cpu in core
    )
    name = _text(_at(host_root, "proc/sys/kernel/hostname")) or "host"
    return Machine(name, cpus, _memory(host_root, node_dirs), isolated_at_boot(host_root))


def isolated_at_boot(host_root: Path) -> CpuSet:
    """Return the CPUs of `isolcpus`, whatever the config's `isolatedCPUs` says."""
    return _cpulist(f"{_at(host_root, _CPU)}/isolated")


def present_cpus(host_root: Path) -> CpuSet:
    """Return the CPUs that the machine has, online or not."""
    base = _at(host_root, _CPU)
    listed = _cpulist(f"{base}/present") or _cpulist(f"{base}/offline")
    return listed | _online(host_root) | CpuSet.of(_numbered(base, "cpu"))


def fingerprint(host_root: Path) -> object:
    """Return a value that changes when CPUs go on or offline, or the huge pages change."""
    node_dirs = _numbered(_at(host_root, _NODE), "node")
    places = node_dirs.values() or [_at(host_root, "sys/kernel/mm")]
    return _online(host_root), [_hugepages(place) for place in places]


def free_hugepages(host_root: Path, node: int) -> dict[int, int]:
    """Count a NUMA node's free huge pages, by page size in bytes."""
    sizes = _numbered(_at(host_root, f"{_NODE}/node{node}/hugepages"), "hugepages-", "kB")
    counts = {size * 1024: _number(f"{path}/free_hugepages") for size, path in sizes.items()}
    return {size: count for size, count in counts.items() if count is not None}


def nodes_with_ordinary_memory(host_root: Path) -> NodeSet:
    """Return the nodes whose memory is for anyone. A GPU's is online only as movable."""
    return _cpulist(_at(host_root, f"{_NODE}/has_normal_memory"))


def _online(host_root: Path) -> CpuSet:
    base = _at(host_root, _CPU)
    return _cpulist(f"{base}/online") or CpuSet.of(
        cpu for cpu, path in _numbered(base, "cpu").items() if _text(f"{path}/online") != "0"
    )


def _groups(
    online: CpuSet, siblings: Callable[[int], CpuSet], key: Callable[[int], Hashable]
) -> list[CpuSet]:
    """Split `online` by lists of siblings, reading one for each group; without one, by `key`."""
    listed = []
    keyed: dict[Hashable, CpuSet] = {}
    left = online
    while left:
        cpu = left.lowest
        group = siblings(cpu) & left
        if cpu in group:
            listed.append(group)
        else:
            group, name = CpuSet.of([cpu]), key(cpu)
            keyed[name] = keyed.get(name, EMPTY) | group
        left -= group
    return [*listed, *keyed.values()]


def _named(groups: list[CpuSet], kernel_id: Callable[[int], int | None]) -> dict[int, int]:
    """Number each CPU's group: by the kernel's ids if they tell groups apart, else in order."""
    groups = sorted(groups, key=lambda group: group.lowest)
    ids = [number for group in groups if (number := kernel_id(group.lowest)) is not None]
    names = ids if len(set(ids)) == len(groups) else range(len(groups))
    return {cpu: name for name, group in zip(names, groups, strict=True) for cpu in group}


def _sockets(base: str, online: CpuSet) -> dict[int, int]:
    def package(cpu: int) -> int | None:
        return _number(f"{base}/cpu{cpu}/topology/physical_package_id")

    def siblings(cpu: int) -> CpuSet:
        return _siblings(base, cpu, "core_siblings_list", "package_cpus_list")

    return _named(_groups(online, siblings, package), package)


def _l3s(base: str, online: CpuSet, socket_of: dict[int, int]) -> dict[int, int]:
    @cache
    def directory(cpu: int) -> str | None:
        caches = reversed(_numbered(f"{base}/cpu{cpu}/cache", "index").items())
        return next((path for n, path in caches if (_number(f"{path}/level") or n) == 3), None)

    def siblings(cpu: int) -> CpuSet:
        return _cpulist(f"{path}/shared_cpu_list") if (path := directory(cpu)) else EMPTY

    def cache_id(cpu: int) -> int | None:
        return _number(f"{path}/id") if (path := directory(cpu)) else None

    if not any(siblings(cpu) or cache_id(cpu) is not None for cpu in online):
        return socket_of
    return _named(_groups(online, siblings, lambda cpu: (socket_of[cpu], cache_id(cpu))), cache_id)


def _nodes(node_dirs: dict[int, str], socket_of: dict[int, int]) -> dict[int, int]:
    node_of = {
        cpu: node
        for node, path in node_dirs.items()
        for cpu in _cpulist(f"{path}/cpulist") or _numbered(path, "cpu")
        if cpu in socket_of
    }
    # A CPU whose own node is offline has to use another's memory: its socket's, if possible.
    by_socket = {socket_of[cpu]: node for cpu, node in reversed(node_of.items())}
    first = min(node_of.values() or node_dirs, default=0)
    return {
        cpu: node_of.get(cpu, by_socket.get(socket, first)) for cpu, socket in socket_of.items()
    }


def _memory(host_root: Path, node_dirs: dict[int, str]) -> list[NumaNode]:
    if not node_dirs:
        pages = _hugepages(_at(host_root, "sys/kernel/mm"))
        return [NumaNode(0, _total(_at(host_root, "proc")), {0: default_distance(0, 0)}, pages)]
    nodes = []
    for node, path in node_dirs.items():
        # A row is in the order of the nodes, whatever their ids.
        row = [int(word) for word in _text(f"{path}/distance").split() if word.isdecimal()]
        if len(row) != len(node_dirs):
            row = [default_distance(node, other) for other in node_dirs]
        distances = dict(zip(node_dirs, row, strict=True))
        nodes.append(NumaNode(node, _total(path), distances, _hugepages(path)))
    return nodes


def _total(directory: str) -> int:
    match = re.search(r"MemTotal:\s*([0-9]+) kB", _text(f"{directory}/meminfo"))
    return int(match[1]) * 1024 if match else 0


def _hugepages(directory: str) -> dict[int, int]:
    sizes = _numbered(f"{directory}/hugepages", "hugepages-", "kB")
    return {
        size * 1024: pages
        for size, path in sizes.items()
        if (pages := _number(f"{path}/nr_hugepages"))
    }


def _slow(host_root: Path, cores: list[CpuSet]) -> CpuSet:
    online = CpuSet.union(cores)
    if fast := _cpulist(_at(host_root, "sys/devices/cpu_core/cpus")) & online:
        return online - fast
    if slow := _cpulist(_at(host_root, "sys/devices/cpu_atom/cpus")) & online:
        return EMPTY if slow == online else slow
    capacities = {}
    for core in cores:
        # The kernel gives every CPU a capacity, or none.
        if not (capacity := _number(_at(host_root, f"{_CPU}/cpu{core.lowest}/cpu_capacity"))):
            return EMPTY
        capacities[core] = capacity
    threshold = _SLOW_BELOW * max(capacities.values())
    return CpuSet.union(core for core, capacity in capacities.items() if capacity < threshold)


def _siblings(base: str, cpu: int, name: str, newer_name: str) -> CpuSet:
    directory = f"{base}/cpu{cpu}/topology"
    return _cpulist(f"{directory}/{name}") or _cpulist(f"{directory}/{newer_name}")


def _numbered(directory: str, prefix: str, suffix: str = "") -> dict[int, str]:
    """Return the paths of entries such as `node3`, by their number, ascending."""
    pattern = re.compile(f"{prefix}([0-9]+){suffix}")
    matches = filter(None, map(pattern.fullmatch, names_in(directory)))
    return dict(sorted((int(match[1]), f"{directory}/{match[0]}") for match in matches))


def _at(host_root: Path, name: str) -> str:
    return str(HostPaths(host_root).ours(name))


def _text(path: str) -> str:
    return read_text(path) or ""


def _number(path: str) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


def _cpulist(path: str) -> CpuSet:
    return CpuSet.parse_or_empty(_text(path))
