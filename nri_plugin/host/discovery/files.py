"""The host's files, by the names that they have on the host."""

from __future__ import annotations

import glob
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import MAX_BYTES
from nri_plugin.config.userfile import is_absent, read_bounded
from nri_plugin.errors import UserError


class HostFiles(HostPaths):
    """Finds and reads files below `hostRoot`."""

    @property
    def is_live(self) -> bool:
        """Whether this is the running system, and not a directory that stands for one."""
        return self.root.resolve() == Path("/")

    def has(self, name: str) -> bool:
        """Say whether a file may exist. One that is hidden from us must not pass for absent."""
        return not is_absent(Path(os.path.realpath(self.ours(name))))

    def glob(self, pattern: str) -> list[str]:
        """Return the names that match `pattern`, in the order of a walk through the tree."""
        directory = Path("/", re.split(r"[*?[]", pattern)[0].rpartition("/")[0])
        rest = str(Path("/", pattern).relative_to(directory))
        found = glob.glob(rest, root_dir=self.ours(directory), recursive=True)
        return sorted((str(directory / name) for name in found), key=lambda name: name.split("/"))

    def text(self, name: str) -> str:
        """Return a file's text, which is empty if there is no such file."""
        if not self.has(name):
            return ""
        return read_bounded(self.ours(name), MAX_BYTES).decode("utf-8-sig", errors="replace")

    def toml(self, name: str) -> dict[str, Any]:
        """Return a TOML file's tables, or none if there is no such file."""
        try:
            return tomllib.loads(self.text(name))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UserError(f"{name} is not valid TOML: {error}") from error
