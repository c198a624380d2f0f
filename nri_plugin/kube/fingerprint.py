"""The fingerprint by which scheduler-plugins tells which pods a node's zones account for."""

from __future__ import annotations

from collections.abc import Iterable

from xxhash import xxh64_hexdigest, xxh64_intdigest


def pods_fingerprint(pods: Iterable[tuple[str, str]]) -> str:
    """Return the fingerprint of pods, each given by its namespace and name, in any order."""
    hashes = sorted(
        xxh64_intdigest(name.encode(), xxh64_intdigest(namespace.encode()))
        for namespace, name in pods
    )
    return "pfp0v001" + xxh64_hexdigest(b"".join(each.to_bytes(8, "little") for each in hashes))
