"""Reading the small files of sysfs, proc and cgroups."""

import os


def names_in(directory: str | os.PathLike[str]) -> list[str]:
    """Sorted. Empty if it cannot be listed."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def read_text(path: str | bytes) -> str | None:
    """None if unreadable: a cgroup, a thread or a CPU can go away at any moment.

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
