"""Failures: those that are the user's to fix, and those that last."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from functools import lru_cache


class UserError(Exception):
    """Bad input or an unsuitable node. The message names the cause; no traceback is shown."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message: the choice nearest to `word`, or else all of them."""
    # Matching is quadratic, and the word may come from a pod, once for each of its containers.
    return _suggestion(word[:100].casefold(), tuple(map(str, choices)))


@lru_cache(maxsize=64)
def _suggestion(word: str, choices: tuple[str, ...]) -> str:
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word, by_folded, n=1)
    if nearest:
        return f"; did you mean {by_folded[nearest[0]]!r}?"
    return f"; choose from {', '.join(by_folded.values())}"


class Trouble:
    """Remembers a problem that lasts, so that it is logged when it begins and when it ends."""

    def __init__(self) -> None:
        self._text = ""

    def __bool__(self) -> bool:
        return bool(self._text)

    def begins(self, text: str) -> bool:
        """Note the problem, and return whether it is a new one."""
        is_new, self._text = text != self._text, text
        return is_new

    def ends(self) -> bool:
        """Note a success, and return whether there was a problem until now."""
        had_one, self._text = bool(self._text), ""
        return had_one
