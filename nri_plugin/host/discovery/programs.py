"""The host's programs: their processes, flags and versions."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.kernelfile import names_in, read_text

Version = tuple[int, ...]

_CONTAINERS = re.compile(r"kubepods|/pod[0-9a-f-]{32}|/k8s\.io/|/docker[-/]|/libpod-")
_OUT_OF_OUR_POD = re.compile(r"^(/\.\.)+")
"""In a pod, a host process's cgroup is given as the way there from ours, through the root."""


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    arguments: list[str]
    cgroup: str


def find_process(host: HostFiles, command: str) -> Process | None:
    """Find the process of that name with the lowest id, among root's that are in no container.

    Anyone can give a process any name and flags, so no other is believed.
    """
    proc = str(host.ours("/proc"))
    for pid in sorted(int(name) for name in names_in(proc) if name.isdecimal()):
        # Before the command line, since reading that waits for a lock that the process can hold.
        cgroup = (read_text(f"{proc}/{pid}/cgroup") or "").rpartition("::")[2]
        if _CONTAINERS.search(cgroup):
            continue
        program, *arguments = (read_text(f"{proc}/{pid}/cmdline") or "").split("\0")
        if os.path.basename(program) == command and not re.search(
            r"(?m)^Uid:\s*[1-9]", read_text(f"{proc}/{pid}/status") or ""
        ):
            return Process(pid, arguments, _OUT_OF_OUR_POD.sub("", cgroup))
    return None


def version_of(host: HostFiles, command: str, first_in: Sequence[str]) -> Version | None:
    """Run the host's `command --version`, and return the version that it prints."""
    places = (*first_in, "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin")
    program = next(filter(host.has, (f"{place}/{command}" for place in places)), None)
    if program is None:
        return None
    try:
        result = subprocess.run(
            [host.ours(program), "--version"], capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return version_in(result.stdout)


def version_in(text: str) -> Version | None:
    match = re.search(r"([0-9]+)\.([0-9]+)(?:\.([0-9]+))?", text)
    return tuple(int(part or 0) for part in match.groups()) if match else None


def flag_values(arguments: Sequence[str], *names: str) -> list[str]:
    """Return every value given as `NAME=VALUE` or `NAME VALUE`, in order."""
    found = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name in names:
            found.append(value if equals else following)
    return found


def flag_value(arguments: Sequence[str], *names: str) -> str:
    """Return the last value given to the flag, or an empty one."""
    return (flag_values(arguments, *names) or [""])[-1]
