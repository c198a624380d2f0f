"""The files in `/run` in which systemd records the properties that were set on a running unit.

A record outlasts the clearing of its property, and hides what the unit's own files say.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from nri_plugin.allocation.runtimes import PROFILES
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.kernelfile import read_text

_TRANSIENT, _CONTROL = _DIRECTORIES = "transient", "system.control"
_PODS = re.compile("|".join(["kubepods-", *(f"^{each.scope_prefix}" for each in PROFILES)]))
_CPUS = "AllowedCPUs"


class UnitRecords:
    """Reads and removes those records. A unit is named by its cgroup."""

    def __init__(self, host: HostPaths) -> None:
        self._run = host.ours("/run/systemd")

    def value(self, cgroup: str, key: str) -> str | None:
        """Return the value that a property of a host's unit has been given until the next boot."""
        return _value_in(self._of_host_unit(cgroup, key), key)

    def remove(self, cgroup: str, key: str) -> None:
        record = self._of_host_unit(cgroup, key)
        with suppress(OSError):
            record.unlink()
            record.parent.rmdir()

    def has_cpuset(self, cgroup: str) -> bool:
        """Whether someone has set `AllowedCPUs` on the cgroup's unit since it started."""
        return any(_value_in(self._path(each, cgroup, _CPUS), _CPUS) for each in _DIRECTORIES)

    def remove_cleared_cpusets(self) -> None:
        """Remove the records of the pods' units whose cpuset has been cleared."""
        for directory in _DIRECTORIES:
            for record in (self._run / directory).glob(f"*.d/50-{_CPUS}.conf"):
                if _PODS.search(record.parent.name) and not _value_in(record, _CPUS):
                    with suppress(OSError):
                        record.unlink()

    def _of_host_unit(self, cgroup: str, key: str) -> Path:
        return self._path(_TRANSIENT if cgroup.endswith(".scope") else _CONTROL, cgroup, key)

    def _path(self, directory: str, cgroup: str, key: str) -> Path:
        return self._run / f"{directory}/{cgroup.rpartition('/')[2]}.d/50-{key}.conf"


def _value_in(record: Path, key: str) -> str | None:
    values = re.findall(rf"(?m)^{key}=(.*)", read_text(str(record)) or "")
    return values[-1].replace(" ", ",") if values else None
