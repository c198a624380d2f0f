"""The failure that is the user's to fix."""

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
