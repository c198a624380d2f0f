"""The table of originals: what each host setting said before we changed it, and what we wrote.

An entry is saved before the write that it is for, so no crash can lose an original. The files lie
in `runDir`, where they outlast the daemon but not a reboot, which the settings do not either.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from nri_plugin.host.kernelfile import names_in

DIRECTORY = "originals"

_MOST_OURS = 256

log = logging.getLogger(__name__)


class Change(NamedTuple):
    """A write that is about to be made. Values are text, in one spelling of the caller's choice."""

    present: str
    wanted: str
    adopt: bool = False
    """Whether a present value that someone else has written replaces the saved original."""
    queued: bool = False
    """Whether earlier writes may still arrive, so that their values have to stay ours."""


class _Entry(NamedTuple):
    original: str
    ours: tuple[str, ...]
    """Our latest value, and the one before it, which still stands if that write never came."""


def kinds_saved(run_dir: Path) -> list[str]:
    """List the kinds that have originals, without reading any."""
    names = names_in(run_dir / DIRECTORY)
    return [name.removesuffix(".json") for name in names if name.endswith(".json")]


class Originals:
    """The originals of one kind of setting, by name. There is a file only while there are any.

    One object owns each `kind`. It needs no daemon, so `uninstall` uses it as it is.
    """

    def __init__(self, run_dir: Path, kind: str) -> None:
        self._path = run_dir / DIRECTORY / f"{kind}.json"
        self._entries = self._load()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def saved(self, name: str) -> str | None:
        """Return the saved original, whoever has written since."""
        return entry.original if (entry := self._entries.get(name)) else None

    def latest(self, name: str) -> str | None:
        """Return the value of our latest write, whether or not that was made."""
        return entry.ours[0] if (entry := self._entries.get(name)) else None

    def is_ours(self, name: str, present: str) -> bool:
        return (entry := self._entries.get(name)) is not None and present in entry.ours

    def without_us(self, name: str, present: str) -> str:
        """Return the value to restore: the original if `present` is ours, and else `present`."""
        return self._entries[name].original if self.is_ours(name, present) else present

    def record(self, changes: Mapping[str, Change]) -> None:
        """Save these writes before they are made. After an OSError, do not make them."""
        entries = dict(self._entries)
        for name, (present, wanted, adopt, queued) in changes.items():
            earlier = entries[name].ours if queued and name in entries else ()
            if self.is_ours(name, present):
                original, ours = entries[name].original, [wanted, present]
            else:
                is_new = adopt or name not in entries
                original, ours = present if is_new else entries[name].original, [wanted]
            ours += [each for each in earlier if each not in ours]
            entries[name] = _Entry(original, tuple(ours[:_MOST_OURS]))
        if entries != self._entries:
            self._save(entries)
            self._entries = entries

    def forget(self, names: Iterable[str]) -> None:
        """Drop the settings that have been restored, have gone, or are someone else's now."""
        if [name for name in list(names) if self._entries.pop(name, None)]:
            # An entry that stays in the file is harmless, since its value is no longer ours.
            with suppress(OSError):
                self._save(self._entries)

    def _load(self) -> dict[str, _Entry]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, _Entry])
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError) as error:
            log.error("cannot read %s (%s), so its settings stay as they are", self._path, error)
            return {}

    def _save(self, entries: Mapping[str, _Entry]) -> None:
        if not entries:
            self._path.unlink(missing_ok=True)
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(entries))
        draft.replace(self._path)
