"""Picks our annotations out of a pod's, and keeps no more of them than the limits allow."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from nri_plugin.allocation.annotations import (
    MAX_LENGTH,
    MAX_NEAR,
    NAMES,
    PREFIX,
    Exclusive,
    listed,
    split_key,
)

MAX_KEYS = 100
MAX_MISSPELT = 8
MAX_TOTAL = 8192
"""Characters in all of a pod's keys and values. Text that is not ASCII counts four times."""

_OURS = re.compile(re.escape(PREFIX), re.IGNORECASE | re.ASCII)
_KNOWN = re.compile(rf"{_OURS.pattern}(?:{'|'.join(NAMES)})(?:\.|\Z)", _OURS.flags)
_FOR_WHOLE_POD = re.compile(rf"{re.escape(PREFIX)}(?:{'|'.join(NAMES)})\Z", re.ASCII)
_TOO_LONG = " " * (MAX_LENGTH + 1)
"""Stands for every value that is over the limit, so that none of them is kept."""

Selector = Callable[[re.Pattern[str]], Iterable[tuple[str, str]]]
"""Yields the keys and values of the annotations whose keys match."""


class Indexed(Mapping[str, str]):
    """A pod's annotations of ours, within the limits, under their keys in lower case."""

    __slots__ = ("_values", "excess", "misspelt", "near_keys")

    def __init__(self, annotations: Mapping[str, str], excess: str = "") -> None:
        self.excess = excess
        """Which limit the pod is over, if any. Only some of its annotations are here then."""
        self.misspelt: dict[str, tuple[str, ...]] = {}
        """Keys with unknown names, by the container that they are for, or "" for all."""
        self._values: dict[str, str] = {}
        for written in sorted(annotations):
            name, container = split_key(written)
            key = _key(name, container)
            self._values[key] = annotations[written] if name in NAMES else ""
            if name not in NAMES:
                self.misspelt[container] = (*self.misspelt.get(container, ()), key)
        self.near_keys = [key for key in self._values if split_key(key)[0] == "near"][:MAX_NEAR]

    def __getitem__(self, key: str) -> str:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return bool(self._values or self.excess)

    def keys_for(self, name: str, container: str) -> list[str]:
        """Return the keys of this name that apply to `container`, the one that wins first."""
        return [key for key in (_key(name, container), _key(name, "")) if key in self._values]

    def misspelt_for(self, container: str) -> tuple[str, ...]:
        return self.misspelt.get("", ()) + self.misspelt.get(container, ())


def ours(annotations: Mapping[str, str]) -> Indexed:
    """Pick our annotations out of all of a pod's, and index them, if that is not done yet.

    The result is small whatever the input. For a pod over a limit it has, for the sake of
    containers that already run, the annotations with known names if those alone are within the
    limits, and else those for the whole pod. The order of the input never matters.
    """
    if isinstance(annotations, Indexed):
        return annotations
    return ours_among(lambda keys: ((k, annotations[k]) for k in filter(keys.match, annotations)))


def ours_among(select: Selector) -> Indexed:
    """Do as `ours` does, for annotations that are too costly to decode all."""
    kept = _some(select(_OURS))
    if excess := _excess(kept):
        kept = _some(select(_KNOWN))
        if _excess(kept):
            kept = _some(select(_FOR_WHOLE_POD))
        if _excess(kept):
            kept = {key: value for key, value in kept.items() if value.isascii()}
    return Indexed(kept, excess) if kept or excess else _NONE


def _some(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Copy annotations, but no more of them than it takes to see that they are too many."""
    some = islice(pairs, MAX_KEYS + 1)
    return {key: value if len(value) <= MAX_LENGTH else _TOO_LONG for key, value in some}


def _excess(annotations: Mapping[str, str]) -> str:
    if len(annotations) > MAX_KEYS:
        return f"the pod has more than {MAX_KEYS} {PREFIX} annotations"
    texts = (text for pair in annotations.items() for text in pair if text is not _TOO_LONG)
    if sum(len(text) * (1 if text.isascii() else 4) for text in texts) > MAX_TOTAL:
        return f"the pod's {PREFIX} annotations have more than {MAX_TOTAL} characters in all"
    if len(misspelt := [key for key in annotations if not _KNOWN.match(key)]) > MAX_MISSPELT:
        example = min(misspelt)[:128]
        return f"the pod has more than {MAX_MISSPELT} unknown annotations, such as {example!r}"
    return ""


def near_names(annotations: Mapping[str, str], container: str | None = None) -> list[str]:
    """List what one container, or else any, wants to be near, for looking up in advance."""
    found = ours(annotations)
    keys = found.near_keys if container is None else found.keys_for("near", container)[:1]
    return list(islice((name for key in keys for name in listed(found[key])), MAX_NEAR))


def opts_any_out(annotations: Mapping[str, str]) -> bool:
    """Whether some container of the pod has `exclusive: "false"` to itself."""
    pairs = ((split_key(key), value) for key, value in ours(annotations).items())
    values = (value for (name, container), value in pairs if name == "exclusive" and container)
    return any(value.strip().lower() == Exclusive.NEVER for value in values)


def is_ours(key: str) -> bool:
    return bool(_OURS.match(key))


def _key(name: str, container: str) -> str:
    return f"{PREFIX}{name}.{container}" if container else f"{PREFIX}{name}"


_NONE = Indexed({})
