"""Reading and writing the small files of sysfs, proc and cgroups."""

import os
import re

from nri_plugin.topology.cpuset import CpuSet


def names_in(directory: str | os.PathLike[str]) -> list[str]:
    """List a directory in sorted order, or return nothing if it cannot be listed."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def read_text(path: str | bytes) -> str | None:
    """Read a small file, or return None: a cgroup, a thread or a CPU can go away at any moment.

    The self-check reads hundreds a round, and `open` would cost three times as much.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, 1 << 16)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    # Some kernels end a list with a NUL.
    return data.decode(errors="replace").strip("\0 \t\r\n")


def write_text(path: str, value: str) -> None:
    """Write one line to a file that exists. Raises OSError with the kernel's objection."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{value}\n".encode())
    finally:
        os.close(descriptor)


def parse_mask(text: str) -> CpuSet:
    """Read a mask such as `f,0000ff00`: words of 32 bits, which need not be padded."""
    mask = 0
    for word in re.findall("[0-9a-fA-F]+", text):
        mask = mask << 32 | int(word, 16)
    return CpuSet(mask)


def format_mask(cpus: CpuSet, like: str = "") -> str:
    """Write a mask as the kernel does, padded to the width of the one in `like`."""
    digits = f"{cpus.mask:x}".zfill(len(like.replace(",", "")))
    return ",".join(digits[max(end - 8, 0) : end] for end in range(len(digits), 0, -8)[::-1])
