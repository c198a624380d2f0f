"""`python -m benchmarks`."""

import compileall
from collections.abc import Iterator
from typing import TextIO

import click

import nri_plugin
from benchmarks import (
    admission,
    api,
    fleet,
    growth,
    interfaces,
    latency,
    new_install,
    placement,
    quiet,
    resources,
    scheduling,
    starting,
    worst,
)
from benchmarks.results import HEADING, Row, chart
from benchmarks.rig import Options
from nri_plugin.errors import UserError
from nri_plugin.wording import printable
from tests.kube.cluster import HOW_TO_INSTALL, installed

THROUGH_THE_SOCKET = {
    "installed": new_install.installed,
    "everything": new_install.everything,
    "interfaces": interfaces.interfaces,
    "create": latency.create,
    "life": latency.life,
    "synchronize": starting.synchronize,
    "start": starting.start,
    "disturbed": latency.disturbed,
    "memory": resources.memory,
    "idle": resources.idle,
    "loaded": resources.loaded,
    "api": api.api,
    "quiet": quiet.quiet,
    "worst": worst.worst,
    "growth": growth.growth,
}
IN_PROCESS = {"placement": placement.main, "admission": admission.main}
SCHEDULING = {
    "bursts": scheduling.bursts,
    "waking": scheduling.waking,
    "spans": scheduling.spans,
    "throughput": fleet.throughput,
    "scale": fleet.scale,
}
"""These take minutes each, and so run only when they are named."""
SECTIONS = (*THROUGH_THE_SOCKET, *IN_PROCESS, *SCHEDULING)
WITH_THE_API = ("installed", "everything", "interfaces", "api")
OURS_ONLY = ("disturbed", "quiet", *WITH_THE_API, *IN_PROCESS, *SCHEDULING)
PROMISES = ("worst", "growth")
"""A miss in these fails the run. They use our commands, so `--plugin` must be an nri-cpuset."""
_AT_LEAST_ONE = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--plugin",
    metavar="COMMAND",
    help="Drive this NRI plugin instead. {socket} stands for the runtime's socket, {root} for the "
    "directory with sys/ and proc/, and {config} for an nri-cpuset config that names both.",
)
@click.option("--rounds", type=_AT_LEAST_ONE, default=Options.rounds, help="Pods to time.")
@click.option("--events", type=_AT_LEAST_ONE, default=Options.events, help="For memory growth.")
@click.option("--seconds", type=_AT_LEAST_ONE, default=Options.seconds, help="For timed runs.")
@click.option(
    "--only",
    type=click.Choice(scheduling.CASES),
    multiple=True,
    metavar="CASE",
    help="Of `bursts` or `spans`, run only this case, as its row names it.",
)
@click.option("--svg", type=click.File("w"), help="Write a chart here.")
def main(
    sections: tuple[str, ...],
    plugin: str | None,
    rounds: int,
    events: int,
    seconds: int,
    only: tuple[str, ...],
    svg: TextIO | None,
) -> None:
    """Measure the real daemon through its socket, and print each figure beside its target.

    The floor is a process that replies with nothing. It gets each request right after the plugin.
    A miss in `worst` or `growth` makes the exit status 1.

    \b
    Example:
      python -m benchmarks memory --events 1000000
    """
    if plugin is not None:
        # Left to its default, the plugin would join this machine's real runtime.
        if "{socket}" not in plugin and "{config}" not in plugin:
            raise click.UsageError("--plugin must contain {socket} or {config}")
        if unfit := [name for name in sections if name in OURS_ONLY]:
            raise click.UsageError(f"{unfit[0]} cannot measure another plugin")
    # An installed package has bytecode. Compiling at each start costs time and memory.
    compileall.compile_dir(nri_plugin.__path__[0], quiet=2)
    options, rows, failed = Options(plugin, rounds, events, seconds, only=only), [], []
    skipped = (*OURS_ONLY, *PROMISES) if plugin else tuple(SCHEDULING)
    for name in sections or [each for each in SECTIONS if each not in skipped]:
        try:
            rows += (measured := list(_run(name, options)))
            if name in PROMISES and options.refusals:
                raise UserError("the plugin refused what it has room for")
            if name in PROMISES and (missed := sum(row.verdict == "MISS" for row in measured)):
                raise UserError(f"it missed {missed} of its targets")
        except (UserError, OSError) as error:
            click.echo(f"{name} failed: {error}", err=True)
            failed.append(name)
        click.echo()
    if svg:
        svg.write(chart(rows))
    if failed:
        raise click.ClickException(f"failed: {', '.join(failed)}")


def _run(section: str, options: Options) -> Iterator[Row]:
    if section in IN_PROCESS:
        IN_PROCESS[section]()
        return
    if section in SCHEDULING and not installed():
        raise UserError(f"it {HOW_TO_INSTALL}")
    measure = (THROUGH_THE_SOCKET | SCHEDULING)[section]
    click.echo(f"{section}: {measure.__doc__}\n{HEADING}")
    options.refusals.clear()
    for row in measure(options):
        click.echo(row)
        yield row
    if options.refusals:
        first = f"the first: {printable(options.refusals[0]):.200}"
        click.echo(
            Row("Starts and resizes that it refused", len(options.refusals), "", None, first)
        )


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
