"""`nri-cpuset install`."""

from __future__ import annotations

from pathlib import Path

import click

from nri_plugin.cli.checklist import dry_run_option, print_findings, take_steps
from nri_plugin.cli.options import config_option
from nri_plugin.errors import UserError
from nri_plugin.setup.checks import ESSENTIAL, examine, failures
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.service_unit import Installation, fitted_unit
from nri_plugin.setup.steps import install_steps, require_root


@click.command()
@config_option
@dry_run_option
def install(config_path: Path | None, dry_run: bool) -> None:
    """Check the node, write the unit and a first config, and start the service.

    Run it again after an upgrade: the config is kept, and no container moves. It never edits
    kubelet's or containerd's config, but prints the changes that they need.

    \b
    Example:
      sudo nri-cpuset install --dry-run
    """
    node = NodeFacts(config_path, installing=True)
    if not dry_run:
        require_root(node)
    findings = examine(node)
    del findings["daemon"]
    print_findings(findings)
    click.echo()
    failed = failures(findings)
    if blocking := [name for name in failed if name in ESSENTIAL]:
        raise UserError(f"nothing was changed; first fix what failed above: {', '.join(blocking)}")

    installation = Installation.running()
    unit, warnings = fitted_unit(node, installation)
    take_steps(install_steps(node, installation, unit), dry_run)
    click.echo()
    for warning in warnings:
        click.echo(f"Warning: {warning}")
    if dry_run:
        click.echo("Nothing was changed.")
    elif not node.host.is_live:
        click.echo(f"Installed under {node.host.root}, where no service is started.")
    else:
        click.echo("Installed. `nri-cpuset status` shows who holds which CPUs.")
    if failed:
        click.echo(f"Still to fix, as shown above: {', '.join(failed)}.")
