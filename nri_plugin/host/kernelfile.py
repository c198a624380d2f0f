"""Reading the small files of sysfs, proc and cgroups."""

import os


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
