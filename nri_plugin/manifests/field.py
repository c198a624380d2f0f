"""A value in a manifest, which knows where it is and so can say what is wrong with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nri_plugin.config import values
from nri_plugin.errors import UserError

_T = TypeVar("_T")


class Field:
    """Reads a YAML value as a mapping, a list or a scalar. Its errors name its file and path."""

    def __init__(self, value: object, source: str, path: str = "") -> None:
        self.value = value
        """The value as it was parsed, or None for a field that is absent."""
        self.source, self.path = source, path
        self._spellings: dict[str, list[str]] = {}
        for key in value if isinstance(value, dict) else ():
            self._spellings.setdefault(key.strip().casefold(), []).append(key)

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str) -> Field:
        """Return the member of that name, in any letter case."""
        key, *others = self._spellings.get(name.casefold(), [name])
        if others:
            raise self.error(f"has {name} twice")
        return self._member(key)

    def items(self) -> list[tuple[str, Field]]:
        return [(key.strip(), self._member(key)) for key in self._members()]

    def elements(self) -> list[Field]:
        if self.value is None:
            return []
        if not isinstance(self.value, list):
            raise self.error("must be a list, with `- ` before each item")
        return [Field(each, self.source, f"{self.path}[{i}]") for i, each in enumerate(self.value)]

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

    def _member(self, key: str) -> Field:
        shown = key if key.isprintable() and len(key) < 100 else f"{key!r:.100}"
        path = f"{self.path}.{shown}" if self.path else shown
        return Field(self._members().get(key), self.source, path)
