"""The history on disk. One thread owns the database, so a hung disk holds up nothing else."""

from __future__ import annotations

import asyncio
import logging
import sqlite3
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from queue import Full, Queue
from typing import Any, TypeVar

import msgspec

from nri_plugin.host.store import set_aside

FILE_NAME = "history.db"
VERSION = 1
MAX_ROWS = 10_000
PATIENCE_S = 1.0
"""How long a question, or our exit, waits for the disk."""

_TRIM_EVERY = 100
_PAGE_ROWS = 200
_MAX_WAITING_JOBS = 32
_LAST_POSITION = 2**63 - 1
# SQLITE_ERROR is a table that is not ours. A full, read-only or locked file is sound.
_GARBLED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

_SETUP = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 256; PRAGMA cache_size = -64;
    CREATE TABLE IF NOT EXISTS events (
        position INTEGER PRIMARY KEY, id INTEGER UNIQUE, subject TEXT, entry TEXT
    )
"""
# Each is a single step, for which Python lets go of the interpreter once, not once a row.
_WRITE = """
    REPLACE INTO events (id, subject, entry)
    SELECT json_extract(value, '$.id'), json_extract(value, '$.subject'), value
    FROM json_each(CAST(? AS TEXT))
"""
_TRIM = """
    DELETE FROM events
    WHERE position <= (SELECT position FROM events ORDER BY position DESC LIMIT 1 OFFSET ?)
"""
_FIND = "SELECT coalesce(max(position), 0) FROM events WHERE id = ?"
_READ = """
    SELECT min(position), CAST(group_concat(position || ' ' || entry, char(10)) AS BLOB) FROM (
        SELECT * FROM events WHERE position < ? AND instr(subject, ?) = 1
        ORDER BY position DESC LIMIT ?
    )
"""

_Result = TypeVar("_Result")
_Job = tuple[Future[Any], Callable[[], Any]]

log = logging.getLogger(__name__)


class Unavailable(Exception):
    """The disk cannot be used just now."""


class Archive:
    """The table of entries: JSON objects with an `id` and a `subject`, the latest written last."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME
        self._database: sqlite3.Connection | None = None
        self._untrimmed = _TRIM_EVERY
        self._just_replaced = False
        self._jobs: Queue[_Job] = Queue(_MAX_WAITING_JOBS)
        # An executor's threads are joined at exit, which a hung disk would prevent.
        threading.Thread(target=self._work, name="history", daemon=True).start()

    async def write(self, entries: Sequence[object]) -> None:
        encoded = msgspec.json.encode(entries)

        def write() -> None:
            database = self._open()
            database.execute(_WRITE, (encoded,))
            self._just_replaced = False
            self._untrimmed += len(entries)
            if self._untrimmed >= _TRIM_EVERY:
                database.execute(_TRIM, (MAX_ROWS,))
                self._untrimmed = 0

        await self._submit(write)

    async def read(self, prefix: str, older_than: int) -> AsyncGenerator[list[bytes], None]:
        """Yield pages of the entries under `prefix`, newest first, after the id `older_than`."""
        (before,) = await self._ask(_FIND, older_than) if older_than else (_LAST_POSITION,)
        while before:
            lowest, page = await self._ask(_READ, before, prefix, _PAGE_ROWS)
            rows = [line.partition(b" ") for line in (page or b"").splitlines()]
            # SQLite promises no order within `group_concat`.
            rows.sort(key=lambda row: (len(row[0]), row[0]), reverse=True)
            yield [entry for _, _, entry in rows]
            before = len(rows) >= _PAGE_ROWS and lowest

    async def close(self) -> None:
        await self._submit(self._disconnect)

    async def _ask(self, question: str, *arguments: object) -> Any:
        async with asyncio.timeout(PATIENCE_S):
            return await self._submit(lambda: self._open().execute(question, arguments).fetchone())

    async def _submit(self, job: Callable[[], _Result]) -> _Result:
        future: Future[_Result] = Future()
        try:
            self._jobs.put_nowait((future, job))
        except Full:
            raise Unavailable("the disk does not answer") from None
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while True:
            future, job = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._despite_damage(job))
                except Exception as error:
                    self._disconnect()
                    future.set_exception(Unavailable(str(error)))
            del future, job  # They can be large, and the next may be long in coming.

    def _despite_damage(self, job: Callable[[], _Result]) -> _Result:
        try:
            return job()
        except sqlite3.DatabaseError as error:
            # If a new file fails in the same way, the fault is not in the file.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _GARBLED or self._just_replaced:
                raise
            self._disconnect()
            where = set_aside(self.path)
            log.error("the history is garbled (%s); starting a new one. It is at %s", error, where)
            self._just_replaced = True
            return job()

    def _open(self) -> sqlite3.Connection:
        if self._database is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            version = self._version() if self.path.exists() else 0
            self._database = sqlite3.connect(self.path, timeout=1, isolation_level=None)
            self._database.executescript(_SETUP)
            if version != VERSION:
                self._database.execute(f"PRAGMA user_version = {VERSION}")
        return self._database

    def _version(self) -> int:
        uri = f"{self.path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True, timeout=1)) as database:
            version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise Unavailable(
                f"a newer version of nri-cpuset wrote it (format {version}; this one reads "
                f"{VERSION}), so it is left as it is; move it away to start a new one"
            )
        return version

    def _disconnect(self) -> None:
        if self._database:
            with suppress(sqlite3.Error):
                self._database.close()
            self._database = None
