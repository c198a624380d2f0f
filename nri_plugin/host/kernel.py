"""The kernel's version, and what follows from it."""

from __future__ import annotations

import re

from nri_plugin.config.paths import HostPaths
from nri_plugin.host.kernelfile import read_text


def kernel_version(host: HostPaths) -> tuple[int, int] | None:
    text = read_text(str(host.ours("/proc/sys/kernel/osrelease"))) or ""
    release = re.match(r"(\d+)\.(\d+)", text)
    return (int(release[1]), int(release[2])) if release else None


def erases_thread_masks(host: HostPaths) -> bool:
    """Whether a change of cpuset gives every thread the whole of it, whatever mask it had set."""
    version = kernel_version(host)
    return version is not None and version < (6, 2)
