"""Reading the Kubernetes objects in files, as `kubectl apply -f` does."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from nri_plugin.config.userfile import read_bounded
from nri_plugin.config.yamlfile import MAX_BYTES, read_documents
from nri_plugin.errors import UserError
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.templates import BUILT_IN

_SUFFIXES = (".json", ".yaml", ".yml")
_SPACE = re.compile(r"\s*")


def source_name(source: str | Path) -> str:
    return "standard input" if str(source) == "-" else str(source)


def kind_of(field: Field) -> str:
    return field["kind"].text.casefold()[:100]


def read_objects(source: str | Path, warn: Callable[[str], None]) -> Iterator[Field]:
    """Yield the objects of a file, a directory or standard input (`-`), with lists opened."""
    for name, data in _files(source):
        documents = read_documents(_separated(data), name, like_kubectl=True)
        for number, document in enumerate(documents, start=1):
            field = Field(document, f"{name}, document {number}" if len(documents) > 1 else name)
            if not (isinstance(document, list) or _has_kind(field)):
                raise field.error("is not a Kubernetes object: it has no `kind`")
            yield from _flattened(field, "", warn)


def _files(source: str | Path) -> Iterator[tuple[str, bytes]]:
    if str(source) == "-":
        yield source_name(source), sys.stdin.buffer.read(MAX_BYTES + 1)
        return
    try:
        paths = sorted(each for each in Path(source).iterdir() if each.suffix in _SUFFIXES)
    except PermissionError as error:
        raise UserError(f"cannot read {source}: {error.strerror}") from error
    except (OSError, ValueError):
        paths = [Path(source)]  # It is a file, or reading it will say what is wrong.
    for path in paths:
        yield str(path), read_bounded(path, MAX_BYTES)


def _separated(data: bytes) -> bytes:
    """Turn JSON objects that follow one another, as `jq` prints them, into YAML documents."""
    if not data.lstrip().startswith(b"{") or len(data) > MAX_BYTES:
        return data
    text, decoder, parts, start = data.decode("latin-1").strip(), json.JSONDecoder(), [], 0
    try:
        while start < len(text):
            end = decoder.raw_decode(text, start)[1]
            parts.append(text[start:end])
            start = gap.end() if (gap := _SPACE.match(text, end)) else end
    except (ValueError, RecursionError):
        return data  # YAML's reader knows more forms, and words the errors.
    return "\n--- ".join(parts).encode("latin-1") if len(parts) > 1 else data


def _has_kind(field: Field) -> bool:
    return isinstance(field.value, dict) and bool(field["kind"].text)


def _flattened(field: Field, item_kind: str, warn: Callable[[str], None]) -> Iterator[Field]:
    if isinstance(field.value, list):
        for item in field.elements():
            yield from _flattened(item, item_kind, warn)
    elif _has_kind(field):
        listed = kind_of(field).removesuffix("list")
        known_list = listed != kind_of(field) and (not listed or listed in BUILT_IN)
        if known_list or isinstance(field["items"].value, list):
            for item in field["items"].elements():
                yield from _flattened(item, listed, warn)
        else:
            yield field
    elif item_kind and isinstance(field.value, dict):
        # The API server leaves the kind out of the items of, say, a PodList.
        yield Field({**field.value, "kind": item_kind}, field.source, field.path)
    else:
        warn(str(field.error("is skipped: it has no `kind`")))
