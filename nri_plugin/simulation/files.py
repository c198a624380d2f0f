"""Ordinary files that change as the kernel's do: all at once."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path


def write_files(
    directory: Path, files: Mapping[str, object] | None = None, /, **more: object
) -> None:
    """Give each named file one line, so that no reader sees part of it."""
    directory.mkdir(parents=True, exist_ok=True)
    draft = os.path.join(directory, f".draft-{threading.get_ident()}")
    for name, content in {**(files or {}), **more}.items():
        with open(draft, "wb", buffering=0) as file:
            file.write(f"{content}\n".encode())
        os.replace(draft, os.path.join(directory, name))


def remove_tree(directory: Path, trash: Path) -> None:
    """Remove `directory`, if it is there, by way of the unused name `trash`."""
    if directory.exists():
        directory.rename(trash)
        shutil.rmtree(trash)
