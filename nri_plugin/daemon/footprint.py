"""Keeps the process's resident memory to what it uses."""

from __future__ import annotations

import ctypes
import gc
import sys

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

_libc = ctypes.CDLL(None)


def keep_small() -> None:
    """Call this before any thread starts, and before the API's client is loaded."""
    # httpcore loads HTTP/2 wherever that is installed. We speak only HTTP/1.1.
    sys.modules.setdefault("h2", None)  # type: ignore[arg-type]
    if mallopt := getattr(_libc, "mallopt", None):
        # glibc would give each thread a heap, and reuse none of one's free room for another.
        mallopt(_M_ARENA_MAX, 1)
        # It would also raise this default, and large buffers would then leave holes in the heap.
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def collect_garbage() -> None:
    """Free the books that a Synchronize has replaced."""
    gc.collect()
    return_free_memory()


def return_free_memory() -> None:
    """Give the kernel the freed buffers that glibc would keep."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
