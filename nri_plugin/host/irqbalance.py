"""irqbalance's socket, which takes one command for each connection. Calls raise OSError."""

from __future__ import annotations

import os
import re
import socket
from contextlib import suppress
from typing import NamedTuple

from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import names_in, parse_mask
from nri_plugin.topology.cpuset import CpuSet

NO_CPUS, NO_INTERRUPTS = "NULL", "NONE"
"""These stand for an empty list, which would crash it."""
LONGEST_LIST = 480
"""Up to version 1.9.4 it reads only the first 500 bytes of a command."""

_CGROUP = "system.slice/irqbalance.service"
_TIMEOUT_S = 0.3
_LONGEST_REPLY = 1 << 20


class Setup(NamedTuple):
    interval: int
    """Seconds between its rounds."""
    cpus: CpuSet
    """The CPUs that it found banned at its last round."""
    interrupts: list[int]


def is_running(cgroups: Cgroups) -> bool:
    """Whether its service runs. A build without irqbalance-ui has no socket to show that."""
    return cgroups.exists(_CGROUP) and not cgroups.is_empty(_CGROUP)


def instances(directory: str) -> dict[str, str]:
    """Return the sockets' paths, by a name that is another after a restart under the same pid."""
    found = {}
    for name in names_in(directory):
        if re.fullmatch(r"irqbalance[0-9]+\.sock", name):
            with suppress(OSError):
                path = f"{directory}/{name}"
                found[f"{name}@{os.stat(path).st_mtime_ns}"] = path
    return found


def read_setup(path: str) -> Setup:
    reply = _call(path, "setup")
    if not (match := re.match(r"SLEEP ([0-9]{1,9}) (.*)BANNED ([0-9a-f,]*)", reply)):
        raise OSError("it answers only root" if not reply else "its answer is garbled")
    interrupts = [int(number) for number in re.findall(r"IRQ ([0-9]{1,9}) ", match[2])]
    return Setup(int(match[1]), parse_mask(match[3]), interrupts)


def ban_cpus(path: str, cpulist: str) -> None:
    _call(path, f"settings cpus {cpulist}")


def ban_interrupts(path: str, numbers: str) -> None:
    _call(path, f"settings ban irqs {numbers}")


def _call(path: str, command: str) -> str:
    """Send a command, and read until irqbalance hangs up, which it does once it has acted."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(path)
        # Older versions do not end the string themselves, and read and write beyond it.
        connection.sendall(f"{command}\0".encode())
        with connection.makefile("rb") as reply:
            return reply.read(_LONGEST_REPLY).decode(errors="replace")
