"""What the user says of the simulated node, beyond its shape."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nri_plugin.config import schema
from nri_plugin.config.values import keyed
from nri_plugin.errors import UserError
from nri_plugin.manifests.spec import read_amount
from nri_plugin.placement.quantity import format_bytes, parse_quantity
from nri_plugin.placement.resources import HUGEPAGES, MEMORY, Resources
from nri_plugin.topology.cpuset import NodeSet
from nri_plugin.topology.machine import Machine, NumaNode

_OF_THE_CLUSTER = ("kubeconfig", "nodeName", "publishTopology", "evictRefusedAfter")
_OF_THE_REAL_NODE = (
    *schema.PATH_KEYS,
    *_OF_THE_CLUSTER,
    "metricsAddress",
    "hostIsolation",
    "whileAway",
)


def read_policy(path: Path) -> dict[str, object]:
    """Read the keys of a config file that decide placement, and leave out those that name paths."""
    content = schema.read_settings(path)
    schema.config_from(content, path)  # So that errors name this file, and not our copy.
    settings = keyed(content.items(), schema.KEYS)
    return {key: value for key, value in settings.items() if key not in _OF_THE_REAL_NODE}


def equip(machine: Machine, items: Iterable[str]) -> tuple[Machine, Resources]:
    """Apply each `NAME=AMOUNT[@NODES]`. Returns the machine, and its extended resources."""
    nodes, extended = dict(machine.numa), {}
    for item in items:
        resource, equals, rest = item.partition("=")
        quantity, at, where = rest.partition("@")
        try:
            if not equals:
                raise ValueError("expected NAME=AMOUNT, such as nvidia.com/gpu=4")
            name, amount = read_amount(resource.strip(), quantity)
            if name == MEMORY or name.startswith(HUGEPAGES):
                nodes |= _spread(name, amount, _chosen(nodes, where if at else None))
            elif "/" not in name:
                raise ValueError("only memory, huge pages and extended resources can be given")
            elif at:
                raise ValueError("an extended resource is only counted, so it has no NUMA node")
            else:
                extended[name] = amount
        except ValueError as error:
            raise UserError(f"--has {item!r:.100}: {error}") from error
    for node in nodes.values():
        if sum(size * pages for size, pages in node.hugepages.items()) > node.memory_bytes:
            raise UserError(
                f"NUMA node {node.id} has {format_bytes(node.memory_bytes)} of memory, "
                "which is less than its huge pages take"
            )
    equipped = Machine(machine.name, machine.cpus.values(), nodes.values(), machine.isolated)
    return equipped, Resources(scalars=extended)


def _chosen(nodes: dict[int, NumaNode], where: str | None) -> list[NumaNode]:
    if where is None:
        return [node for node in nodes.values() if node.memory_bytes] or list(nodes.values())
    named = NodeSet.parse(where)
    if not named or not named <= NodeSet.of(nodes):
        raise ValueError(f"the machine's NUMA nodes are {NodeSet.of(nodes)}")
    return [nodes[node] for node in named]


def _spread(name: str, amount: int, nodes: list[NumaNode]) -> dict[int, NumaNode]:
    if name == MEMORY:
        return {node.id: replace(node, memory_bytes=amount // len(nodes)) for node in nodes}
    size = int(parse_quantity(name.removeprefix(HUGEPAGES)))
    if amount % size:
        raise ValueError(f"the amount is in bytes, such as 8Gi, and a multiple of {size}")
    each, extra = divmod(amount // size, len(nodes))
    return {
        node.id: replace(node, hugepages={**node.hugepages, size: each + (index < extra)})
        for index, node in enumerate(nodes)
    }
