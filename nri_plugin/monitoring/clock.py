"""The clock that orders the history. Neither a change of the date nor a restart moves it."""

from __future__ import annotations

import time
import zlib

from nri_plugin.host.kernelfile import read_text

TICKS_PER_S = 1_000_000

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
# Ticks stay above the ids of 0.1.0, which were microseconds since 1970, and below 2**53, past
# which JSON's readers round them.
_EARLIEST_BOOT, _BOOT_SPACING = 2**51, 2**20


class BootClock:
    """Counts microseconds since the boot, from a start that differs for each boot.

    Within a boot, every tick is higher than all before it, in any process. Ticks of different
    boots are in no order, and are equal only by a remote chance. Nothing is asked of a disk.
    """

    def __init__(self) -> None:
        self.boot = (
            _EARLIEST_BOOT + zlib.crc32((read_text(_BOOT_ID) or "").encode()) * _BOOT_SPACING
        )
        self.latest = self.boot

    def tick(self) -> int:
        since_boot = time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000
        self.latest = max(self.latest + 1, self.boot + since_boot)
        return self.latest
