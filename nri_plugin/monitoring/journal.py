"""Logging to stderr, which under systemd is the journal. A thread does all the writing."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nri_plugin.wording import printable

MAX_WAITING_LINES = 2000
MAX_LINE_CHARACTERS = 8000
_FLUSH_WITHIN_S = 2.0
_GATHER_S = 0.01
"""Lines go out together, since the thread competes with replies each time it wakes."""

# systemd takes a syslog priority from the start of each line; see sd-daemon(3).
_PRIORITIES = {
    logging.DEBUG: 7,
    logging.INFO: 6,
    logging.WARNING: 4,
    logging.ERROR: 3,
    logging.CRITICAL: 2,
}


class _OneLine(logging.Formatter):
    """A line break in a pod's name would otherwise forge an entry, priority and all."""

    def __init__(self, journal: bool) -> None:
        layout = "%(message)s" if journal else "%(asctime)s %(levelname)-7s %(message)s"
        super().__init__(layout, "%Y-%m-%d %H:%M:%S")
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        if len(line) > MAX_LINE_CHARACTERS:
            half = MAX_LINE_CHARACTERS // 2  # A traceback's last words matter most.
            line = f"{line[:half]} ... {line[-half:]}"
        priority = f"<{_PRIORITIES.get(record.levelno, 6)}>" if self._journal else ""
        return f"{priority}{printable(line)}\n"


class _Writer(logging.Handler):
    """Drops lines, and later says how many, rather than wait for a reader that is stuck."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: deque[str] = deque()
        self._dropped = 0
        self._wanted, self._finishing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="journal", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        try:
            line = self.format(record)
        except Exception as error:  # `handleError` would write to stderr from this thread.
            line = self._warning(f"cannot format the log message {record.msg!r}: {error!r}")
        self._log_dropped_count()
        self._lines.append(line)
        if not self._wanted.is_set():
            self._wanted.set()

    def finish(self) -> None:
        self._log_dropped_count()
        self._finishing.set()
        self._wanted.set()
        self._thread.join(_FLUSH_WITHIN_S)

    def _log_dropped_count(self) -> None:
        if self._dropped:
            message = f"dropped {self._dropped} log lines, because the log was not being read"
            self._lines.append(self._warning(message))
            self._dropped = 0

    def _warning(self, message: str) -> str:
        return self.format(logging.LogRecord("", logging.WARNING, "", 0, message, None, None))

    def _run(self) -> None:
        while self._lines or not self._finishing.is_set():
            if not self._lines:
                self._wanted.wait()
                self._finishing.wait(_GATHER_S)
                self._wanted.clear()
            data = "".join([self._lines.popleft() for _ in range(len(self._lines))]).encode()
            # Not through `sys.stderr`: stuck there, we would hold a lock that Python needs to exit.
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextmanager
def log_to_journal() -> Iterator[None]:
    writer, stream = _Writer(sys.stderr.fileno()), os.fstat(sys.stderr.fileno())
    # Being set is not enough: a terminal that systemd has started inherits it.
    journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    writer.setFormatter(_OneLine(journal))
    logging.getLogger("nri_plugin").setLevel(logging.INFO)
    logging.captureWarnings(True)
    logging.root.addHandler(writer)
    try:
        yield
    finally:
        logging.root.removeHandler(writer)
        writer.finish()
