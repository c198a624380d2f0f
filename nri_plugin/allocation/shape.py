"""A pod as its spec describes it, with what the runtime does not show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from nri_plugin.allocation.workload import Size
from nri_plugin.placement.resources import NOTHING, Booking, Resources


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class ContainerShape(NamedTuple):
    name: str
    role: Role
    size: Size
    """As the runtime will show it, with its limit as a quota."""
    inherits: bool
    """It has no CPU request or limit of its own, so its size is its pod's."""
    hugepages: Mapping[str, int]
    restarts_to_resize: bool
    """A resize of its CPUs or its memory restarts it."""


class PodShape(NamedTuple):
    containers: tuple[ContainerShape, ...]
    """In the order in which they start. Debug containers are not among them."""
    millicpus: int
    memory: int
    """With `millicpus`, the most that the pod requests at any one time."""
    granted: bool = False
    """The spec has changed since the pod was made, and kubelet says that it has room for that."""

    def container(self, name: str) -> ContainerShape | None:
        return next((each for each in self.containers if each.name == name), None)


def peak_need(needs: Iterable[tuple[Resources, Role]]) -> Resources:
    """Return the most that containers use at once, given in the order in which they start."""
    running = peak = NOTHING
    for need, role in needs:
        if role is Role.INIT:
            peak = peak.most(running + need)
        else:
            running += need
    return peak.most(running)


def peak_booking(bookings: Sequence[tuple[Booking, Role]]) -> Booking:
    """Return the `peak_need` on each NUMA node."""
    return {
        node: peak_need((booking.get(node, NOTHING), role) for booking, role in bookings)
        for node in {node for booking, _ in bookings for node in booking}
    }
