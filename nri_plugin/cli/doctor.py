"""`nri-cpuset doctor`."""

from __future__ import annotations

import sys
from dataclasses import asdict
from pathlib import Path

import click

from nri_plugin.cli.checklist import print_findings
from nri_plugin.cli.options import config_option, echo_json, json_option
from nri_plugin.errors import UserError
from nri_plugin.setup.checks import examine, failures
from nri_plugin.setup.checks.finding import fail
from nri_plugin.setup.facts import NodeFacts


@click.command()
@config_option
@json_option
def doctor(config_path: Path | None, as_json: bool) -> None:
    """Check that this node is set up correctly, and say how to fix what is not.

    Changes nothing, and works while the daemon is down. Exits with 1 if a check fails.

    \b
    Example:
      sudo nri-cpuset doctor
    """
    try:
        findings = examine(NodeFacts(config_path))
    except UserError as error:
        findings = {"config": fail(str(error), "Correct it; the other checks need its paths.")}
    failed = failures(findings)
    if as_json:
        checks = [{"name": name, **asdict(finding)} for name, finding in findings.items()]
        echo_json({"ok": not failed, "checks": checks})
    else:
        print_findings(findings)
        click.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    if failed:
        sys.exit(1)
