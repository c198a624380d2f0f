"""Two economies that keep the daemon within 40 MiB."""

from __future__ import annotations

import ctypes
import gc
import importlib
import sys
from types import ModuleType
from typing import Any, cast


class _OnlyNames(ModuleType):
    """prometheus-client insists on `ssl`, but until TLS is asked for it only mentions its names."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def import_without_openssl() -> None:
    """Load the libraries that would bring in OpenSSL: 5 MiB that we never use.

    Whatever imports `ssl` later gets the real one.
    """
    if "ssl" in sys.modules or "_hashlib" in sys.modules:
        return
    modules = cast(dict[str, Any], sys.modules)
    modules["ssl"] = modules["_hashlib"] = None  # The standard library can do without them.
    try:
        importlib.import_module("asyncio")
        importlib.import_module("hashlib")
        modules["ssl"] = _OnlyNames("ssl")
        importlib.import_module("prometheus_client")
    finally:
        del modules["ssl"], modules["_hashlib"]


def return_free_memory() -> None:
    """After a Synchronize: the old books are full of cycles, and glibc would keep its buffers."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
