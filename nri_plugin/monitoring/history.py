"""What happened: the latest entries in memory, and more of them on disk if it works."""

from __future__ import annotations

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from nri_plugin.allocation.events import Event
from nri_plugin.errors import Trouble
from nri_plugin.monitoring.archive import PATIENCE_S, Archive, Unavailable
from nri_plugin.monitoring.clock import TICKS_PER_S, BootClock
from nri_plugin.monitoring.limits import shortened, shortened_why

MAX_EVENTS = 500
"""In one answer: the daemon keeps the memory that its largest answer took."""
IN_MEMORY = 500
MAX_UNSAVED = 2000
"""Memory holds up to this many, while the disk lacks them."""
FOLD_WITHIN_S = 600.0
"""The same event after a longer silence is news again."""

SAVE_DELAY_S = 0.1
RETRY_S = 10.0
HUNG_AFTER_S = 10.0

log = logging.getLogger(__name__)


class Entry(msgspec.Struct, gc=False):
    """An event and its repeats."""

    id: int
    """The tick at which it first happened. The wall-clock times below order nothing."""
    time: float
    last: float
    count: int
    kind: str
    reason: str
    subject: str
    cpus: str
    message: str
    why: tuple[str, ...]


_decode = msgspec.json.Decoder(Entry).decode


class Query(msgspec.Struct):
    subject: str = ""
    """A namespace, `namespace/pod` or `namespace/pod/container`."""
    kinds: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    since: float = 0
    after: int = 0
    """Only entries that are newer than this `cursor`."""
    before: int = 0
    """The `cursor` of the first page, so that later pages end at the same moment."""
    older_than: int = 0
    """The id of the entry at which the page before ended."""
    limit: Annotated[int, msgspec.Meta(gt=0, le=MAX_EVENTS)] = MAX_EVENTS

    def matches(self, entry: Entry) -> bool:
        return (
            entry.last >= self.since
            and (not self.subject or f"{entry.subject}/".startswith(f"{self.subject}/"))
            and (not self.kinds or entry.kind in self.kinds)
            and (not self.reasons or entry.reason in self.reasons)
        )


class Found(NamedTuple):
    entries: list[Entry]
    """In the order of their last occurrence."""
    cursor: int
    complete: bool
    """False if the disk was needed and could not be read."""


class History:
    """Folds repeated events into entries, saves them behind the replies, and finds them."""

    def __init__(self, state_dir: Path) -> None:
        self._archive = Archive(state_dir)
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        """By id, in the order of their last occurrence."""
        self._newest: dict[str | tuple[str, str, str], Entry] = {}
        """By subject, and by subject, kind and reason."""
        self._last_ticks: dict[int, int] = {}
        """By id, the tick of the last occurrence."""
        self._clock = BootClock()
        self._last_forgotten = self._clock.tick()
        self._unsaved: dict[int, Entry] = {}
        self._changed = asyncio.Event()
        self._trouble = Trouble()

    @property
    def failing(self) -> bool:
        return bool(self._trouble)

    def add(self, event: Event) -> Entry | None:
        """Add an event. Return its entry if it is news, and None if it is a repeat."""
        subject, message = shortened(str(event.subject)), shortened(event.message)
        cpus, key = str(event.cpus), (subject, event.kind, event.reason)
        entry, now = self._newest.get(key), self._clock.tick()
        if entry and (
            event.repeats
            or (
                entry is self._newest.get(subject)
                and (entry.message, entry.cpus) == (message, cpus)
                and now - self._last_ticks[entry.id] < FOLD_WITHIN_S * TICKS_PER_S
            )
        ):
            entry.count, entry.last, entry.message = entry.count + 1, event.time, message
            self._store(entry, now)
            return None
        when, kind, reason, why = event.time, event.kind, event.reason, shortened_why(event.why)
        entry = Entry(now, when, when, 1, kind, reason, subject, cpus, message, why)
        self._newest[subject] = self._newest[key] = entry
        self._store(entry, now)
        return None if event.repeats else entry

    def _store(self, entry: Entry, now: int) -> None:
        self._last_ticks[entry.id] = now
        self._unsaved.pop(entry.id, None)
        self._entries[entry.id] = self._unsaved[entry.id] = entry
        self._entries.move_to_end(entry.id)
        while len(self._entries) > min(max(IN_MEMORY, len(self._unsaved)), MAX_UNSAVED):
            _, old = self._entries.popitem(last=False)
            self._unsaved.pop(old.id, None)
            del self._last_ticks[old.id]
            self._last_forgotten = max(self._last_forgotten, old.id)
            for key in (old.subject, (old.subject, old.kind, old.reason)):
                if self._newest.get(key) is old:
                    del self._newest[key]
        self._changed.set()

    async def find(self, query: Query) -> Found:
        clock, cursor = self._clock, self._clock.tick()
        cursor = min(query.before or cursor, cursor)
        # All of this boot is newer than a cursor from before it.
        after = query.after if clock.boot < query.after < cursor else clock.boot
        found: list[Entry] = []
        try:
            async with aclosing(self._newest_first(query, after)) as entries:
                async for entry in entries:
                    # What has come since the cursor belongs to the next question.
                    early = cursor < entry.id <= clock.latest
                    due = after < entry.id < cursor if query.after else not early
                    if due and query.matches(entry):
                        found.append(entry)
                        if len(found) == query.limit:
                            break
        except (Unavailable, TimeoutError):
            return Found(found[::-1], cursor, complete=False)
        return Found(found[::-1], cursor, complete=True)

    async def _newest_first(self, query: Query, after: int) -> AsyncGenerator[Entry, None]:
        memory_suffices = after >= self._last_forgotten
        recent = list(reversed(self._entries.values()))
        ids, start, older_than = [entry.id for entry in recent], 0, query.older_than
        if older_than in self._entries:
            start, older_than = ids.index(older_than) + 1, 0
        elif older_than:
            start = len(recent)
        for entry in recent[start:]:
            yield entry
        if memory_suffices:
            return
        given = set(ids)  # The disk has these too, perhaps in an older state.
        async for page in self._archive.read(query.subject, older_than):
            for encoded in page:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    if (entry := _decode(encoded)).id not in given:
                        yield entry

    async def keep_saving(self) -> None:
        while True:
            # The first round writes nothing, and finds out early whether the disk works.
            saving = asyncio.create_task(self._save())
            try:
                if not (await asyncio.wait([saving], timeout=HUNG_AFTER_S))[0]:
                    self._report(f"no answer in {HUNG_AFTER_S:g}s")
                await saving
            finally:
                saving.cancel()
            if self.failing:
                await asyncio.sleep(RETRY_S)
            else:
                await self._changed.wait()
                await asyncio.sleep(SAVE_DELAY_S)

    async def close(self) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                await self._save()
                await self._archive.close()

    async def _save(self) -> None:
        self._changed.clear()
        batch = list(self._unsaved.values())
        counts = [entry.count for entry in batch]
        try:
            await self._archive.write(batch)
        except Unavailable as error:
            self._report(str(error))
            return
        if self._trouble.ends():
            log.info("the history is being written again")
        for entry, count in zip(batch, counts, strict=True):
            if entry.count == count:  # Otherwise it has been repeated since.
                self._unsaved.pop(entry.id, None)

    def _report(self, trouble: str) -> None:
        if self._trouble.begins(trouble):
            log.error("cannot write %s (%s); keeping events in memory", self._archive.path, trouble)
