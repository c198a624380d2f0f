"""Booleans, choices and durations, as the config, annotations and options all spell them.

Letter case and surrounding spaces never matter. Each parser raises ValueError.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeVar

from nri_plugin.errors import suggest

_Name = TypeVar("_Name", bound=str)

_BOOLEANS = dict.fromkeys(("true", "t", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "f", "0", "no", "off"), False
)
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001, "us": 0.000001}
_DURATION = re.compile("".join(rf"(?:([0-9]+(?:\.[0-9]+)?){unit})?" for unit in _SECONDS_IN))
_LONGEST_DURATION = 64


def parse_boolean(text: str) -> bool:
    word = text.strip()
    if word.casefold() not in _BOOLEANS:
        raise ValueError(f"expected true or false, not {word[:80]!r}")
    return _BOOLEANS[word.casefold()]


def parse_choice(text: str, names: Iterable[_Name], what: str = "value") -> _Name:
    """Return the one of `names`, which may be an enum, that `text` spells."""
    word, by_folded = text.strip(), {name.casefold(): name for name in names}
    if word.casefold() not in by_folded:
        raise ValueError(f"unknown {what} {word[:80]!r}{suggest(word, by_folded.values())}")
    return by_folded[word.casefold()]


def parse_duration(text: str, examples: str, *, bare_seconds: bool = False) -> float:
    """Return the seconds in a text such as `1h30m` or `2.5s`. An error shows `examples`.

    With `bare_seconds`, a last number without a unit counts as seconds.
    """
    word = "".join(text.lower().split())
    if bare_seconds and word[-1:].isdecimal():
        word += "s"
    match = _DURATION.fullmatch(word) if 0 < len(word) <= _LONGEST_DURATION else None
    if not match:
        raise ValueError(f"{text.strip()[:64]!r} is not a duration such as {examples}")
    amounts = zip(match.groups(default="0"), _SECONDS_IN.values(), strict=True)
    return round(sum(float(amount) * seconds for amount, seconds in amounts), 9)
