"""`nri-cpuset install`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from nri_plugin.cli.checklist import dry_run_option, print_findings, take_steps
from nri_plugin.cli.options import config_option
from nri_plugin.config.kubelet_files import kubelet_is_static
from nri_plugin.errors import UserError
from nri_plugin.setup.checks import ESSENTIAL, examine, failures
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.service_unit import Installation, fitted_unit
from nri_plugin.setup.steps import install_steps, require_root

STANDING_BY = 3
CHECKS_FAILED = 4


@click.command()
@config_option
@dry_run_option
def install(config_path: Path | None, dry_run: bool) -> None:
    """Check the node, write the unit and a first config, and start the service.

    Run it again after an upgrade: the config is kept, and no container moves. It never edits
    kubelet's or containerd's config, but prints the changes that they need.

    Exits with 0 if the daemon is active and no check fails, 3 if it stands by for kubelet's static
    policy, 4 if it is active but a check fails, and 1 if it could not be installed.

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
    started = node.host.is_live and not dry_run
    # The daemon goes by kubelet's state file, which follows the settings at kubelet's next start.
    standby = kubelet_is_static(node.paths) if started else node.has_static_policy
    if dry_run:
        click.echo("Nothing was changed.")
    elif not started:
        click.echo(f"Installed under {node.host.root}, where no service is started.")
    elif standby:
        click.echo("Installed, but standing by: it pins nothing while kubelet's policy is static.")
    else:
        click.echo("Installed. `nri-cpuset status` shows who holds which CPUs.")
    if failed:
        click.echo(f"Still to fix, as shown above: {', '.join(failed)}.")
    if standby or failed:
        sys.exit(STANDING_BY if standby else CHECKS_FAILED)
