"""A value in a manifest, which knows where it is and so can say what is wrong with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from nri_plugin.config import values
from nri_plugin.errors import UserError

_T = TypeVar("_T")


class Field:
    """Reads a YAML value as a mapping, a list or a scalar. Its errors name its file and path."""

    def __init__(self, value: object, source: str, step: str = "", parent: Field | None = None):
        self.value = value
        """The value as it was parsed, or None for a field that is absent."""
        self.source = source
        self._step, self._parent = step, parent

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str) -> Field:
        """Return the member of that name, in any letter case."""
        key, *others = self._spellings.get(name.casefold(), [name])
        if others:
            raise self.error(f"has {name} twice")
        return self.member(key)

    def member(self, key: str) -> Field:
        """Return the member whose key is exactly this."""
        shown = key if len(key) < 100 and key.isprintable() else f"{key[:100]!r:.100}"
        return Field(self._members().get(key), self.source, f".{shown}", self)

    def items(self) -> list[tuple[str, Field]]:
        """Return the members that have a value. `kubectl apply` drops the others."""
        members = self._members().items()
        return [(key.strip(), self.member(key)) for key, value in members if value is not None]

    def elements(self) -> list[Field]:
        if self.value is None:
            return []
        if not isinstance(self.value, list):
            raise self.error("must be a list, with `- ` before each item")
        return [Field(each, self.source, f"[{i}]", self) for i, each in enumerate(self.value)]

    @property
    def path(self) -> str:
        return f"{self._parent.path if self._parent is not None else ''}{self._step}".lstrip(".")

    @property
    def text(self) -> str:
        return self._read(values.text, "")

    @property
    def flag(self) -> bool:
        return self._read(values.boolean, False)

    def count(self, default: int) -> int:
        return self._read(values.whole_number, default)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.source}: {self.path or 'it'} {problem}")

    def _read(self, reader: Callable[[object], _T], default: _T) -> _T:
        try:
            return default if self.value in (None, "") else reader(self.value)
        except ValueError as error:
            raise self.error(f"is not valid: {error}") from error

    def _members(self) -> dict[str, object]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error("must hold lines of `key: value`, with a space after the colon")
        return self.value

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for key in self._members():
            spellings.setdefault(key.strip().casefold(), []).append(key)
        return spellings
