"""What keeps reports small, whatever the pods are like."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from nri_plugin.allocation.state import StandingRefusal
from nri_plugin.engine.snapshot import ContainerView

MAX_TEXT = 1000
"""Characters in a message."""
MAX_WHY = 3000
"""Characters in all the sentences that explain one event."""
MAX_TROUBLED = 1000
"""How many refusals a report lists, and how many degraded containers of the shared pool."""
MAX_SHARED = 5000
"""How many other containers of the shared pool a report lists."""

_Listed = TypeVar("_Listed", ContainerView, StandingRefusal)


def shortened(text: str, limit: int = MAX_TEXT) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def shortened_why(sentences: Iterable[str]) -> tuple[str, ...]:
    kept, room = [], MAX_WHY
    for sentence in sentences:
        if room > 0:
            kept.append(shortened(sentence, room))
        room -= len(sentence)
    return tuple(kept)


def fair_selection(items: Sequence[_Listed], limit: int) -> Sequence[_Listed]:
    """Keep `limit` items, in order. Pods take turns, so that one with many hides no other's."""
    if len(items) <= limit:
        return items
    seen: Counter[str] = Counter()
    turns = []
    for item in items:
        turns.append(seen[item.ref.uid])
        seen[item.ref.uid] += 1
    chosen = sorted(range(len(items)), key=turns.__getitem__)[:limit]
    return [items[index] for index in sorted(chosen)]
