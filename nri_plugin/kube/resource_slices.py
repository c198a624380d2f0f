"""What the node's ResourceSlices say of where its DRA devices are. Nothing else of them is kept."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from nri_plugin.kube.api import Api, Resource
from nri_plugin.topology.cpuset import LIMIT

log = logging.getLogger(__name__)

MOST_SLICES = 1024
MOST_DEVICES = 8192
"""With a place, in all the slices together."""

_STANDARD_DOMAIN = "resource.kubernetes.io/"
_PCI_NAMES = ("pciBusID", "pciAddress")
_NUMA_NAMES = ("numaNode", "numaNodeID")


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


class Place(NamedTuple):
    """What a driver says of where a device is."""

    pci_address: str
    numa_node: int | None


class _Attribute(msgspec.Struct):
    text: str = msgspec.field(default="", name="string")
    number: int | None = msgspec.field(default=None, name="int")
    numbers: list[int] | None = msgspec.field(default=None, name="ints")


class _Device(msgspec.Struct):
    name: str
    attributes: dict[str, _Attribute] | None = None


class _Pool(msgspec.Struct):
    name: str
    generation: int = 0


class _Spec(msgspec.Struct):
    driver: str
    pool: _Pool
    devices: list[_Device] | None = None


class _Object(msgspec.Struct):
    spec: _Spec


class Slice(NamedTuple):
    """What is kept of a ResourceSlice."""

    pool: tuple[str, str]
    """The driver's name, and the pool's."""
    generation: int
    places: dict[str, Place]


class ResourceSlices:
    """The places of the node's DRA devices, by the newest generation of each pool."""

    def __init__(self) -> None:
        self._slices: dict[str, Slice] = {}
        self._current: dict[DeviceId, Place] | None = None
        """Derived from the slices at the first question after a change."""
        self._devices = 0
        self._warned = False

    @property
    def any_placed(self) -> bool:
        return self._devices > 0

    def place(self, device: DeviceId) -> Place | None:
        if self._current is None:
            by_age = sorted(self._slices.values(), key=lambda each: each.generation)
            newest = {each.pool: each.generation for each in by_age}
            self._current = {
                DeviceId(*each.pool, name): place
                for each in by_age
                if each.generation == newest[each.pool]
                for name, place in each.places.items()
            }
        return self._current.get(device)

    async def follow(self, api: Api) -> None:
        """Keep up with the API server, for good. What was last seen stands while it is away."""
        await api.ready()
        # A server before Kubernetes 1.34 does not have this version.
        slices = Resource("/apis/resource.k8s.io/v1/resourceslices", read_slice, optional=True)
        await api.watch(slices, f"spec.nodeName={api.node_name}", self.replace, self.change)

    def replace(self, slices: Mapping[str, Slice]) -> None:
        """Take these, by uid, for all of the node's slices."""
        self._slices, self._current, self._devices = {}, None, 0
        for uid, each in slices.items():
            self.change(uid, each)

    def change(self, uid: str, new: Slice | None) -> None:
        """Take in a slice that is new or has changed, or with None, drop it."""
        self._current = None
        if old := self._slices.pop(uid, None):
            self._devices -= len(old.places)
        if new is None:
            return
        if len(self._slices) < MOST_SLICES and self._devices + len(new.places) <= MOST_DEVICES:
            self._slices[uid] = new
            self._devices += len(new.places)
        elif not self._warned:
            self._warned = True
            limits = f"{MOST_SLICES} ResourceSlices or {MOST_DEVICES} DRA devices"
            log.warning("the node has more than %s; the rest give no hints", limits)


def read_slice(resource: msgspec.Raw) -> Slice:
    """Reduce a ResourceSlice's JSON to its devices' places. Raises msgspec.DecodeError."""
    spec = msgspec.json.decode(resource, type=_Object).spec
    places = {each.name: place for each in spec.devices or () if (place := _place(each))}
    return Slice((spec.driver, spec.pool.name), spec.pool.generation, places)


def _place(device: _Device) -> Place | None:
    address = next((each.text for each in _named(device, _PCI_NAMES) if each.text), "")
    # A list starts with the device's own node. The others are only near it.
    numbers = (it.numbers[0] if it.numbers else it.number for it in _named(device, _NUMA_NAMES))
    node = next((each for each in numbers if each is not None and 0 <= each < LIMIT), None)
    return Place(address, node) if address or node is not None else None


def _named(device: _Device, names: tuple[str, ...]) -> Iterator[_Attribute]:
    """Yield the attributes that have one of these names, in any domain, the standard one first."""
    attributes = device.attributes or {}
    found = (key for key in attributes if key.rpartition("/")[2] in names)
    for key in sorted(found, key=lambda key: not key.startswith(_STANDARD_DOMAIN)):
        yield attributes[key]
