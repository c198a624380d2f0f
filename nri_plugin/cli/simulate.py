"""`nri-cpuset simulate`."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nri_plugin.cli.options import complete_machine, echo_json, echo_warning, json_option

if TYPE_CHECKING:
    from nri_plugin.simulation.several import ClusterResult

MAX_NODES = 32
DEFAULT_MACHINE = "xeon-2s-128"
EXAMPLES = Path(__file__).parent.parent / "simulation" / "examples.yaml"


@click.command()
@click.argument("manifests", nargs=-1, metavar="[MANIFEST]...", type=click.Path(allow_dash=True))
@click.option(
    "--machine",
    "shape",
    default=DEFAULT_MACHINE,
    show_default=True,
    metavar="NAME|FILE",
    shell_complete=complete_machine,
    help="A bundled machine, or the output of `topology --json`.",
)
@click.option(
    "--has",
    "equipment",
    multiple=True,
    metavar="NAME=AMOUNT",
    help="Give it memory, huge pages or an extended resource: nvidia.com/gpu=4, or "
    "hugepages-1Gi=16Gi@0 for NUMA node 0 alone. May be repeated.",
)
@click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Take the policy from this config file. Its paths are not used.",
)
@click.option(
    "--nodes",
    type=click.IntRange(1, MAX_NODES),
    metavar="N",
    help="Make N such nodes, and place each pod as `nri-cpuset scheduler` would.",
)
@click.option("--compare", is_flag=True, help="Run with `aligned` and with `kubelet` placement.")
@json_option
def simulate(
    manifests: tuple[str, ...],
    shape: str,
    equipment: tuple[str, ...],
    config_path: Path | None,
    nodes: int | None,
    compare: bool,
    as_json: bool,
) -> None:
    """Run the real daemon on a made-up node, and show who gets which CPUs.

    Pods start in the order given; `-` is standard input, and without a manifest some examples run.
    A pod that appears again with another size is resized. One that appears with
    `metadata.deletionTimestamp` is deleted. Needs no root and no cluster.

    \b
    Example:
      nri-cpuset simulate pods.yaml --machine epyc-genoa-nps1-384 --compare
    """
    from nri_plugin.manifests.reader import read_pods
    from nri_plugin.placement.policy import Strategy
    from nri_plugin.simulation.equipment import equip, read_policy
    from nri_plugin.simulation.machine_file import load_machine
    from nri_plugin.simulation.results import outcome_json
    from nri_plugin.simulation.scenario import play

    if nodes and compare:
        raise click.UsageError("--compare is for a single node, so it cannot go with --nodes")
    machine, extended = equip(load_machine(shape), equipment)
    policy = read_policy(config_path) if config_path else {}
    pods = read_pods(manifests or [EXAMPLES], echo_warning)
    # Unwind, so that the daemon and its directory go with us.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if nodes:
        from nri_plugin.simulation.several import play_on_several

        played = play_on_several(nodes, machine, policy, pods, extended)
        _show_several(machine.name, played, as_json)
        return
    variants = [{**policy, "placement": each} for each in Strategy] if compare else [policy]
    outcomes = [play(machine, settings, pods, extended) for settings in variants]
    if as_json:
        reports = {
            each.rules.policy.strategy: outcome_json(machine.name, each) for each in outcomes
        }
        echo_json(reports if compare else reports.popitem()[1])
        return
    from nri_plugin.cli.drawing.simulate import draw

    if not manifests:
        click.echo("These are example pods. Name a manifest, or `-` for standard input.\n")
    draw(machine.name, outcomes)


def _show_several(machine: str, played: ClusterResult, as_json: bool) -> None:
    if as_json:
        from nri_plugin.simulation.results import outcome_json

        nodes = {name: outcome_json(machine, each) for name, each in played.nodes.items()}
        echo_json({"nodes": nodes, "unscheduled": played.unscheduled})
    else:
        from nri_plugin.cli.drawing.simulate import draw_several

        draw_several(machine, played.nodes, played.unscheduled)
