"""What `status` draws."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import click
from rich.console import Group, RenderableType
from rich.text import Text

from nri_plugin.cli.asking import Answer
from nri_plugin.cli.drawing import columns, plain_console
from nri_plugin.cli.drawing.cpumap import cpu_map, holder_symbol
from nri_plugin.errors import UserError
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Cpu, Machine
from nri_plugin.wording import counted, cpu_request, duration, free_blocks, printable

_TROUBLES = {
    "standby": "Standing by: kubelet's static CPU manager policy is in charge.",
    "overlapping_cpus": "The last self-check found other containers allowed on exclusive CPUs.",
    "config_rejected": "The last reload was rejected; the config before it is in force.",
    "store_failing": "The state store cannot be written; see the journal.",
    "history_failing": "The event history cannot be written; see the journal.",
}
_CPULIST_WIDTH = 20
"""The widest that a line of a cpulist gets, which leaves 36 of 80 columns for a name."""


def draw(answers: Iterable[Answer | UserError], watch: bool) -> None:
    console = plain_console()
    pictures = (
        str(answer) if isinstance(answer, UserError) else overview(answer, console.width)
        for answer in answers
    )
    if watch and console.is_terminal and not console.is_dumb_terminal:
        from rich.live import Live

        live = Live(console=console, auto_refresh=False, screen=True)
        # Not `with`, which would leave the terminal as it is if Ctrl-C came during the first draw.
        try:
            live.start()
            for picture in pictures:
                live.update(picture, refresh=True)
        finally:
            live.stop()
        return
    before = ""
    for picture in pictures:
        with console.capture() as capture:
            console.print(picture)
        if before != (text := capture.get()):
            click.echo(f"\n{text}" if before else text, nl=False, color=True)
        before = text


def overview(status: Answer, width: int) -> Group:
    cpus = {name: CpuSet.parse(text) for name, text in status["cpus"].items()}
    holders = [each for each in status["containers"] if each["exclusive"]]
    holders.sort(key=lambda each: CpuSet.parse(each["cpus"]).lowest)
    shared = [each for each in status["containers"] if not each["exclusive"]]
    picture = cpu_map(
        Machine("", (Cpu(**cpu) for cpu in status["machine"]), ()),
        [CpuSet.parse(each["cpus"]) for each in holders],
        reserved=cpus["reserved"],
        isolated=cpus["isolated"],
        idle=CpuSet.union(CpuSet.parse(each["idle"]) for each in holders),
        width=width,
    )
    parts: list[RenderableType] = [*_heading(status, cpus), "", picture]
    if rows := list(_rows(holders, status["held"], shared)):
        notes = "Notes" if any(row[-1] for row in rows) else ""
        parts += ["", columns(("", "Container", "Size", "CPUs", "Node", notes), rows)]
    if problems := list(_problems(status)):
        parts += ["", *problems]
    return Group(*parts)


def _heading(status: Answer, cpus: dict[str, CpuSet]) -> Iterator[Text]:
    if status["connected"]:
        state = Text(f"connected to {printable(status['runtime'])}", "green")
    else:
        state = Text("not connected to the runtime", "bold red")
    isolation = f", host isolation {status['isolation']}"
    yield Text.assemble((f"nri-cpuset {status['version']}", "bold"), ", ", state, isolation)
    if not status["connected"]:
        yield Text("What follows may be out of date, and new pods are not pinned.", "red")
    yield from (Text(words, "yellow") for key, words in _TROUBLES.items() if status[key])
    if lent := status.get("host", {}).get("lent_cpus"):
        yield Text(f"Host daemons stay on the exclusive CPUs {lent}, so as not to starve", "yellow")
    api = status.get("api") or {}
    for doing, why in api.get("troubles", {}).items():
        yield Text(printable(f"Kubernetes API, {doing}: {why}"), "yellow")
    if late := api.get("recently_late_pods"):
        yield Text(f"Kubernetes API: late for {counted(late, 'pod')} in 15 minutes", "yellow")
    degraded = sum(bool(each["problem"]) for each in status["containers"])
    if degraded or status["refused"]:  # A watched picture may be cut off above their list.
        yield Text(f"{len(status['refused'])} refused, {degraded} degraded: see below", "red")
    uses = ("exclusive", "reserved", "isolated", "free")
    sizes = ", ".join(f"{len(cpus[use])} {use}" for use in uses if cpus[use] or use != "isolated")
    yield Text(f"{counted(len(cpus['online']), 'CPU')}: {sizes}")
    yield Text(free_blocks(status["largest_free_block"]))
    requested = status["shared_millicpus"] / 1000
    yield Text(
        f"Shared pool: {counted(len(cpus['shared']), 'CPU')}, "
        f"{requested:g} requested by {counted(status['shared_containers'], 'container')}",
        "yellow" if requested > len(cpus["shared"]) else "",
    )


def _rows(
    holders: list[Answer], held: list[Answer], shared: list[Answer]
) -> Iterator[Sequence[str | Text]]:
    for index, each in enumerate(holders):
        name, size = printable(each["subject"]), cpu_request(each["millicpus"])
        notes = _breakable(", ".join(_notes(each)))
        yield from _folded(
            holder_symbol(index), name, size, each["cpus"], each["numa_nodes"], notes
        )
    for each in held:
        yield from _folded(
            "", printable(each["subject"]), "", each["cpus"], "", "held for its start"
        )
    for each in sorted(shared, key=lambda each: each["subject"]):
        yield "", printable(each["subject"]), cpu_request(each["millicpus"]), "shared", "", ""


def _folded(
    symbol: str | Text, name: str, size: str, cpus: str, nodes: str, notes: str
) -> Iterator[Sequence[str | Text]]:
    """Yield the rows of one container, with a long cpulist continued in its own column."""
    first, *rest = _breakable(cpus).split(" ")
    yield symbol, name, size, first, nodes, notes
    for part in rest:
        yield "", "", "", part, "", ""


def _breakable(text: str) -> str:
    """Put spaces after commas of long cpulists, which rich would otherwise cut in mid-number."""
    too_long = f"(?=[0-9,-]{{{_CPULIST_WIDTH + 1}}})"
    return re.sub(f"{too_long}([0-9,-]{{1,{_CPULIST_WIDTH - 1}}},)", r"\1 ", text)


def _notes(container: Answer) -> Iterator[str]:
    if container["keep"]:
        yield f"must keep: {container['keep']}"
    if "resizing_to" in container:
        yield "resizing"
    elif "notice" in container:
        yield f"shrinks to {container['notice']['cpus'] or 'shared'}"
    if container["problem"]:
        yield "degraded"


def _problems(status: Answer) -> Iterator[Text]:
    for each in status["containers"]:
        if each["problem"]:
            about = printable(f" {each['subject']}: {each['problem']}")
            yield Text.assemble(("Degraded", "bold red"), _breakable(about))
    for each in status["refused"]:
        what = "Resize refused" if each["operation"] == "resize" else "Refused"
        age = duration(status["time"] - each["since"])
        about = printable(f" {each['subject']}, for {age}: {each['problem']}")
        yield Text.assemble((what, "bold red"), _breakable(about))
    for state, count in status.get("unlisted", {}).items():
        if count:
            yield Text(f"Too many to list: {count} more {state}", "yellow")
