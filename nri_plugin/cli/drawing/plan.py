"""What `plan` draws."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import click

from nri_plugin.cli.asking import Answer
from nri_plugin.cli.drawing import columns, plain_console
from nri_plugin.wording import cpu_request, printable


def draw(answer: Answer) -> None:
    lines = [f"The shared pool would be {answer['shared']}."]
    _print(("Container", "Size", "CPUs", "Node"), map(_cells, answer["containers"]), lines, answer)


def draw_cluster(answer: Answer) -> None:
    containers = answer["containers"]
    rows = [(*_cells(row)[:2], printable(row["node"]), *_cells(row)[2:]) for row in containers]
    lines = []
    for each in answer["workloads"]:
        more = f"{'at least ' * (each['more'] == each['counted_up_to'])}{each['more']}"
        placed = f"{each['placed']} of {each['replicas']} placed"
        lines.append(f"{each['first_pod']}: {placed}, and {more} more like it would fit.")
    # Replicas are turned away alike, so each reason is given for the first.
    waits = {r["why"][0]: r["subject"] for r in reversed(containers) if r["state"] == "unscheduled"}
    lines += [f"{subject.rpartition('/')[0]} fits no node. {why}" for why, subject in waits.items()]
    _print(("Container", "Size", "Node", "CPUs", "NUMA node"), rows, lines, answer)


def _cells(row: Answer) -> tuple[str, ...]:
    return (
        printable(row["subject"]) + ("" if row["role"] == "app" else f" ({row['role']})"),
        cpu_request(row["millicpus"]),
        row["cpus"] or row["state"],
        row.get("numa_nodes", ""),
    )


def _print(
    headings: Sequence[str], rows: Iterable[Sequence[str]], lines: list[str], answer: Answer
) -> None:
    for row in answer["containers"]:
        # Whole CPUs that run shared are most often a mistake in the manifest.
        whole = row["millicpus"] and not row["millicpus"] % 1000
        if row["state"] == "refused" or (row["state"] == "shared" and whole):
            lines.append(f"{row['subject']}: {row['why'][0]}")
    lines += (f"Note: {note}" for note in answer["notes"])
    plain_console().print(columns(headings, rows), end="\n\n", soft_wrap=True)
    click.echo("\n".join(map(printable, lines)))
