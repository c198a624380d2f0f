"""A pod's readiness: one line in a file, which its probe prints."""

from __future__ import annotations

from pathlib import Path

from nri_plugin.wording import printable

READY = "ready"
"""Any other line says why the pod is not."""
STARTING = "starting"
_LONGEST_LINE = 900


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))[:_LONGEST_LINE]


def write_readiness(file: Path, line: str) -> None:
    draft = file.with_suffix(".new")
    draft.write_text(f"{line}\n", encoding="utf-8")
    draft.replace(file)
