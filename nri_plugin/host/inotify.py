"""Tells when a directory's files are written, or it gets a child, by the kernel's inotify."""

from __future__ import annotations

import asyncio
import ctypes
import os
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

_CLOSE_WRITE, _MOVED_TO, _CREATE, _OVERFLOW = 0x8, 0x80, 0x100, 0x4000
_EVENT = struct.Struct("iIII")
_READ_BYTES = 8192
_REST_S = 0.001
"""Between reads. It caps the CPU that a busy writer can make the daemon use."""

_libc = ctypes.CDLL(None, use_errno=True)


class _Watch:
    """Watches directories, named relative to `base`, and calls `_read` on the loop for news."""

    def __init__(self, base: str, mask: int) -> None:
        self._base, self._mask = base, mask
        self._descriptor: int | None = None
        self._numbers: dict[str, int] = {}
        self._directories: dict[int, str] = {}

    def add(self, directory: str) -> None:
        """Watch a directory, if it is not watched yet. Raises OSError."""
        if directory not in self._numbers:
            self.renew(directory)

    def renew(self, directory: str) -> None:
        """Watch a directory, which may have replaced one of the same name. Raises OSError."""
        if self._descriptor is None:
            self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
            self._listen()
        path = os.fsencode(f"{self._base}/{directory}")
        number = _checked(_libc.inotify_add_watch(self._descriptor, path, self._mask))
        if self._numbers.get(directory) != number:
            self.remove(directory)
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
        asyncio.get_running_loop().add_reader(self._descriptor, self._wake, self._descriptor)

    def _wake(self, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(descriptor)
        loop.call_later(_REST_S, self._listen)
        self._read()

    def _read(self) -> None:
        raise NotImplementedError

    def _events(self) -> Iterator[tuple[str | None, bytes]]:
        """Yield the directory and the name of each event. None stands for events that were lost."""
        events, at = b"", 0
        if self._descriptor is not None:
            with suppress(BlockingIOError):
                events = os.read(self._descriptor, _READ_BYTES)
        while at < len(events):
            number, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            if mask & _OVERFLOW:
                yield None, b""
            elif number in self._directories:
                yield self._directories[number], events[at - length : at].rstrip(b"\0")


class WriteWatch(_Watch):
    """Calls `on_write` with each watched directory in which one of `files` has changed."""

    def __init__(self, base: str, files: Collection[bytes], on_write: Callable[[str], None]):
        # Not IN_MODIFY, which the kernel also sends for a cgroup's own events.
        super().__init__(base, _CLOSE_WRITE | _MOVED_TO)
        self._files, self._on_write = files, on_write

    def _read(self) -> None:
        written: dict[str, object] = {}
        for directory, name in self._events():
            if directory is None:
                written |= self._numbers
            elif name in self._files:
                written[directory] = name
        for directory in written:
            self._on_write(directory)


class ChildWatch(_Watch):
    """Collects the new entries of the watched directories, and calls `on_new` for them."""

    def __init__(self, base: str, on_new: Callable[[], None]) -> None:
        super().__init__(base, _CREATE | _MOVED_TO)
        self._on_new = on_new
        self.new: set[str] = set()
        self.incomplete = False
        """Whether the kernel has dropped events. The owner resets it, and empties `new`."""

    def poll(self) -> None:
        """Collect what has happened up to this moment."""
        while events := list(self._events()):
            self.incomplete |= any(directory is None for directory, _ in events)
            self.new |= {f"{above}/{os.fsdecode(name)}" for above, name in events if above and name}

    def _read(self) -> None:
        self.poll()
        self._on_new()


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
