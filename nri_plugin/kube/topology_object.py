"""A node's NodeResourceTopology: zones for scheduler-plugins, and attributes for our extender."""

from __future__ import annotations

from typing import Any

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.near import Ports
from nri_plugin.allocation.published import memory_in_use, write_node
from nri_plugin.engine.mode import Mode
from nri_plugin.placement.policy import CpuOption, TopologyPolicy
from nri_plugin.placement.resources import CPU, MEMORY, NOTHING, Booking, hugepage_name
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import NumaNode, default_distance

API_VERSION = "topology.node.k8s.io/v1alpha2"
TOPOLOGIES = f"/apis/{API_VERSION}/noderesourcetopologies"
MAX_ZONES = 64
"""scheduler-plugins indexes arrays of this length by a zone's number."""

_USUAL_MAX_NUMA_NODES = 8


def topology_object(
    books: Books, mode: Mode, name: str, fingerprint: str, ports: Ports | None = None
) -> dict[str, Any]:
    """Return the object that describes these books. Equal books give equal objects."""
    policy = books.rules.policy
    # In standby the books are empty. Under the policy `none`, nobody filters by the zones.
    zones = [] if mode.standby else _zones(books)
    attributes = {
        "topologyManagerPolicy": str(policy.topology if zones else TopologyPolicy.NONE),
        "topologyManagerScope": str(policy.scope),
        "topologyManagerMaxNUMANodes": str(max(len(zones), _USUAL_MAX_NUMA_NODES)),
        "nodeTopologyPodsFingerprint": fingerprint,
        "nodeTopologyPodsFingerprintMethod": "all",
        **write_node(books, "standby" if mode.standby else mode.name.lower(), ports),
    }
    return {
        "apiVersion": API_VERSION,
        "kind": "NodeResourceTopology",
        "metadata": {"name": name},
        "attributes": [{"name": key, "value": value} for key, value in attributes.items()],
        "zones": zones,
    }


def _zones(books: Books) -> list[dict[str, Any]]:
    """List a zone for every number up to the highest, since a gap would crash its reader."""
    machine, used = books.rules.machine, memory_in_use(books)
    count = max((node + 1 for node in machine.numa if node < MAX_ZONES), default=0)
    nodes = [machine.numa.get(number) or NumaNode(number) for number in range(count)]
    return [
        {
            "name": f"node-{node.id}",
            "type": "Node",
            "costs": [
                {"name": f"node-{n}", "value": node.distances.get(n, default_distance(node.id, n))}
                for n in range(count)
            ],
            "resources": [_cpus(books, node), *_memory(books, node, used)],
        }
        for node in nodes
    ]


def _cpus(books: Books, node: NumaNode) -> dict[str, str]:
    """Count as available the most CPUs that one container without annotations would get there."""
    rules, gone = books.rules, books.taken | books.held
    cpus = rules.machine.cpus_by_node.get(node.id, EMPTY)
    free, pool = (cpus & books.grantable) - gone, books.shareable - gone
    kinds = [free - rules.isolated]
    if CpuOption.PREFER_ISOLATED in rules.policy.options:
        kinds.append(free & rules.isolated)

    def most(kind: CpuSet) -> int:
        step = 1
        if rules.policy.whole_cores:
            kind = CpuSet.union(core for core in rules.machine.cores.values() if core <= kind)
            step = rules.machine.threads_per_core
        # The shared pool is never left empty.
        return max(len(kind) - step * (pool <= kind), 0)

    return _resource(CPU, len(cpus), len(cpus & books.grantable), max(map(most, kinds)))


def _memory(books: Books, node: NumaNode, used: Booking) -> list[dict[str, str]]:
    """List memory and every size of huge page: a resource that no zone has fails the node."""
    sizes = sorted({size for each in books.rules.machine.numa.values() for size in each.hugepages})
    pages = {hugepage_name(size): size * node.hugepages.get(size, 0) for size in sizes}
    allocatable = books.rules.capacity.get(node.id, NOTHING)
    left = (allocatable - used.get(node.id, NOTHING)).most(NOTHING)
    return [
        _resource(name, capacity, allocatable.amount(name), left.amount(name))
        for name, capacity in {MEMORY: node.memory_bytes, **pages}.items()
    ]


def _resource(name: str, capacity: int, allocatable: int, available: int) -> dict[str, str]:
    amounts = {"capacity": capacity, "allocatable": allocatable, "available": available}
    return {"name": name} | {key: str(amount) for key, amount in amounts.items()}
