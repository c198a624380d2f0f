"""Printing the findings and steps of `doctor`, `install` and `uninstall`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import click

from nri_plugin.cli.options import wrapped
from nri_plugin.setup.checks.finding import Finding, Verdict

if TYPE_CHECKING:
    from nri_plugin.setup.steps import SetupStep  # `doctor` takes none, and need not load them.

_COLOURS = {Verdict.OK: "green", Verdict.WARN: "yellow", Verdict.FAIL: "red"}

dry_run_option = click.option("--dry-run", is_flag=True, help="Show the steps. Change nothing.")


def print_findings(findings: Mapping[str, Finding]) -> None:
    for name, finding in findings.items():
        verdict = click.style(f"{finding.verdict.upper():<4}", _COLOURS[finding.verdict], bold=True)
        first, *rest = wrapped(finding.detail, 21)
        click.echo(f"{verdict}  {name:<13}  {first}")
        for line in rest:
            click.echo(" " * 21 + line)
        for line in finding.fix.splitlines():
            # Lines to paste stay whole.
            for part in [line] if line.startswith(" ") else wrapped(line, 6):
                click.echo(" " * 6 + part)


def take_steps(steps: Iterable[SetupStep], dry_run: bool) -> None:
    # All are worked out first: a step changes the files from which later ones are derived.
    planned = list(steps)
    for cost in filter(None, (step.cost for step in planned)):
        click.echo(f"Warning: {cost}\n")
    for step in planned:
        click.echo(f"Would {step.summary}" if dry_run else f"- {step.summary}")
        for line in step.preview.splitlines() if dry_run else step.take():
            click.echo(f"    {line}".rstrip())
