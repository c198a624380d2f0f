"""The state store: one row for each Guaranteed pod, committed before the reply.

It lives on a tmpfs, where it outlasts the daemon but not a reboot, which no container does either.
The runtime remains the truth, so a store that is lost or failing costs only what it adds.
"""

from __future__ import annotations

import logging
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS, parent
from nri_plugin.allocation.records import VERSION, PodRecord
from nri_plugin.errors import Trouble, UserError
from nri_plugin.topology.cpuset import CpuSet

FILE_NAME = "state.db"
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS pods (uid TEXT PRIMARY KEY, record BLOB) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS roots (cgroup TEXT PRIMARY KEY) WITHOUT ROWID",
    f"PRAGMA user_version = {VERSION}",
)

log = logging.getLogger(__name__)

_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode = msgspec.json.Decoder(PodRecord, dec_hook=lambda _, text: CpuSet.parse(str(text))).decode


class Garbled(Exception):
    """The file is not a store that we can read."""


class Stored(NamedTuple):
    pods: Mapping[str, PodRecord]
    roots: frozenset[str]
    """The cgroups below which we have changed settings, and not yet given them back."""


LOST = Stored({}, frozenset(USUAL_ROOTS))
"""What to assume of a daemon that has run, and whose store cannot be read."""


def read_store(run_dir: Path) -> Stored:
    """Read the store without changing it, also beside a running daemon. Raises Garbled."""
    path = run_dir / FILE_NAME
    if not path.exists():
        return Stored({}, frozenset())
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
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
            return _read(database) if version else LOST
    except (sqlite3.Error, msgspec.DecodeError, TypeError, ValueError) as error:
        raise Garbled(str(error)) from error


def _read(database: sqlite3.Connection) -> Stored:
    pods = {uid: _decode(text) for uid, text in database.execute("SELECT uid, record FROM pods")}
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'roots'").fetchone():
        roots = {cgroup for (cgroup,) in database.execute("SELECT cgroup FROM roots")}
    else:
        # Version 0.1.0 has no such table, and made a store only when it was in charge.
        roots = {*USUAL_ROOTS, *(parent(pod.cgroup) for pod in pods.values())}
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

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FILE_NAME
        self._database: sqlite3.Connection | None = None
        self._trouble = Trouble()
        pods, self._roots = self._load()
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

    def _load(self) -> Stored:
        try:
            return read_store(self._path.parent)
        except Garbled as error:
            where = self._path
            with suppress(OSError):
                where = set_aside(self._path)
            log.error(
                "the state store is garbled (%s); starting without it. It is at %s", error, where
            )
            return LOST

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
            database.execute("REPLACE INTO pods VALUES (?, ?)", (uid, _encode(record)))
