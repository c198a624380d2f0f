"""Maps within maps, as config files have them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def merged(base: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a JSON merge patch: maps merge, null deletes, and anything else replaces."""
    result = dict(base)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = merged(table(result, key), value)
        else:
            result[key] = value
    return result


def table(settings: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """Return the nested map under `keys`, or an empty one."""
    for key in keys:
        inner = settings.get(key)
        settings = inner if isinstance(inner, dict) else {}
    return settings
