"""Tells the service manager that started us, if one did, how we are doing."""

from __future__ import annotations

import asyncio
import os
import socket
from contextlib import suppress
from pathlib import Path


def readiness_file() -> Path | None:
    """Return the file that says whether the pod is ready, if this runs in the chart's pod."""
    return Path(name) if (name := os.environ.get("NRI_CPUSET_READINESS")) else None


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.setblocking(False)
            manager.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def feed_watchdog() -> None:
    """Show that the loop is alive, for as long as it is."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    while microseconds.isdecimal() and int(microseconds):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 4e6)
