"""The names in `nri-cpuset/near`, and the hints that they give."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from nri_plugin.placement.request import Locality
from nri_plugin.topology.cpuset import NodeSet

_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]")
_LONGEST_NAME = 127  # Of an alternative name.

Ports = Mapping[str, Sequence[NodeSet]]
"""The NUMA node of each physical port, by interface; and that of each PCI bus, by `pci_bus`."""


def normalized(text: str) -> str:
    """Return the name that a `near` value stands for, cut short if no device's is as long."""
    name = text.strip()[: _LONGEST_NAME + 1]
    return pci_address(name) or name


def pci_address(text: str) -> str | None:
    """Spell a PCI address as sysfs does, or return None if the text is not one."""
    if address := _PCI_ADDRESS.fullmatch(text.lower()):
        return address[0] if address[1] else f"0000:{address[0]}"
    return None


def pci_bus(address: str) -> str:
    """Return `0000:3b` for `0000:3b:00.1`. No interface has a colon in its name."""
    return address.rpartition(":")[0]


def hint_of(name: str, ports: Sequence[NodeSet]) -> tuple[Locality, ...]:
    """Make the hint for a name with these ports, or none if they have no node."""
    # The pod named an interface, not the several nodes that its ports may be on.
    found = Locality.of(name, ports, inferred=len(NodeSet.union(ports)) > 1)
    return (found,) if found.nodes else ()


def hints_among(known: Ports, names: Sequence[str]) -> tuple[Locality, ...]:
    """Make the hints for `near` values from afar. A name that is not known gives none."""
    return tuple(
        hint
        for name in dict.fromkeys(map(normalized, names))
        for hint in hint_of(name, known.get(pci_bus(name) if pci_address(name) else name, ()))
    )
