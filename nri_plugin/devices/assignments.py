"""Which devices kubelet gave to a pod, asked as seldom as is safe.

A container's own description cannot rule devices out: a device plugin may hand over nothing but
environment variables. kubelet's device checkpoint can. It is written before a pod is admitted and
names every pod that has a device. Its format is private, so it is only searched for the pod's uid,
and believed only beside the socket of the device manager that writes it.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from nri_plugin.allocation.workload import PodSpec
from nri_plugin.config.kubelet_files import DEVICE_MANAGER
from nri_plugin.config.schema import Config
from nri_plugin.kube.podresources import KubeletError
from nri_plugin.kube.podresources_client import PodResourcesClient
from nri_plugin.placement.request import Locality
from nri_plugin.protos import podresources_pb2 as api
from nri_plugin.topology.cpuset import EMPTY, LIMIT, NodeSet

CHECKPOINT = "kubelet_internal_checkpoint"
WHOLE_POD = ""

_CALL_SECONDS = 5.0  # Longer than a reply may take, so that a late answer serves kubelet's retry.
_OVERTAKE_SECONDS = 0.1
_ASK_AGAIN_SECONDS = 0.5
_INVENTORY_SECONDS = 5.0
_BACK_OFF_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.15, 0.2, 0.3, 0.5)

_Reply = TypeVar("_Reply", bound=Message)
_T = TypeVar("_T")

ByContainer = Mapping[str, tuple[Locality, ...]]
"""By container name, and under WHOLE_POD for all of them together."""


class Unanswered(Exception):
    """A source of hints could not be asked. The message says which, and why."""


class Assignments:
    """Asks kubelet for the NUMA nodes of a pod's devices. Pods that ask together share a call."""

    def __init__(self, config: Config) -> None:
        self._kubelet = PodResourcesClient(config.kubelet_root)
        self._checkpoint = config.host.ours(f"{DEVICE_MANAGER}/{CHECKPOINT}")
        self._registry = config.host.ours(f"{DEVICE_MANAGER}/kubelet.sock")
        self._next_list: asyncio.Task[api.ListPodResourcesResponse | str] | None = None
        self._last_list: asyncio.Task[api.ListPodResourcesResponse | str] | None = None
        self._devices_seen = False
        self._inventory_empty = False

    def ruled_out(self) -> bool:
        """Whether no pod here can have a device from kubelet. It reads no file, so is quick."""
        if os.access(self._checkpoint, os.F_OK):
            return False
        return os.access(self._registry, os.F_OK) or not self._kubelet.seen()

    @property
    def unlikely(self) -> bool:
        """Whether kubelet lately had no device with a place. A plugin may have registered since."""
        return self._inventory_empty and not self._devices_seen

    async def watch(self) -> None:
        """Load gRPC before a pod needs it, and keep `unlikely` current."""
        await self._kubelet.appeared()
        # One sighting settles it: a restarted kubelet lists none until its plugins return.
        while not self._devices_seen:
            self._inventory_empty = False if self._registry.exists() else await self._has_none()
            await asyncio.sleep(_INVENTORY_SECONDS)

    async def of(self, pod: PodSpec) -> ByContainer | None:
        """Find the nodes of a pod's devices, or None if kubelet does not list the pod."""
        recorded = await names_pod(self._checkpoint, pod)
        if not recorded and (self._registry.exists() or not self._kubelet.seen()):
            if recorded is not None:
                return {}
            if self.ruled_out():
                return None
        found = await self.listed(pod, _by_container)
        if found is None:
            if recorded:
                raise Unanswered("kubelet gave the pod devices, but does not list it yet")
            return None
        self._devices_seen |= bool(found[WHOLE_POD])
        return found

    async def may_have_devices(self, pod: PodSpec) -> bool:
        return not self.ruled_out() and await names_pod(self._checkpoint, pod) is not False

    async def listed(self, pod: PodSpec, read: Callable[[api.PodResources], _T]) -> _T | None:
        """Return what `read` makes of kubelet's entry for the pod, or None if it has none."""
        listing = await self._fresh_listing()
        found = [
            read(each)
            for each in listing.pod_resources
            if each.name == pod.name and each.namespace == pod.namespace
        ]
        if any(each != found[0] for each in found):
            raise Unanswered("kubelet still lists an earlier pod of the same name")
        return found[0] if found else None

    async def _fresh_listing(self) -> api.ListPodResourcesResponse:
        """Wait for a List sent from now on: an older one may show an older pod of this name."""
        calls = set()
        while True:
            self._next_list = self._next_list or asyncio.create_task(self._list())
            calls.add(self._next_list)
            # One stuck call must not hide that kubelet has recovered.
            done, _ = await asyncio.wait(
                calls, timeout=_ASK_AGAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if done:
                listing = done.pop().result()
                if isinstance(listing, str):
                    raise Unanswered(listing)
                return listing

    async def _list(self) -> api.ListPodResourcesResponse | str:
        """Send one List for all the pods that are waiting. Return the reply, or why it failed."""
        if self._last_list and not self._last_list.done():
            await asyncio.wait([self._last_list], timeout=_OVERTAKE_SECONDS)
        self._last_list, self._next_list = self._next_list, None
        try:
            return await self._ask("List", api.ListPodResourcesResponse)
        except Unanswered as error:
            return str(error)

    async def _has_none(self) -> bool:
        """Whether kubelet says that it has no device with a NUMA node."""
        try:
            reply = await self._ask("GetAllocatableResources", api.AllocatableResourcesResponse)
        except Unanswered:
            return False
        self._devices_seen |= bool(_localities(reply.devices))
        return not self._devices_seen

    async def _ask(self, method: str, reply: type[_Reply]) -> _Reply:
        pauses = iter(_BACK_OFF_SECONDS)
        while True:
            try:
                return reply.FromString(await self._kubelet.call(method, b"", _CALL_SECONDS))
            except DecodeError:
                raise Unanswered(f"kubelet's answer to {method} is garbled") from None
            except KubeletError as error:
                # All of kubelet's clients share one rate limit.
                if error.code != "RESOURCE_EXHAUSTED" or not (pause := next(pauses, 0)):
                    raise Unanswered(f"kubelet's PodResources API failed with {error}") from None
            await asyncio.sleep(pause)


async def names_pod(checkpoint: Path, pod: PodSpec) -> bool | None:
    """Whether one of kubelet's checkpoints names the pod. None if there is none to read."""
    if os.access(checkpoint, os.F_OK):
        with suppress(OSError):
            return pod.uid.encode() in await asyncio.to_thread(checkpoint.read_bytes)
    return None


def _by_container(pod: api.PodResources) -> ByContainer:
    found = {each.name: _localities(each.devices) for each in pod.containers if each.devices}
    found[WHOLE_POD] = _localities(device for each in pod.containers for device in each.devices)
    return found


def _localities(devices: Iterable[api.ContainerDevices]) -> tuple[Locality, ...]:
    """Make one hint for each resource name."""
    kinds: dict[str, dict[object, NodeSet]] = {}
    for index, device in enumerate(devices):
        if nodes := NodeSet.of(node.ID for node in device.topology.nodes if 0 <= node.ID < LIMIT):
            places = kinds.setdefault(device.resource_name, {})
            for key in device.device_ids or [index]:
                places[key] = places.get(key, EMPTY) | nodes
    # kubelet counts a device that has several nodes as aligned with any one of them.
    return tuple(
        Locality.of(name, places.values(), inferred=any(len(it) > 1 for it in places.values()))
        for name, places in sorted(kinds.items())
    )
