"""YAML (and so JSON) from users, read within limits and without YAML 1.1's surprises.

Keys are text. Of values, only whole decimal numbers, `true`, `false` and `null` change type. `010`,
`1.10`, `1:30`, `no` and dates stay the text that was typed, for the reader of that key to judge.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from nri_plugin.errors import UserError

MAX_BYTES = 8 << 20
MAX_DEPTH = 100
MAX_VALUES = 1_000_000
"""An alias counts as all that it stands for, and a long text as several values."""

OnRepeat = Callable[[str, object, object], object]
"""Given a repeated key, its value so far and its next one, returns the value that counts."""

_CHARACTERS_PER_VALUE = 100
_HARMLESS_TAGS = {None, "!", *(f"tag:yaml.org,2002:{n}" for n in ("str", "map", "seq", "merge"))}
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile("0|-?[1-9][0-9]{0,29}")
_ANY_BASE = re.compile(
    "[-+]?(0|[1-9][0-9]{0,29}|0[box][0-9a-f]{1,64}|(0[0-7]{1,29}))", re.IGNORECASE
)
_SURROGATE_PAIR = re.compile(rb"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})")
# What pasting leaves behind, which is hard to see and gets only a vague syntax error.
_HINTS = {
    rb"(?m)^ *\t": "indent with spaces, not tabs",
    rb"\xc2\xa0": "replace the non-breaking spaces with plain ones",
    rb"(?m)(^|\s)//": "a comment starts with #, not //",
    rb"[\s\[,]\*": 'put a value that starts with * in quotes, as in "*"',
    rb"(?m)^```": "remove the ``` lines",
    rb"(?m)(^|: |- ) *\{\{": "render a template first, as with `helm template`",
}


def read_documents(
    data: bytes, source: str, on_repeat: OnRepeat | None = None, like_kubectl: bool = False
) -> list[object]:
    """Read every document that is not empty. `source` names the input in errors.

    `like_kubectl` takes any tag, whole numbers in any base, and a repeated key's last value.
    """
    if len(data) > MAX_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_BYTES >> 20} MiB")
    # JSON may write an emoji as two escapes, which libyaml refuses.
    data = _SURROGATE_PAIR.sub(lambda pair: json.loads(b'"%s"' % pair[0]).encode(), data)
    builder = _Builder(data, on_repeat, like_kubectl)
    try:
        return [each for each in builder.documents() if each is not None]
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 0
        line = f", line {number}" if number else ""
        near = b"\n".join(data.splitlines()[max(number - 3, 0) : number])
        context = f" {error.context}" if error.context else ""
        hints = "".join(f" ({hint})" for sign, hint in _HINTS.items() if re.search(sign, near))
        raise UserError(f"{source}{line}: {error.problem}{context}{hints}") from error
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{source} is not UTF-8 text: {error.reason} at byte {error.position}"
        ) from error


def read_mapping(data: bytes, source: str, on_repeat: OnRepeat | None = None) -> dict[str, Any]:
    """Read the one document of a settings file, which may be empty."""
    documents = read_documents(data, source, on_repeat) or [{}]
    if len(documents) > 1:
        raise UserError(f"{source} has {len(documents)} YAML documents; join them into one")
    if not isinstance(documents[0], dict):
        raise UserError(f"{source} must hold lines of `key: value`, with a space after the colon")
    return documents[0]


class _Builder:
    """Builds values from libyaml's events. `yaml.load` has no limits, and deep nesting kills it."""

    def __init__(self, data: bytes, on_repeat: OnRepeat | None, like_kubectl: bool) -> None:
        self._on_repeat = (lambda _key, _earlier, later: later) if like_kubectl else on_repeat
        self._like_kubectl = like_kubectl
        self._events: Iterator[Any] = yaml.parse(data, yaml.CSafeLoader)
        self._anchors: dict[str, tuple[object, int, int]] = {}
        """Each anchor's value, how many values that counts as, and how many levels it has."""
        self._count = self._deepest = 0

    def documents(self) -> Iterator[object]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                yield self._value(next(self._events), 0)

    def _value(self, event: Any, depth: int) -> object:
        if event.anchor is None:
            return self._build(event, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refusal(event, "this alias does not follow a complete anchor of its name")
            value, count, levels = self._anchors[event.anchor]
            self._charge(event, count, depth + levels)
            return value
        count, deepest, self._deepest = self._count, self._deepest, depth
        value = self._build(event, depth)
        self._anchors[event.anchor] = value, self._count - count, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _build(self, event: Any, depth: int) -> object:
        if event.tag not in _HARMLESS_TAGS and not self._like_kubectl:
            raise _refusal(event, f"the tag {event.tag!r:.60} is not supported")
        if isinstance(event, yaml.ScalarEvent):
            text = event.value
            self._charge(event, 1 + len(text) // _CHARACTERS_PER_VALUE, depth)
            if self._like_kubectl:
                return _kubectl_scalar(event)
            if not event.implicit[0]:  # It is quoted.
                return text
            return int(text) if _INTEGER.fullmatch(text) else _WORDS.get(text, text)
        self._charge(event, 1, depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(each, depth + 1) for each in self._children()]
        return self._mapping(depth + 1)

    def _mapping(self, depth: int) -> dict[str, object]:
        own: dict[str, object] = {}
        inherited: dict[str, object] = {}
        for event in self._children():
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if isinstance(key, (dict, list)):
                raise _refusal(event, "a key must be a single value")
            if key == "<<":
                for each in value if isinstance(value, list) else [value]:
                    if not isinstance(each, dict):
                        raise _refusal(event, "`<<` takes a map, or a list of maps")
                    inherited |= {k: v for k, v in each.items() if k not in inherited}
            elif self._on_repeat and str(key) in own:
                own[str(key)] = self._on_repeat(str(key), own[str(key)], value)
            # Charts often give a label twice, so a repeat that agrees is let through.
            elif own.setdefault(str(key), value) != value:
                raise _refusal(event, f"the key {key!r:.60} appears twice")
        return inherited | own

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _charge(self, event: Any, count: int, depth: int) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise _refusal(event, f"more than {MAX_VALUES:,} values, counting what aliases repeat")
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_DEPTH:
                raise _refusal(event, f"nested more than {MAX_DEPTH} levels deep")


def _kubectl_scalar(event: Any) -> object:
    text, tag = event.value, (event.tag or "").removeprefix("tag:yaml.org,2002:")
    with suppress(ValueError):
        if tag == "binary":
            return base64.b64decode(text).decode(errors="replace")
        if event.implicit[0] or tag in ("int", "bool", "null"):
            if number := _ANY_BASE.fullmatch(text[:1] + text[1:].replace("_", "")):
                return int(number[0], 8 if number[2] else 0)
            return _WORDS.get(text, text)
    return text


def _refusal(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
