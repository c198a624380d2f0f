"""The two views of a path on the host: ours, below `hostRoot`, and the runtime's."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nri_plugin.errors import UserError

_MOST_LINKS = 40
"""The kernel follows no more links than this in one path."""


@dataclass(frozen=True)
class HostPaths:
    """Translates between the host's names and the paths that this process opens."""

    root: Path = Path("/")

    def ours(self, name: Path | str) -> Path:
        """Return the path at which this process finds the host's `name`.

        Links are followed as the host would follow them, so neither an absolute one, such as
        `/var/run`, nor `..` leads out of the root.
        """
        if self.root == Path("/"):
            return self.root / os.path.normpath(f"/{name}").lstrip("/")
        found, links = PurePosixPath(), 0
        remaining = _parts_reversed(str(name))
        while remaining:
            part = remaining.pop()
            if part == "..":
                found = found.parent
            elif os.path.islink(link := self.root / found / part):
                if links == _MOST_LINKS:
                    raise UserError(f"cannot read {name} in {self.root}: its links form a loop")
                target, links = os.readlink(link), links + 1
                remaining += _parts_reversed(target)
                found = PurePosixPath() if target.startswith("/") else found
            else:
                found /= part
        return self.root / found

    def entry(self, name: Path | str) -> Path:
        """Return `ours(name)`, except that a link in the last place stays a link.

        This is the path to replace or remove, as opposed to the one to read.
        """
        directory, last = os.path.split(str(name).rstrip("/"))
        return self.ours(name) if last == ".." else self.ours(directory) / last

    def theirs(self, path: Path) -> Path:
        """Return the host's name for one of our paths. One outside the root keeps its name."""
        return "/" / path.relative_to(self.root) if path.is_relative_to(self.root) else path


def _parts_reversed(name: str) -> list[str]:
    return [part for part in reversed(name.split("/")) if part not in ("", ".")]
