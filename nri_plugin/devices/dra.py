"""Where the devices are that a pod got through dynamic resource allocation (DRA).

kubelet says which devices a container has, and the node's ResourceSlices say where they are.
Neither's silence refuses a pod: the container is then placed without these hints. kubelet is not
asked while no slice places a device, nor about a pod that its DRA checkpoint does not name. It
writes that file before it makes the pod's sandbox.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nri_plugin.allocation.near import pci_address
from nri_plugin.allocation.workload import PodSpec, Qos
from nri_plugin.config.schema import Config
from nri_plugin.devices.assignments import (
    WHOLE_POD,
    Assignments,
    ByContainer,
    Unanswered,
    names_pod,
)
from nri_plugin.devices.device_nodes import Devices
from nri_plugin.kube.podresources import DRA_CHECKPOINT
from nri_plugin.kube.resource_slices import DeviceId, Place, ResourceSlices
from nri_plugin.placement.request import Locality
from nri_plugin.protos import podresources_pb2 as api
from nri_plugin.topology.cpuset import EMPTY, NodeSet

log = logging.getLogger(__name__)

# Counted from the question, so that a hung kubelet delays a pod once, not each of its containers.
_WAIT_SECONDS = 0.5

_Claimed = Mapping[str, frozenset[DeviceId]]
"""By container name, and under WHOLE_POD for all of them together."""


class _Answer(NamedTuple):
    hints: ByContainer
    unplaced: frozenset[DeviceId] = frozenset()
    """The pod's devices that no slice placed. A driver may publish them later."""


class _Lookup(NamedTuple):
    task: asyncio.Task[_Answer | str]
    """Ends in an answer, or in why there is none."""
    started: float

    @property
    def outcome(self) -> _Answer | str:
        if self.task.done() and not self.task.cancelled():
            return self.task.result()
        return "kubelet's PodResources API or sysfs did not answer in time"


class DraDevices:
    """Makes hints of pods' DRA devices. An answer is kept, though its slices may go."""

    def __init__(self, config: Config, assignments: Assignments, slices: ResourceSlices) -> None:
        self._assignments, self._slices = assignments, slices
        self._checkpoint = config.kubelet_root / DRA_CHECKPOINT
        self._devices = Devices(config.host)
        self._pods: dict[str, _Lookup] = {}

    def known(self, pod: PodSpec) -> ByContainer | None:
        """Return the pod's hints, or None if they take a `prefetch` and a `wait`."""
        if pod.uid in self._pods and isinstance(answer := self._pods[pod.uid].outcome, _Answer):
            return None if any(map(self._slices.place, answer.unplaced)) else answer.hints
        return None if self._slices.any_placed and pod.qos is Qos.GUARANTEED else {}

    def prefetch(self, pod: PodSpec) -> None:
        """Start looking for the pod's hints, unless they are known or on their way."""
        lookup = self._pods.get(pod.uid)
        if (lookup is None or lookup.task.done()) and self.known(pod) is None:
            self._pods[pod.uid] = _Lookup(asyncio.create_task(self._ask(pod)), time.monotonic())

    async def wait(self, pod: PodSpec, deadline: float) -> ByContainer:
        """Return the hints that `prefetch` has found, or finds soon. There may be none."""
        if (lookup := self._pods.get(pod.uid)) is None:
            return {}
        if not lookup.task.done():
            limit = min(deadline, lookup.started + _WAIT_SECONDS)
            await asyncio.wait([lookup.task], timeout=max(0, limit - time.monotonic()))
        if isinstance(outcome := lookup.outcome, _Answer):
            return outcome.hints
        if pod.name:  # A pod of `plan` has none, and kubelet cannot know it.
            log.warning("%s/%s gets no hints from DRA: %s", pod.namespace, pod.name, outcome)
        return {}

    def forget(self, pod: PodSpec) -> None:
        self._pods.pop(pod.uid, None)

    def close(self) -> None:
        for lookup in self._pods.values():
            lookup.task.cancel()
        self._pods.clear()

    async def _ask(self, pod: PodSpec) -> _Answer | str:
        if await names_pod(self._checkpoint, pod) is False:
            return _Answer({})
        try:
            claimed = await self._assignments.listed(pod, _claimed)
        except Unanswered as error:
            return str(error)
        if claimed is None:
            return "kubelet does not list the pod"
        devices = claimed[WHOLE_POD]
        places = {each: place for each in devices if (place := self._slices.place(each))}
        hints = await asyncio.to_thread(self._hints, claimed, places) if places else {}
        return _Answer(hints, devices.difference(places))

    def _hints(self, claimed: _Claimed, places: Mapping[DeviceId, Place]) -> ByContainer:
        nodes = {device: self._node(place) for device, place in places.items()}
        return {name: _by_driver(devices, nodes) for name, devices in claimed.items()}

    def _node(self, place: Place) -> NodeSet:
        """Believe the kernel about a PCI device that it has, and otherwise the driver."""
        address = pci_address(place.pci_address)
        if address and (nodes := self._devices.node_of_pci(address)) is not None:
            return nodes
        return EMPTY if place.numa_node is None else NodeSet.of([place.numa_node])


def claimed_by(container: api.ContainerResources) -> frozenset[DeviceId]:
    """Return the DRA devices in kubelet's entry for a container."""
    return frozenset(
        DeviceId(device.driver_name, device.pool_name, device.device_name)
        for claim in container.dynamic_resources
        for device in claim.claim_resources
    )


def _claimed(pod: api.PodResources) -> _Claimed:
    found = {each.name: claimed_by(each) for each in pod.containers if each.dynamic_resources}
    return {**found, WHOLE_POD: frozenset().union(*found.values())}


def _by_driver(
    devices: Iterable[DeviceId], nodes: Mapping[DeviceId, NodeSet]
) -> tuple[Locality, ...]:
    drivers: dict[str, list[NodeSet]] = {}
    for device in devices:
        if placed := nodes.get(device):
            drivers.setdefault(device.driver, []).append(placed)
    # The scheduler chose these devices, and no topology policy saw to it that they lie together.
    return tuple(Locality.of(name, each, inferred=True) for name, each in sorted(drivers.items()))
