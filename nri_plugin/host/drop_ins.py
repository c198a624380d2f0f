"""Our drop-ins for systemd's units. They lie in `/run`, so that none outlives a boot.

systemd reads a unit's drop-ins when it makes the unit and at every reload. So they are how we tell
it what to do at a time when the daemon may be away.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nri_plugin.config.paths import HostPaths
from nri_plugin.host.kernelfile import read_text

DIRECTORY = Path("/run/systemd/system")
HEADER = "# Written by nri-cpuset, which also removes it. Changes are overwritten."

_LONG_AGO = (1, 1)
"""systemd asks for a reload of every unit whose drop-in is newer than its copy."""


class DropIns:
    """The drop-ins of one file name, by unit. A unit such as `a-.slice` stands for a prefix."""

    def __init__(self, host: HostPaths, name: str) -> None:
        self._root, self._name = host.ours(DIRECTORY), name

    def units(self) -> list[str]:
        return sorted(path.parent.stem for path in self._root.glob(f"*.d/{self._name}"))

    def directory(self, unit: str) -> Path:
        return self._root / f"{unit}.d"

    def read(self, unit: str) -> str | None:
        text = read_text(f"{self._root}/{unit}.d/{self._name}")
        return text and text.removeprefix(HEADER).strip()

    def write(self, unit: str, text: str) -> None:
        """Replace the drop-in, so that systemd never reads half of it. Raises OSError."""
        with self._draft(unit) as draft:
            draft.write_text(f"{HEADER}\n{text}\n")
            draft.chmod(0o644)
            os.utime(draft, _LONG_AGO)

    def link(self, unit: str, to_unit: str) -> None:
        """Make the drop-in a symbolic link to another unit's. Raises OSError."""
        with self._draft(unit) as draft:
            draft.symlink_to(f"../{to_unit}.d/{self._name}")

    def remove(self, unit: str) -> None:
        """Remove the drop-in, and its directory if that has no others. Raises OSError."""
        directory = self.directory(unit)
        for name in (self._name, f".{self._name}.new"):
            (directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            directory.rmdir()

    @contextmanager
    def _draft(self, unit: str) -> Iterator[Path]:
        """Yield a path to fill, which then replaces the drop-in. A failure leaves nothing."""
        directory = self.directory(unit)
        with suppress(FileExistsError):
            directory.mkdir()
            directory.chmod(0o755)
        draft = directory / f".{self._name}.new"
        draft.unlink(missing_ok=True)
        try:
            yield draft
            draft.replace(directory / self._name)
        except OSError:
            with suppress(OSError):
                draft.unlink(missing_ok=True)
                directory.rmdir()
            raise
