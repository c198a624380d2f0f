"""A pod's annotations on the wire, where each is an encoded key and value."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from nri_plugin.allocation.annotation_index import ours_among
from nri_plugin.allocation.annotations import PREFIX
from nri_plugin.protos import nri_pb2

_BEFORE_KEY = rb"\x0a[\x80-\xff]?[\x00-\x7f]"
"""The key's field number, and its length."""
_AFTER_KEY = r"(?:\x12|\Z)"
_SHORTEST = len(PREFIX)


def decode_ours(entries: Sequence[bytes]) -> Mapping[str, str]:
    """Return our annotations, without decoding the others."""
    # Kubernetes limits their bytes, not their number, so most of a great many are too short.
    entries = [each for each in entries[:] if len(each) > _SHORTEST]

    def select(keys: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        candidates = filter(_on_the_wire(keys).match, entries)
        for each in map(nri_pb2.Annotation.FromString, candidates):
            if keys.match(each.key):
                yield each.key, each.value

    return ours_among(select)


def encode_all(annotations: Mapping[str, str]) -> list[bytes]:
    return [nri_pb2.Annotation(key=k, value=v).SerializeToString() for k, v in annotations.items()]


@cache
def _on_the_wire(keys: re.Pattern[str]) -> re.Pattern[bytes]:
    pattern = keys.pattern.replace(r"\Z", _AFTER_KEY)
    return re.compile(_BEFORE_KEY + pattern.encode(), keys.flags)
