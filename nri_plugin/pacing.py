"""Long work on the loop, cut into slices so that a reply waits for one of them at most.

A thread would be worse: a reply gives up the interpreter at each of its system calls, and would
wait for it again every time.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

SLICE_S = 0.0001
REST_S = 0.001
"""Between slices of a client's work. It caps the CPU that clients can make the daemon use."""

_Item = TypeVar("_Item")


async def paced(items: Iterable[_Item], rest: float = 0) -> AsyncIterator[_Item]:
    """`items`, yielding to the loop for `rest` seconds whenever they have taken a slice."""
    end = time.perf_counter() + SLICE_S
    for item in items:
        yield item
        if time.perf_counter() > end:
            await asyncio.sleep(rest)
            end = time.perf_counter() + SLICE_S
