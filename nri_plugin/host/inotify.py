"""Tells when someone has written certain files of a directory, by the kernel's inotify."""

from __future__ import annotations

import asyncio
import ctypes
import os
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

_CLOSE_WRITE, _MOVED_TO, _OVERFLOW = 0x8, 0x80, 0x4000
_EVENT = struct.Struct("iIII")
_READ_BYTES = 8192
_REST_S = 0.001
"""Between reads. It caps the CPU that a busy writer can make the daemon use."""

_libc = ctypes.CDLL(None, use_errno=True)


class WriteWatch:
    """Calls `on_write`, on the loop, with each watched directory in which one of `files` changed.

    Directories are named relative to `base`.
    """

    def __init__(self, base: str, files: Collection[bytes], on_write: Callable[[str], None]):
        self._base, self._files, self._on_write = base, files, on_write
        self._descriptor: int | None = None
        self._numbers: dict[str, int] = {}
        self._directories: dict[int, str] = {}

    def add(self, directory: str) -> None:
        """Watch a directory, if it is not watched yet. Raises OSError."""
        if directory in self._numbers:
            return
        if self._descriptor is None:
            self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
            self._listen()
        # Not IN_MODIFY, which the kernel also sends for a cgroup's own events.
        path, mask = os.fsencode(f"{self._base}/{directory}"), _CLOSE_WRITE | _MOVED_TO
        number = _checked(_libc.inotify_add_watch(self._descriptor, path, mask))
        self._numbers[directory], self._directories[number] = number, directory

    def remove(self, directory: str) -> None:
        if (number := self._numbers.pop(directory, None)) is not None:
            self._directories.pop(number, None)
            _libc.inotify_rm_watch(self._descriptor, number)

    def clear(self) -> None:
        for directory in list(self._numbers):
            self.remove(directory)

    def _listen(self) -> None:
        assert self._descriptor is not None
        asyncio.get_running_loop().add_reader(self._descriptor, self._read, self._descriptor)

    def _read(self, descriptor: int) -> None:
        loop, events = asyncio.get_running_loop(), b""
        loop.remove_reader(descriptor)
        loop.call_later(_REST_S, self._listen)
        with suppress(BlockingIOError):
            events = os.read(descriptor, _READ_BYTES)
        for directory in dict.fromkeys(self._written(events)):
            self._on_write(directory)

    def _written(self, events: bytes) -> Iterator[str]:
        at = 0
        while at < len(events):
            number, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            if mask & _OVERFLOW:
                yield from self._numbers
            elif events[at - length : at].rstrip(b"\0") in self._files:
                yield from filter(None, [self._directories.get(number)])


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
