"""The `nri-cpuset` command. Each of SUMMARIES is a module here, imported only when it runs.

The other modules are what several of them share, and `drawing` has all that needs rich.
"""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any

import click

from nri_plugin import __version__
from nri_plugin.errors import UserError, suggest

SUMMARIES = {
    "run": "Run the daemon.",
    "simulate": "Try pods on a made-up node. Needs no root and no cluster.",
    "topology": "Show the machine's sockets, NUMA nodes, caches and cores.",
    "status": "Show who holds which CPUs.",
    "events": "Show what happened.",
    "explain": "Say why a container has its CPUs, or was refused.",
    "noise": "Show what else runs on a container's CPUs.",
    "plan": "Show what pods would get on this node now.",
    "keep": "Name CPUs that a shrink must leave to a container.",
    "nodes": "Show the room on each node of the cluster.",
    "scheduler": "Run the extender for a second kube-scheduler.",
    "doctor": "Check that this node is set up correctly.",
    "install": "Set up and start the systemd service.",
    "uninstall": "Remove the service and undo all its settings.",
    "chart": "What the Helm chart's containers run.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUMMARIES:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name
        )
        command.short_help = SUMMARIES[cmd_name]
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # click suggests only among commands that are imported already.
        if args[0] not in SUMMARIES and not ctx.resilient_parsing:
            ctx.fail(f"unknown command {args[0]!r:.60}{suggest(args[0], SUMMARIES)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # click would import every command to read its summary.
        with formatter.section("Commands"):
            formatter.write_dl(list(SUMMARIES.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="nri-cpuset")
def main() -> None:
    """Exclusive, topology-aligned, resizable CPUs for Kubernetes containers.

    \b
    Example:
      nri-cpuset simulate
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
