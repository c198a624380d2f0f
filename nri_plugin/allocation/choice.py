"""The scheduler's choice for a pod, and the annotation that carries it to the node.

A pod's author can write that annotation too. So a choice only ever narrows the room in which the
node plans by its own rules, and one that exceeds what its pod requests is ignored.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from nri_plugin.allocation.records import decode_cpus, encode, restore_booking, stored_booking
from nri_plugin.allocation.shape import ContainerShape, PodShape, Role, peak_booking
from nri_plugin.allocation.state import Grant
from nri_plugin.placement.resources import NOTHING, Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

CHOICE_ANNOTATION = "scheduler.nri-cpuset/choice"
MAX_CHOICE_LENGTH = 16 << 10
MAX_NUMA_NODES = 256

NodeId = Annotated[int, Meta(ge=0, lt=MAX_NUMA_NODES)]
_Amount = Annotated[int, Meta(ge=0)]
WrittenBooking = dict[NodeId, tuple[_Amount, dict[str, _Amount]]]
"""By NUMA node: bytes of memory, and of each size of huge page."""


class Share(NamedTuple):
    """What one pod takes of a node's room."""

    cpus: CpuSet
    booking: Booking
    groups: tuple[NodeSet, ...]
    """The memory nodes of each of its containers that is bound to some."""


class Choice(NamedTuple):
    """The CPUs and memory that were planned for a pod."""

    grants: Mapping[str, Grant]
    """By container. One that gets neither is left out."""
    share: Share
    """The most that they take at any one time."""

    @classmethod
    def of(cls, grants: Mapping[str, Grant], shape: PodShape) -> Choice:
        kept = {
            name: Grant(grant.cpus, mems=grant.mems, booking=grant.booking)
            for name, grant in grants.items()
            if grant.cpus or grant.booking
        }
        roles = [(kept[each.name], each.role) for each in shape.containers if each.name in kept]
        share = Share(
            CpuSet.union(grant.cpus for grant in kept.values()),
            peak_booking([(grant.booking, role) for grant, role in roles]),
            tuple(grant.mems for grant, role in roles if grant.mems and role is not Role.INIT),
        )
        return cls(kept, share)


class _Container(Struct, omit_defaults=True):
    cpus: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    memory: WrittenBooking | None = None


class _Annotation(Struct):
    format: Literal[1]
    pod: str
    """Its uid, so that a copy of the pod does not inherit its choice."""
    containers: dict[str, _Container]


def write_choice(choice: Choice, uid: str) -> str:
    """Return the value of CHOICE_ANNOTATION for the pod with this uid."""
    containers = {
        name: _Container(grant.cpus or EMPTY, grant.mems or EMPTY, stored_booking(grant.booking))
        for name, grant in choice.grants.items()
    }
    return encode(_Annotation(1, uid, containers)).decode()


def read_choice(text: str, uid: str, shape: PodShape) -> Choice | None:
    """Read CHOICE_ANNOTATION. Return None unless it is sound, and made for this very pod."""
    if not 0 < len(text) <= MAX_CHOICE_LENGTH:
        return None
    try:
        written = msgspec.json.decode(text, type=_Annotation, dec_hook=decode_cpus)
    except (msgspec.DecodeError, RecursionError):
        return None
    grants = {
        name: Grant(each.cpus, mems=each.mems, booking=restore_booking(each.memory))
        for name, each in written.containers.items()
    }
    shapes = {each.name: each for each in shape.containers}
    if written.pod != uid or not all(_asks_for(shapes.get(n), g) for n, g in grants.items()):
        return None
    choice = Choice.of(grants, shape)
    # Init containers may have run on other CPUs than those that follow them.
    return choice if choice.grants and len(choice.share.cpus) * 500 <= shape.millicpus else None


def _asks_for(container: ContainerShape | None, grant: Grant) -> bool:
    if container is None or len(grant.cpus) not in (0, container.size.whole_cpus):
        return False
    most = Resources(memory=max(container.size.memory, 1), scalars=container.hugepages)
    total = sum(grant.booking.values(), NOTHING)
    return all(amount <= most.amount(name) for name, amount in total.amounts().items())
