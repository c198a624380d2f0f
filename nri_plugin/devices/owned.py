"""Which PCI devices are a container's own, for `own-interrupts`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path

from nri_plugin.allocation.near import pci_address
from nri_plugin.allocation.workload import ContainerSpec, Device, PodSpec
from nri_plugin.devices.assignments import Assignments, Unanswered
from nri_plugin.devices.device_nodes import Devices
from nri_plugin.devices.dra import claimed_by
from nri_plugin.devices.interfaces import Interfaces
from nri_plugin.kube.resource_slices import ResourceSlices
from nri_plugin.protos import podresources_pb2 as api


class OwnedDevices:
    """Finds the hardware behind a container's device nodes, `near` names and kubelet's devices."""

    def __init__(
        self,
        devices: Devices,
        interfaces: Interfaces,
        assignments: Assignments,
        slices: ResourceSlices,
    ) -> None:
        self._devices, self._interfaces = devices, interfaces
        self._assignments, self._slices = assignments, slices

    async def find(
        self, pod: PodSpec, container: ContainerSpec, near: Sequence[str], timeout: float
    ) -> tuple[set[str], str]:
        """Return the PCI addresses that are found in time, and why there may be more, if so."""
        found: set[str] = set()
        source = "sysfs"
        try:
            async with asyncio.timeout(timeout):
                ports = [port for name in near for port in await self._interfaces.ports(name)]
                found |= await asyncio.to_thread(self._behind, ports, container.devices)
                source = "kubelet's PodResources API"
                found |= await self._from_kubelet(pod, container.name)
        except TimeoutError:
            return found, f"{source} did not answer in time"
        except Unanswered as error:
            return found, str(error)
        return found, ""

    def _behind(self, ports: Iterable[Path], nodes: Sequence[Device]) -> set[str]:
        found = set()
        for entry in (*ports, *self._devices.entries(nodes)):
            if directory := self._devices.directory_of(entry):
                # The last address in a path is the device's, and those before it are bridges'.
                found.update(list(filter(None, map(pci_address, directory.parts)))[-1:])
        return found

    async def _from_kubelet(self, pod: PodSpec, name: str) -> set[str]:
        if not (self._slices.any_placed or await self._assignments.may_have_devices(pod)):
            return set()
        addresses = await self._assignments.listed(pod, lambda each: self._addresses(each, name))
        if addresses is None:
            raise Unanswered("kubelet does not list the pod yet")
        return addresses

    def _addresses(self, pod: api.PodResources, name: str) -> set[str]:
        """Pick out the ids that are PCI addresses, as SR-IOV's are, and DRA's devices."""
        texts: list[str] = []
        for container in (each for each in pod.containers if each.name == name):
            texts += (key for device in container.devices for key in device.device_ids)
            places = map(self._slices.place, claimed_by(container))
            texts += (place.pci_address for place in places if place)
        return set(filter(None, map(pci_address, texts)))
