"""What `nodes` draws."""

from __future__ import annotations

from collections.abc import Iterator

import click

from nri_plugin.cli.asking import Answer
from nri_plugin.cli.drawing import columns, plain_console
from nri_plugin.wording import counted, printable, some

_HEADINGS = ("Node", "Mode", "Policy", "Free", "Largest fit", "Refused", "Free by NUMA node")


def draw(answer: Answer) -> None:
    plain_console().print(columns(_HEADINGS, map(_row, answer["nodes"])), soft_wrap=True)
    if lines := list(_remarks(answer)):
        click.echo("\n" + "\n".join(map(printable, lines)))


def _row(node: Answer) -> list[str]:
    cells = [node["name"], node["mode"], "", "", "", "", ""]
    if "policy" in node:
        free = " ".join(map(str, node["free_by_numa_node"].values()))
        cells[2:] = (
            node["policy"],
            node["free_cpus"],
            node["largest_fit"],
            len(node["refused"]),
            free,
        )
    return [printable(str(cell)) for cell in cells]


def _remarks(answer: Answer) -> Iterator[str]:
    for node in answer["nodes"]:
        if node["mode"] == "unreadable":
            yield f"{node['name']}: {node['why']}"
        for each in node.get("refused", ()):
            what = "the resize of " * each["resize"]
            yield f"{node['name']} refuses {what}{each['pod']} ({each['reason']})"
    if waiting := answer["waiting"]:
        yield f"No node fits {counted(len(waiting), 'pod')}: {some(waiting)}"
    if all(node["mode"] == "unpublished" for node in answer["nodes"]):
        yield "No node publishes its topology. Set publishTopology: true in their configs."
