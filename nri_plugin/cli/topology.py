"""`nri-cpuset topology`."""

from __future__ import annotations

from collections.abc import Sized
from pathlib import Path

import click

from nri_plugin.cli.options import complete_machine, config_option, echo_json, json_option
from nri_plugin.config.schema import load_config
from nri_plugin.host.sysfs import read_machine
from nri_plugin.placement.quantity import format_bytes
from nri_plugin.simulation.machine_file import load_machine, machine_json
from nri_plugin.topology.cpuset import NodeSet
from nri_plugin.topology.machine import Machine, NumaNode
from nri_plugin.wording import counted


@click.command()
@click.option(
    "--host-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Read DIR/sys.  [default: the config's hostRoot]",
)
@click.option(
    "--machine",
    "shape",
    metavar="NAME|FILE",
    shell_complete=complete_machine,
    help="Show a bundled or saved machine.",
)
@config_option
@json_option
def topology(
    host_root: Path | None, shape: str | None, config_path: Path | None, as_json: bool
) -> None:
    """Show the machine's sockets, NUMA nodes, L3 caches and cores.

    \b
    Example, to try pods on a copy of this node:
      nri-cpuset topology --json > node.json
      nri-cpuset simulate --machine node.json
    """
    if shape is not None and host_root is not None:
        raise click.UsageError("give --machine or --host-root, not both")
    if shape is not None:
        machine = load_machine(shape)
    else:
        machine = read_machine(host_root or load_config(config_path).host_root)
    if as_json:
        echo_json(machine_json(machine))
    else:
        _draw(machine)


def _draw(machine: Machine) -> None:
    from nri_plugin.cli.drawing import columns, plain_console
    from nri_plugin.cli.drawing.cpumap import cpu_map

    counts: dict[str, Sized] = {
        "socket": machine.sockets,
        "NUMA node": machine.numa,
        "L3 cache": machine.l3s,
        "core": machine.cores,
        "CPU": machine.cpus,
    }
    console = plain_console()
    console.print(", ".join(counted(len(ids), noun) for noun, ids in counts.items()), end="\n\n")
    console.print(cpu_map(machine, isolated=machine.isolated, width=console.width), end="\n\n")

    rows = [
        (
            str(node.id),
            str(len(machine.cpus_by_node.get(node.id, ()))),
            f"{node.memory_bytes / 2**30:.1f} GiB" if node.memory_bytes else "-",
            ", ".join(f"{n} x {format_bytes(size)}" for size, n in node.hugepages.items()) or "-",
            _nearest(node),
        )
        for node in machine.numa.values()
    ]
    console.print(columns(("Node", "CPUs", "Memory", "Huge pages", "Nearest"), rows))


def _nearest(node: NumaNode) -> str:
    others = {other: distance for other, distance in node.distances.items() if other != node.id}
    if not others:
        return "-"
    least = min(others.values())
    return f"{NodeSet.of(other for other in others if others[other] == least)} at {least}"
