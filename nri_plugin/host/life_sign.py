"""A path that exists only while this process vouches for it, however the process ends."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from nri_plugin.config.paths import HostPaths


class LifeSign:
    """A link to `/proc/PID/fd/N/FILE`, where N is our descriptor for the link's own directory.

    The kernel closes the descriptor at `kill -9` too. A process that inherits our pid does not
    revive the link, because it does not have that directory open.
    """

    def __init__(self, host: HostPaths, link: Path, beside: str) -> None:
        self._proc_self, self._link, self._beside = host.entry("/proc/self"), link, beside
        self._descriptor: int | None = None
        self._target = ""

    @property
    def is_shown(self) -> bool:
        try:
            return self._descriptor is not None and os.readlink(self._link) == self._target
        except OSError:
            return False

    def show(self) -> None:
        """Make the path exist. Raises OSError."""
        self.withdraw()
        self._descriptor = os.open(self._link.parent, os.O_RDONLY | os.O_DIRECTORY)
        self._target = f"/proc/{self._pid_on_host()}/fd/{self._descriptor}/{self._beside}"
        self._link.symlink_to(self._target)

    def withdraw(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        with suppress(OSError):
            self._link.unlink()

    def _pid_on_host(self) -> str:
        """Ask the host's `/proc`, since a pod may have a PID namespace of its own."""
        try:
            return os.readlink(self._proc_self)
        except OSError:
            return str(os.getpid())
