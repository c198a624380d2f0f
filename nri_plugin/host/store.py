"""The state store: one row for each Guaranteed pod, committed before the reply.

It lives on a tmpfs, where it outlasts the daemon but not a reboot, which no container does either.
The runtime remains the truth, so a store that is lost or failing costs only what it adds.
"""

from __future__ import annotations

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS, parent
from nri_plugin.allocation.records import VERSION, PodRecord, decode_cpus, encode
from nri_plugin.errors import Trouble, UserError

FILE_NAME = "state.db"
IN_CHARGE = "in-charge"
"""An empty file that is there while we have settings in force. It tells a lost store from none."""
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS pods (uid TEXT PRIMARY KEY, record BLOB) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS roots (cgroup TEXT PRIMARY KEY) WITHOUT ROWID",
    f"PRAGMA user_version = {VERSION}",
)
_NO_ROOM = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)
_NOT_DAMAGE = (*_NO_ROOM, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_PERM)

log = logging.getLogger(__name__)

_decode = msgspec.json.Decoder(PodRecord, dec_hook=decode_cpus).decode


class Unreadable(Exception):
    """The store cannot be read, which need not be its own fault."""


class Garbled(Unreadable):
    """The file is damaged, or is not a store."""


class Stored(NamedTuple):
    pods: Mapping[str, PodRecord]
    roots: frozenset[str]
    """The cgroups below which we have changed settings, and not yet given them back."""


GuessRoots = Callable[[], Iterable[str]]
"""Returns the cgroups that may be above all pods, for a store that does not say."""


def lost(guess_roots: GuessRoots) -> Stored:
    """Return what to assume of a daemon that has run, and whose store cannot be read."""
    return Stored({}, frozenset(guess_roots()))


def read_store(run_dir: Path, guess_roots: GuessRoots = lambda: USUAL_ROOTS) -> Stored:
    """Read the store without changing it, also beside a running daemon. Raises Unreadable."""
    path = run_dir / FILE_NAME
    if not path.exists():
        return lost(guess_roots) if (run_dir / IN_CHARGE).exists() else Stored({}, frozenset())
    try:
        with closing(_open_to_read(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise UserError(
                    f"{path} was written by a newer version of nri-cpuset (format {version}; this "
                    f"one reads {VERSION}). Run that version again, or move the file away: "
                    "running containers keep their CPUs, and lose only their must-keep sets, "
                    "holds and grant order"
                )
            if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise Garbled(verdict)
            return _read(database, guess_roots) if version else lost(guess_roots)
    except (sqlite3.Error, msgspec.DecodeError, TypeError, ValueError) as error:
        raise (Unreadable if _primary_code(error) in _NOT_DAMAGE else Garbled)(error) from error


def _open_to_read(path: Path) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    database = sqlite3.connect(uri, uri=True)
    try:
        database.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        database.close()
        if _primary_code(error) not in _NO_ROOM:
            raise
        # There is no room for the log's shared index, so no writer has the store open either.
        # Both of these do without locks, and keep the index in memory.
        alone = "vfs=unix-none" if Path(f"{path}-wal").exists() else "immutable=1"
        database = sqlite3.connect(f"{uri}&{alone}", uri=True)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
    return database


def _primary_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _read(database: sqlite3.Connection, guess_roots: GuessRoots) -> Stored:
    pods = {uid: _decode(text) for uid, text in database.execute("SELECT uid, record FROM pods")}
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'roots'").fetchone():
        roots = {cgroup for (cgroup,) in database.execute("SELECT cgroup FROM roots")}
    else:
        # Version 0.1.0 has no such table, and made a store only when it was in charge.
        roots = {*guess_roots(), *(parent(pod.cgroup) for pod in pods.values())}
    return Stored(pods, frozenset(roots))


def set_aside(path: Path) -> Path:
    """Rename a damaged SQLite database, with its log, so that someone can look at it."""
    aside = path.with_name(f"{path.name}.garbled-{time.time_ns()}")
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


class Store:
    """The records in memory, and the file that is kept equal to them while it can be written."""

    def __init__(self, run_dir: Path, guess_roots: GuessRoots = lambda: USUAL_ROOTS) -> None:
        self._path = run_dir / FILE_NAME
        self._database: sqlite3.Connection | None = None
        self._trouble = Trouble()
        pods, self._roots = self._load(guess_roots)
        self._pods = dict(pods)

    @property
    def stored(self) -> Stored:
        return Stored(dict(self._pods), self._roots)

    @property
    def failing(self) -> bool:
        return bool(self._trouble)

    def save(self, records: Mapping[str, PodRecord | None], roots: frozenset[str]) -> None:
        """Commit what differs. None deletes a pod. While `failing`, only `mend` tries the file."""
        changes = {uid: each for uid, each in records.items() if each != self._pods.get(uid)}
        for uid, record in changes.items():
            if record is None:
                del self._pods[uid]
            else:
                self._pods[uid] = record
        new_roots, self._roots = roots != self._roots, roots
        if self.failing:
            return
        if new_roots or self._database is None:
            self._rewrite()
        elif changes:
            self._update(self._database, changes)

    def mend(self) -> None:
        if self.failing:
            self._rewrite()

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _load(self, guess_roots: GuessRoots) -> Stored:
        try:
            return read_store(self._path.parent, guess_roots)
        except Garbled as error:
            where = self._path
            with suppress(OSError):
                where = set_aside(self._path)
            log.error(
                "the state store is garbled (%s); starting without it. It is at %s", error, where
            )
        except Unreadable as error:
            log.error("cannot read %s (%s); starting without it", self._path, error)
        return lost(guess_roots)

    def _update(
        self, database: sqlite3.Connection, changes: Mapping[str, PodRecord | None]
    ) -> None:
        try:
            if len(changes) == 1:
                _write(database, changes)  # A lone statement is a transaction already.
            else:
                with database:
                    database.execute("BEGIN")
                    _write(database, changes)
        except sqlite3.Error as error:
            self._give_up(error)

    def _rewrite(self) -> None:
        with suppress(OSError):
            marker = self._path.with_name(IN_CHARGE)
            marker.touch() if self._roots else marker.unlink()
        try:
            database = self._database = self._database or self._open()
            with database:
                for statement in ("BEGIN", *_SCHEMA, "DELETE FROM pods", "DELETE FROM roots"):
                    database.execute(statement)
                database.executemany("INSERT INTO roots VALUES (?)", zip(self._roots))
                _write(database, self._pods)
        except sqlite3.Error as error:
            self._give_up(error)
        else:
            if self._trouble.ends():
                log.info("the state store works again")

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=0, isolation_level=None)
        # A write that has reached the kernel survives our death, which is all that is needed.
        database.executescript(
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL; "
            "PRAGMA wal_autocheckpoint = 256; PRAGMA cache_size = -256"
        )
        return database

    def _give_up(self, error: sqlite3.Error) -> None:
        if self._trouble.begins(str(error)):
            log.error("cannot write %s (%s); carrying on from memory", self._path, error)
        self.close()


def _write(database: sqlite3.Connection, changes: Mapping[str, PodRecord | None]) -> None:
    for uid, record in changes.items():
        if record is None:
            database.execute("DELETE FROM pods WHERE uid = ?", (uid,))
        else:
            database.execute("REPLACE INTO pods VALUES (?, ?)", (uid, encode(record)))
