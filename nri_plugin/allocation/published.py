"""A node's machine, rules and room, as attributes of its NodeResourceTopology.

The records below are the format. Adding a field that a reader may ignore needs no new `FORMAT`;
any other change does, as does a new field of `Policy`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from nri_plugin.allocation.books import Books, adjusted, booked
from nri_plugin.allocation.choice import MAX_NUMA_NODES, NodeId, Share, WrittenBooking
from nri_plugin.allocation.near import Ports
from nri_plugin.allocation.records import decode_cpus, encode, restore_booking, stored_booking
from nri_plugin.allocation.room import count_unbooked_pages, room_for
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import NO_GRANT, Pod
from nri_plugin.errors import UserError
from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import Policy
from nri_plugin.placement.resources import Booking
from nri_plugin.topology.cpuset import EMPTY, LIMIT, CpuSet, NodeSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

FORMAT = "1"
PREFIX = "nri-cpuset/"
FORMAT_ATTRIBUTE = f"{PREFIX}format"
MAX_ATTRIBUTE_LENGTH = 256 << 10
MAX_REFUSED = 100
MAX_PORTS = 512
MAX_THREADS_PER_CORE = 16

_MACHINE, _RULES, _ROOM = f"{PREFIX}machine", f"{PREFIX}rules", f"{PREFIX}room"
_PODS, _REFUSED, _PORTS = f"{PREFIX}pods", f"{PREFIX}refused", f"{PREFIX}ports"
_KINDS_KEPT = 256
"""How many different machines, and rules, are read only once for all the nodes that have them."""

_Record = TypeVar("_Record")


class Unreadable(UserError):
    """A NodeResourceTopology is not one that this version can plan by."""


class NotOurs(Unreadable):
    """Another program has published it."""


class RefusedPod(NamedTuple):
    uid: str
    namespace: str
    name: str
    reason: str
    resize: bool


class _Machine(Struct, omit_defaults=True):
    """It has no name and no amounts of memory, which differ between machines that are alike."""

    cores: Annotated[list[CpuSet], Meta(min_length=1, max_length=LIMIT)]
    l3s: dict[int, CpuSet]
    nodes: dict[NodeId, CpuSet]
    sockets: dict[int, CpuSet]
    distances: dict[NodeId, dict[NodeId, int]]
    slow: CpuSet = EMPTY


class _Rules(Struct):
    reserved: CpuSet
    isolated: CpuSet
    policy: Policy
    allowed_annotations: dict[str, tuple[str, ...]]


class _Room(Struct):
    mode: str
    usable: CpuSet
    taken: CpuSet
    resized: CpuSet
    capacity: WrittenBooking | None
    used: WrittenBooking | None
    groups: Annotated[list[tuple[NodeSet, int]], Meta(max_length=4 * MAX_NUMA_NODES)]


class _Share(Struct, omit_defaults=True):
    cpus: CpuSet = EMPTY
    memory: WrittenBooking | None = None
    groups: tuple[NodeSet, ...] = ()


@dataclass(frozen=True, eq=False)
class PublishedNode:
    """What a node has told of itself. It never changes, and is equal only to itself."""

    mode: str
    """`active`, `disconnected` from its runtime, or in `standby`."""
    rules: Rules
    placer: Placer
    usable: CpuSet
    """The online CPUs that pods' cgroups allow."""
    taken: CpuSet
    """Exclusive CPUs, and those held for a container that has stopped or is still to start."""
    resized: CpuSet
    used: Booking
    groups: Mapping[NodeSet, int]
    """How many containers have their memory bound to each set of NUMA nodes."""
    _pods: str
    """Left as text, since a fleet has very many pods and few are ever looked up."""
    _refused: str
    _ports: str
    _since: Mapping[str, Share | None] = field(default_factory=dict)
    """The pods that have been put into the room, or taken out of it, since it was read."""

    @property
    def free(self) -> CpuSet:
        return self.usable - self.rules.reserved - self.taken

    @cached_property
    def free_by_node(self) -> dict[int, int]:
        free = self.free
        return {node: len(cpus & free) for node, cpus in self.rules.machine.cpus_by_node.items()}

    @property
    def refused(self) -> list[RefusedPod]:
        """The pods that it has refused longest. Raises Unreadable."""
        return _decode(_REFUSED, self._refused, list[RefusedPod])

    @property
    def ports(self) -> Ports:
        """Where what `nri-cpuset/near` can name is. Raises Unreadable."""
        return _read_ports(self._ports)

    def counts(self, uid: str) -> bool:
        """Whether the room already has this pod in it."""
        if uid in self._since:
            return self._since[uid] is not None
        return f'"{uid}":' in self._pods

    def with_pod(self, uid: str, share: Share) -> PublishedNode:
        """Return the node with one more pod in its room."""
        return replace(
            self,
            taken=self.taken | share.cpus,
            used=adjusted(self.used, share.booking, +1),
            groups=Counter(self.groups) + Counter(share.groups),
            _since={**self._since, uid: share},
        )

    def without_pods(self, uids: Collection[str]) -> PublishedNode:
        """Return the node as it will be once these pods have gone. Raises Unreadable."""
        leaving = dict.fromkeys(filter(self.counts, uids))
        if not leaving:
            return self
        taken, used, groups = self.taken, self.used, Counter(self.groups)
        written = _decode(_PODS, self._pods, dict[str, _Share])
        for uid in leaving:
            record = written.get(uid, _Share())
            share = self._since.get(uid) or Share(
                record.cpus, restore_booking(record.memory), record.groups
            )
            taken, used = taken - share.cpus, adjusted(used, share.booking, -1)
            groups -= Counter(share.groups)
        since = {**self._since, **leaving}
        return replace(
            self, taken=taken, resized=self.resized & taken, used=used, groups=groups, _since=since
        )


def write_node(books: Books, mode: str, ports: Ports | None = None) -> dict[str, str]:
    """Return the attributes that describe a node. Equal books give equal text."""
    rules = books.rules
    room = _Room(
        mode,
        books.usable,
        books.taken | books.held,
        books.resized,
        stored_booking(rules.capacity),
        stored_booking({node: has for node, has in sorted(memory_in_use(books).items()) if has}),
        sorted(books.memory_groups.items(), key=lambda pair: pair[0].mask),
    )
    pods = {uid: _share(pod) for uid, pod in (books.expected | books.pods).items() if pod.claims}
    written = _Rules(rules.reserved, rules.isolated, rules.policy, dict(rules.allowed_annotations))
    return {
        FORMAT_ATTRIBUTE: FORMAT,
        _MACHINE: _write_machine(rules.machine),
        _RULES: msgspec.json.encode(written, enc_hook=str, order="deterministic").decode(),
        _ROOM: _encode(room),
        _PODS: _encode(dict(sorted(pods.items()))),
        _REFUSED: _encode(list(islice(_refused(books), MAX_REFUSED))),
        _PORTS: _encode(dict(islice((ports or {}).items(), MAX_PORTS))),
    }


def memory_in_use(books: Books) -> Booking:
    """Return what is booked, and the huge pages that the kernel has given out beyond that."""
    room = room_for(books, (), NO_GRANT, {})
    sizes = {name: 0 for has in books.rules.capacity.values() for name in has.scalars}
    count_unbooked_pages(books, room, sizes, ())
    return room.used


def read_node(attributes: Mapping[str, str]) -> PublishedNode:
    """Read what `write_node` wrote. Raises Unreadable."""
    if (version := attributes.get(FORMAT_ATTRIBUTE)) is None:
        raise NotOurs("its NodeResourceTopology was not published by nri-cpuset")
    if version != FORMAT:
        raise Unreadable(
            f"its NodeResourceTopology has format {version[:20]!r}, and this version of nri-cpuset "
            f"reads format {FORMAT}; run the same version on both sides"
        )
    for name in (_MACHINE, _RULES, _ROOM, _PODS, _REFUSED, _PORTS):
        if name not in attributes:
            raise _bad(name, "it is missing")
        if len(attributes[name]) > MAX_ATTRIBUTE_LENGTH:
            raise _bad(name, f"it is longer than {MAX_ATTRIBUTE_LENGTH} characters")
    machine, placer = _read_machine(attributes[_MACHINE])
    written, room = _read_rules(attributes[_RULES]), _decode(_ROOM, attributes[_ROOM], _Room)
    nodes = NodeSet.of(machine.numa)
    if not (room.usable <= machine.online and all(mems <= nodes for mems, _ in room.groups)):
        raise _bad(_ROOM, "it names CPUs or NUMA nodes that the machine does not have")
    rules = Rules(
        machine,
        written.reserved,
        written.isolated,
        written.policy,
        restore_booking(room.capacity),
        written.allowed_annotations,
    )
    left = room.usable, room.taken, room.resized, restore_booking(room.used), dict(room.groups)
    unread = attributes[_PODS], attributes[_REFUSED], attributes[_PORTS]
    return PublishedNode(room.mode, rules, placer, *left, *unread)


def _share(pod: Pod) -> _Share:
    grants, booking = [booked(claim) for claim in pod.claims.values()], pod.hugepages
    for grant in grants:
        booking = adjusted(booking, grant.booking, +1)
    return _Share(
        CpuSet.union(claim.cpus for claim in pod.claims.values()) or EMPTY,
        stored_booking(booking),
        tuple(sorted((grant.mems for grant in grants if grant.mems), key=lambda mems: mems.mask)),
    )


def _refused(books: Books) -> Iterator[RefusedPod]:
    firsts = (next(iter(pod.refused.values())) for pod in books.pods.values() if pod.refused)
    for each in sorted(firsts, key=lambda each: each.since):
        yield RefusedPod(*each.ref[:3], each.obstacle.reason, each.resize)


@lru_cache(1)
def _write_machine(machine: Machine) -> str:
    distances = {node: dict(each.distances) for node, each in machine.numa.items()}
    levels = machine.l3s, machine.cpus_by_node, machine.sockets
    return _encode(
        _Machine(list(machine.cores.values()), *levels, distances, machine.slow or EMPTY)
    )


@lru_cache(_KINDS_KEPT)
def _read_machine(text: str) -> tuple[Machine, Placer]:
    written = _decode(_MACHINE, text, _Machine)
    if not all(0 < len(core) <= MAX_THREADS_PER_CORE for core in written.cores):
        raise _bad(_MACHINE, f"a core has no threads, or more than {MAX_THREADS_PER_CORE}")
    online, group_of = CpuSet.union(written.cores), []
    cores = {core.lowest: core for core in written.cores}
    for level in (cores, written.l3s, written.nodes, written.sockets):
        if CpuSet.union(level.values()) != online or sum(map(len, level.values())) != len(online):
            raise _bad(
                _MACHINE, "its cores, caches, nodes and sockets do not each have every CPU once"
            )
        group_of.append({cpu: group for group, cpus in level.items() for cpu in cpus})
    core, l3, numa, socket = group_of
    machine = Machine(
        "",
        (Cpu(n, core[n], l3[n], numa[n], socket[n], n in written.slow) for n in online),
        (NumaNode(node, distances=row) for node, row in written.distances.items()),
    )
    return machine, Placer(machine)


@lru_cache(_KINDS_KEPT)
def _read_rules(text: str) -> _Rules:
    return _decode(_RULES, text, _Rules)


@lru_cache(_KINDS_KEPT)
def _read_ports(text: str) -> Ports:
    ports = _decode(_PORTS, text, dict[str, list[NodeSet]])
    if any(len(nodes) > 1 for each in ports.values() for nodes in each):
        raise _bad(_PORTS, "a port is on several NUMA nodes")
    return ports


def _encode(record: object) -> str:
    return encode(record).decode()


def _decode(name: str, text: str, kind: type[_Record]) -> _Record:
    try:
        return msgspec.json.decode(text, type=kind, dec_hook=decode_cpus)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _bad(name, str(error)[:200]) from None


def _bad(name: str, why: str) -> Unreadable:
    return Unreadable(f"the attribute {name} of its NodeResourceTopology cannot be read: {why}")
