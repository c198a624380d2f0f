"""`nri-cpuset uninstall`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from nri_plugin.cli.checklist import dry_run_option, take_steps
from nri_plugin.cli.options import config_option
from nri_plugin.enforcement.release import exclusive_containers
from nri_plugin.errors import UserError
from nri_plugin.setup.facts import UNIT_FILE, NodeFacts
from nri_plugin.setup.service_unit import Installation
from nri_plugin.setup.steps import passes_to_pod, require_root, uninstall_steps
from nri_plugin.wording import printable


@click.command()
@config_option
@dry_run_option
@click.option("--force", is_flag=True, help="Go on although exclusive containers are running.")
def uninstall(config_path: Path | None, dry_run: bool, force: bool) -> None:
    """Stop the service, give back every cgroup setting, and remove its files.

    \b
    Example:
      kubectl drain NODE --ignore-daemonsets
      sudo nri-cpuset uninstall
    """
    node = NodeFacts(config_path)
    if not dry_run:
        require_root(node)
    to_pod = passes_to_pod(node)
    if not to_pod and (holders := exclusive_containers(node.paths)):
        names = "".join(f"\n  {printable(name)}" for name in holders)
        problem = (
            "these containers have exclusive CPUs, and their cpusets stay in the runtime's spec "
            f"until they restart, while other pods are let onto those CPUs:{names}"
        )
        if not force:
            raise UserError(
                f"{problem}\nDrain the node first (kubectl drain NODE --ignore-daemonsets), "
                "or use --force"
            )
        click.echo(f"Warning: {problem}")

    config, was_installed = node.installed_config, node.is_installed
    take_steps(uninstall_steps(node, Installation.running()), dry_run)
    if dry_run:
        click.echo("\nNothing was changed.")
        return
    outcome = "Uninstalled" if was_installed else "No service was installed"
    click.echo(f"\n{outcome}. The program itself stays until you delete it.")
    if to_pod:
        click.echo("The settings and the state stay, since the chart's pod carries on with them.")
    state = () if to_pod else (node.paths.state_dir, node.paths.run_dir)
    for path in (config, *state, node.host.ours(f"{UNIT_FILE}.d")):
        if os.path.exists(path):
            click.echo(f"Left {path}, which may hold your own files.")
