"""Machines as JSON: the bundled shapes, and what `topology --json` prints."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from nri_plugin.config.userfile import is_absent, read_bounded
from nri_plugin.errors import UserError, suggest
from nri_plugin.topology.cpuset import LIMIT, CpuSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

MAX_BYTES = 16 << 20
_BUNDLED = Path(__file__).parent / "machines"

_Id = Annotated[int, msgspec.Meta(ge=0, lt=LIMIT)]
_Amount = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class _Cpu(_Entry):
    cpu: _Id
    core: int
    l3: int
    numa: _Id
    socket: int
    slow: bool = False


class _Node(_Entry):
    id: _Id
    memory_bytes: _Amount
    distances: list[_Amount]
    hugepages: dict[Annotated[int, msgspec.Meta(gt=0)], _Amount] = {}


class _File(_Entry):
    name: str
    cpus: Annotated[list[_Cpu], msgspec.Meta(min_length=1)]
    numa: list[_Node]
    isolated: str = ""


def bundled_machines() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.json"))


def load_machine(name_or_path: str) -> Machine:
    """Load a bundled machine by its name, or any machine from a JSON file."""
    names = bundled_machines()
    path = _BUNDLED / f"{name_or_path}.json" if name_or_path in names else Path(name_or_path)
    if is_absent(path):
        raise UserError(
            f"{name_or_path!r} is neither a file nor a bundled machine"
            + suggest(name_or_path, names)
        )
    try:
        content = json.loads(read_bounded(path, MAX_BYTES))
        return _machine(msgspec.convert(content, _File, strict=False))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(
            f"{path} does not describe a machine as `nri-cpuset topology --json` does: {error}"
        ) from error


def _machine(file: _File) -> Machine:
    node_ids = [node.id for node in file.numa]
    if len({cpu.cpu for cpu in file.cpus}) < len(file.cpus):
        raise ValueError("a CPU is listed twice")
    if len(set(node_ids)) < len(node_ids):
        raise ValueError("a NUMA node is listed twice")
    if missing := {cpu.numa for cpu in file.cpus}.difference(node_ids):
        raise ValueError(f"NUMA node {min(missing)} has CPUs, but is not listed under `numa`")
    if any(len(node.distances) != len(node_ids) for node in file.numa):
        raise ValueError("every NUMA node needs one distance for each node")

    lowest: dict[tuple[int, int, int], int] = {}
    cpus = []
    for each in sorted(file.cpus, key=lambda each: each.cpu):
        core = lowest.setdefault((each.socket, each.numa, each.core), each.cpu)
        cpus.append(Cpu(each.cpu, core, each.l3, each.numa, each.socket, each.slow))
    nodes = (
        NumaNode(n.id, n.memory_bytes, dict(zip(node_ids, n.distances, strict=True)), n.hugepages)
        for n in file.numa
    )
    return Machine(file.name, cpus, nodes, CpuSet.parse(file.isolated))


def machine_json(machine: Machine) -> dict[str, Any]:
    """Describe a machine in the form that `load_machine` reads, without keys for what it lacks."""
    file = _File(
        machine.name,
        [_Cpu(c.id, c.core, c.l3, c.numa, c.socket, c.slow) for c in machine.cpus.values()],
        [
            _Node(
                node.id,
                node.memory_bytes,
                [node.distances[other] for other in machine.numa],
                {size: pages for size, pages in node.hugepages.items() if pages},
            )
            for node in machine.numa.values()
        ],
        str(machine.isolated),
    )
    result: dict[str, Any] = msgspec.to_builtins(file, str_keys=True)
    return result
