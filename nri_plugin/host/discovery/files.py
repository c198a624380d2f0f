"""The host's files, by the names that they have on the host."""

from __future__ import annotations

import glob
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nri_plugin.config.schema import MAX_BYTES, on_host
from nri_plugin.config.userfile import is_absent, read_bounded
from nri_plugin.errors import UserError


@dataclass(frozen=True, slots=True)
class HostFiles:
    root: Path

    @property
    def is_live(self) -> bool:
        """Whether this is the running system, and not a directory that stands for one."""
        return self.root.resolve() == Path("/")

    def path(self, name: str) -> Path:
        return on_host(self.root, name)

    def name(self, path: Path) -> str:
        """The reverse of `path`. A path that is elsewhere keeps its name."""
        return str("/" / path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def has(self, name: str) -> bool:
        """A file that this user may not see counts, lest its settings pass for absent."""
        return not is_absent(Path(os.path.realpath(self.path(name))))

    def glob(self, pattern: str) -> list[str]:
        found = glob.glob(pattern.lstrip("/"), root_dir=self.root, recursive=True)
        return sorted((f"/{name}" for name in found), key=lambda name: name.split("/"))

    def text(self, name: str) -> str:
        """Empty if there is no such file."""
        if not self.has(name):
            return ""
        return read_bounded(self.path(name), MAX_BYTES).decode("utf-8-sig", errors="replace")

    def toml(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            return tomllib.loads(self.text(name))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UserError(f"{name} is not valid TOML: {error}") from error
