"""Values of configs and manifests, as people write them. Each reader raises ValueError."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from nri_plugin.allocation.annotations import NAMES, PREFIX
from nri_plugin.errors import UserError
from nri_plugin.parsing import parse_boolean, parse_choice
from nri_plugin.placement.policy import CpuOption
from nri_plugin.placement.quantity import parse_quantity
from nri_plugin.placement.resources import HUGEPAGES, MEMORY, Booking, Resources, hugepage_name
from nri_plugin.topology.cpuset import CpuSet

_T = TypeVar("_T")
_E = TypeVar("_E", bound=StrEnum)

CLOSEST = "prefer-closest-numa-nodes"
NODE_LIMIT = "max-allowable-numa-nodes"
MAX_NAMESPACES = 1000


@contextmanager
def within(name: object) -> Iterator[None]:
    """Name the key in any error about its value."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


@contextmanager
def in_file(file: object) -> Iterator[None]:
    """Hand any error about a value to the user, under the name of its file."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{file}: {error}") from error


def text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError(
            f"expected one value, not a {'list' if isinstance(value, list) else 'map'}"
        )
    if value is None:
        raise ValueError("the value is missing")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def one_of(value: object, names: Iterable[str], what: str = "value") -> str:
    """Return the name that `value` spells, in any letter case."""
    return str(parse_choice(text(value), names, what))


def member(enum: type[_E]) -> Callable[[object], _E]:
    return lambda value: parse_choice(text(value), enum)


def keyed(
    pairs: Iterable[tuple[object, _T]], names: Iterable[str], what: str = "key"
) -> dict[str, _T]:
    """Return the pairs as a map, with each key in its proper spelling."""
    result: dict[str, _T] = {}
    for key, value in pairs:
        name = one_of(key, names, what)
        if name in result:
            raise ValueError(f"the {what} {name!r} appears twice")
        result[name] = value
    return result


def boolean(value: object) -> bool:
    return parse_boolean(text(value))


def whole_number(value: object) -> int:
    word = text(value)
    if not (match := re.fullmatch(r"([0-9]{1,10})(\.0)?", word)):
        raise ValueError(f"expected a whole number from 0 up, not {word[:80]!r}")
    return int(match[1])


def path(value: object) -> Path:
    word = text(value).removeprefix("unix://")
    if not isinstance(value, str) or not word or word.startswith("~") or not word.isprintable():
        raise ValueError(f"expected a path such as /var/lib/example, not {word[:80]!r}")
    return Path(word)


def cpus(value: object) -> CpuSet:
    parts = value if isinstance(value, list) else [value]
    return CpuSet.union(CpuSet.parse(text(part)) for part in parts)


def amount(value: object) -> Fraction:
    if (quantity := parse_quantity(text(value))) < 0:
        raise ValueError(f"{text(value)} is negative")
    return quantity


def hugepages(name: str) -> str:
    """Return the usual spelling of a resource such as `HugePages-2048Ki`."""
    page_bytes = amount(name[len(HUGEPAGES) :])
    if not page_bytes or page_bytes % 1024:
        raise ValueError("a page size is written in binary units, such as 2Mi or 1Gi")
    return hugepage_name(int(page_bytes))


def pairs(value: object) -> list[tuple[object, object]]:
    """Read a map, the `a=1,b=2` of kubelet's flags, or a list of either. A bare name is true."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list):
        return [pair for each in value for pair in pairs(each)]
    parts = (part.partition("=") for part in text(value).split(",") if part.strip())
    return [(key.strip(), word.strip() if equals else True) for key, equals, word in parts]


def cpu_options(value: object) -> frozenset[CpuOption]:
    chosen = set()
    for name, setting in keyed(pairs(value), CpuOption, "option").items():
        with within(name):
            if boolean(setting):
                chosen.add(CpuOption(name))
    return frozenset(chosen)


def prefers_closest(value: object) -> bool:
    options = keyed(pairs(value), (CLOSEST, NODE_LIMIT), "option")
    with within(NODE_LIMIT):
        whole_number(options.get(NODE_LIMIT, 8))  # Any number of nodes works here.
    with within(CLOSEST):
        return boolean(options.get(CLOSEST, False))


def reserved_cpu_amount(value: object) -> Fraction:
    """Read the amount of CPU in `kubeReserved` or `systemReserved`."""
    amounts = keyed(pairs(value), ("cpu", MEMORY, "ephemeral-storage", "pid"), "resource")
    with within("cpu"):
        return amount(amounts.get("cpu", 0))


def reserved_memory(value: object) -> Booking:
    if not isinstance(value, list):
        raise ValueError("expected a list, such as [{numaNode: 0, limits: {memory: 1Gi}}]")
    booking: dict[int, Resources] = {}
    for entry in value:
        fields = keyed(_map(entry).items(), ("numaNode", "limits"))
        with within("numaNode"):
            node = whole_number(fields.get("numaNode"))
            if node in booking:
                raise ValueError(f"{node} appears twice")
        with within(f"limits of node {node}"):
            limits = _memory_limits(_map(fields.get("limits")))
        booking[node] = Resources(memory=limits.pop(MEMORY, 0), scalars=limits)
    return booking


def _map(value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ValueError("expected lines of `key: value`, with a space after the colon")
    return value


def _memory_limits(limits: Mapping[str, object]) -> dict[str, int]:
    result = {}
    for key, value in limits.items():
        with within(repr(key[:80])):
            if key.casefold().startswith(HUGEPAGES):
                name = hugepages(key)
            else:
                name = one_of(key, (MEMORY, "hugepages-2Mi", "hugepages-1Gi"), "resource")
            if name in result:
                raise ValueError("it appears twice")
            if text(value).endswith("m"):
                raise ValueError(f"{text(value)} means thousandths of a byte; write Mi or M")
            result[name] = int(amount(value))
    return result


def allowed_annotations(value: object) -> dict[str, tuple[str, ...]]:
    """Read a map from the names of annotations to the namespaces that may use them."""
    if not isinstance(value, dict):
        raise ValueError("expected annotations with their namespaces, such as {near: [telco-*]}")
    named = ((text(key).lower().removeprefix(PREFIX), each) for key, each in value.items())
    allowed = {}
    for name, namespaces in keyed(named, NAMES, "annotation").items():
        with within(name):
            allowed[name] = _namespaces(namespaces)
    return allowed


def _namespaces(value: object) -> tuple[str, ...]:
    if value is None:
        raise ValueError('the value is missing; write [] for no namespace, or "*" for all')
    items = value if isinstance(value, list) else [value]
    patterns = [part.strip() for each in items for part in text(each).lower().split(",")]
    if len(patterns) > MAX_NAMESPACES:
        raise ValueError(f"more than {MAX_NAMESPACES} namespaces; use a pattern such as team-*")
    for pattern in patterns:
        if not re.fullmatch(r"[a-z0-9*-]{0,63}", pattern):
            raise ValueError(
                f"{pattern[:80]!r} is not a namespace: one has at most 63 letters, digits and "
                "dashes, and the only wildcard is *"
            )
    return tuple(filter(None, patterns))


def address(value: object) -> tuple[str, int] | None:
    """Read a host and a port, or None for off. A missing host means every IPv4 address."""
    word = "" if value is None else text(value)
    if word.casefold() in ("", "off", "false", "no", "none"):
        return None
    match = re.fullmatch(r"(?:\[(.+)\]|([A-Za-z0-9._-]*)):([0-9]{1,5})", word)
    if not match or int(match[3]) > 65535:
        raise ValueError(
            f"{word[:80]!r} is not an address such as 127.0.0.1:9437, '[::1]:9437' or :9437, "
            "with a port up to 65535"
        )
    host = str(ipaddress.IPv6Address(match[1])) if match[1] else match[2]
    return host or "0.0.0.0", int(match[3])
