"""Sets of CPU (or NUMA node) numbers, as integer bitmasks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

LIMIT = 8192
"""Numbers stay below this, which is the most CPUs that Linux can be built for."""

_RANGE = re.compile(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?")


class CpuSet:
    """An immutable set of small numbers. `str` gives the kernel's cpulist form, `0-3,8`."""

    __slots__ = ("mask",)

    def __init__(self, mask: int = 0) -> None:
        self.mask = mask

    @classmethod
    def of(cls, numbers: Iterable[int]) -> CpuSet:
        mask = 0
        for number in numbers:
            mask |= 1 << number
        return cls(mask)

    @classmethod
    def union(cls, sets: Iterable[CpuSet]) -> CpuSet:
        mask = 0
        for each in sets:
            mask |= each.mask
        return cls(mask)

    @classmethod
    def parse(cls, text: str) -> CpuSet:
        """Read a cpulist. Raises ValueError, naming the part that is wrong."""
        mask = 0
        for part in text.split(",") if text.strip() else ():
            match = _RANGE.fullmatch(part)
            if not match:
                raise ValueError(f"{part[:40]!r} is not a number or a range such as 0-3")
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last:
                raise ValueError(f"the range {first}-{last} runs backwards")
            if last >= LIMIT:
                raise ValueError(f"{last} is too large: the highest possible is {LIMIT - 1}")
            mask |= (2 << last) - (1 << first)
        return cls(mask)

    @classmethod
    def parse_or_empty(cls, text: str) -> CpuSet:
        """Read a cpulist that nobody can be asked to correct. A garbled one counts as empty."""
        try:
            return cls.parse(text)
        except ValueError:
            return cls()

    @property
    def lowest(self) -> int:
        """The smallest member, or -1 for the empty set."""
        return (self.mask & -self.mask).bit_length() - 1

    def __or__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask | other.mask)

    def __and__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask & other.mask)

    def __sub__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask & ~other.mask)

    def __le__(self, other: CpuSet) -> bool:
        return not self.mask & ~other.mask

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuSet) and self.mask == other.mask

    def __hash__(self) -> int:
        return hash(self.mask)

    def __bool__(self) -> bool:
        return self.mask != 0

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __contains__(self, number: int) -> bool:
        return bool(self.mask >> number & 1)

    def __iter__(self) -> Iterator[int]:
        mask = self.mask
        while mask:
            bit = mask & -mask
            yield bit.bit_length() - 1
            mask ^= bit

    def __str__(self) -> str:
        return _cpulist(self.mask)

    def __repr__(self) -> str:
        return f"CpuSet({str(self)!r})"


# One decision writes the same few sets to the store, the cgroups, the reply and the log.
@lru_cache(maxsize=128)
def _cpulist(mask: int) -> str:
    runs = []
    while mask:
        bit = mask & -mask
        carried = mask + bit  # The carry runs to the first gap.
        first, last = bit.bit_length() - 1, (carried & -carried).bit_length() - 2
        runs.append(str(first) if first == last else f"{first}-{last}")
        mask &= carried
    return ",".join(runs)


NodeSet = CpuSet
"""NUMA node ids are written and combined exactly as CPU numbers are."""

EMPTY = CpuSet()
