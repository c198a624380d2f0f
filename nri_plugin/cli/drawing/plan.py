"""What `plan` draws."""

from __future__ import annotations

import click

from nri_plugin.cli.asking import Answer
from nri_plugin.cli.drawing import columns, plain_console
from nri_plugin.wording import cpu_request, printable


def draw(answer: Answer) -> None:
    rows = [
        (
            printable(row["subject"]) + ("" if row["role"] == "app" else f" ({row['role']})"),
            cpu_request(row["millicpus"]),
            row["cpus"] or row["state"],
            row.get("numa_nodes", ""),
        )
        for row in answer["containers"]
    ]
    lines = [f"The shared pool would be {answer['shared']}."]
    for row in answer["containers"]:
        # Whole CPUs that run shared are most often a mistake in the manifest.
        whole = row["millicpus"] and not row["millicpus"] % 1000
        if row["state"] == "refused" or (row["state"] == "shared" and whole):
            lines.append(f"{row['subject']}: {row['why'][0]}")
    lines += (f"Note: {note}" for note in answer["notes"])
    table = columns(("Container", "Size", "CPUs", "Node"), rows)
    plain_console().print(table, end="\n\n", soft_wrap=True)
    click.echo("\n".join(map(printable, lines)))
