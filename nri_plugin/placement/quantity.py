"""Kubernetes quantities, such as `1500m`, `512Mi` and `1e9`."""

from __future__ import annotations

import math
import re
from fractions import Fraction

_LONGEST = 100
_LARGEST_EXPONENT = 100
_LARGEST = 2**63 - 1
_NANO = 10**9

_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_DECIMAL = ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")
_SCALES = {suffix: Fraction(1024) ** power for power, suffix in enumerate(_BINARY)} | {
    suffix: Fraction(1000) ** power for power, suffix in enumerate(_DECIMAL, start=-3)
}
_QUANTITY = re.compile(r"([+-]?)([0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE]([+-]?[0-9]+)|(.*))", re.DOTALL)


def parse_quantity(text: str) -> Fraction:
    """Read a quantity, rounded away from zero to nine decimals. Raises ValueError."""
    text = text.strip()
    if len(text) > _LONGEST:
        raise ValueError(
            f"{text[:20]!r}... is too long: a quantity has {_LONGEST} characters at most"
        )
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a quantity such as 2, 500m or 512Mi")
    sign, number, exponent, suffix = match.groups()
    if exponent is not None:
        if abs(int(exponent)) > _LARGEST_EXPONENT:
            raise ValueError(f"the exponent of {text!r} is beyond {_LARGEST_EXPONENT}")
        scale = Fraction(10) ** int(exponent)
    elif suffix in _SCALES:
        scale = _SCALES[suffix]
    else:
        known = ", ".join(filter(None, _SCALES))
        raise ValueError(f"{text!r} has the unknown suffix {suffix!r}; the suffixes are {known}")
    value = Fraction(math.ceil(Fraction(number) * scale * _NANO), _NANO)
    if value > _LARGEST:
        raise ValueError(f"{text!r} is too large: a quantity is below 8Ei")
    return -value if sign == "-" else value


def format_bytes(amount: int) -> str:
    """Write an amount in the largest binary unit that divides it: `512Mi`, `1025Ki`, `1000`."""
    power = 0
    while amount and amount % 1024 == 0 and power < len(_BINARY) - 1:
        amount //= 1024
        power += 1
    return f"{amount}{_BINARY[power]}"


def format_millicpus(millicpus: int) -> str:
    """Write an amount of CPU as Kubernetes does: `2` or `1500m`."""
    return f"{millicpus}m" if millicpus % 1000 else str(millicpus // 1000)
