"""Our PodResources socket: kubelet's answers, with CPUs and memory from our books."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from nri_plugin.allocation.state import NO_GRANT
from nri_plugin.config.schema import Config
from nri_plugin.engine.mode import Mode
from nri_plugin.engine.snapshot import Snapshot
from nri_plugin.kube.podresources import SOCKET, KubeletError
from nri_plugin.kube.podresources_client import PodResourcesClient, open_socket
from nri_plugin.placement.resources import MEMORY, NOTHING, Booking
from nri_plugin.protos import podresources_pb2 as api

MAX_CALLS = 16
_CALL_SECONDS = 10.0
_RETRY_SECONDS = 30.0

log = logging.getLogger(__name__)


class PodResourcesServer:
    """Passes each call on to kubelet, and fills a snapshot's allocations into the answer."""

    def __init__(self, config: Config, take_snapshot: Callable[[], Snapshot]) -> None:
        self.socket = config.run_dir / SOCKET
        self._alias = config.run_dir / "pod-resources.sock"
        self._kubelet = PodResourcesClient(config.kubelet_root)
        self._take_snapshot = take_snapshot
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        await self._kubelet.appeared()
        while True:
            try:
                await self._serve()
            except (OSError, RuntimeError) as error:  # gRPC raises the latter if it cannot bind.
                log.error("cannot serve PodResources on %s: %s", self.socket, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self) -> None:
        # The directory outlives us, so that a client's mount of it survives our restart.
        self.socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.socket.parent.chmod(0o700)
        self._alias.unlink(missing_ok=True)
        self._alias.symlink_to(SOCKET)
        await (await open_socket(self.socket)).serve(self._answer, MAX_CALLS)

    async def _answer(self, method: str, request: bytes) -> bytes:
        reply = await self._kubelet.call(method, request, _CALL_SECONDS)
        snapshot = self._take_snapshot()
        if snapshot.mode.standby:
            return reply  # kubelet's own CPUs are the true ones.
        if snapshot.mode is Mode.STARTING:
            # Empty books would show pinned CPUs as free.
            raise KubeletError("UNAVAILABLE", "nri-cpuset has not yet heard from the runtime")
        try:
            return _filled(method, reply, snapshot)
        except DecodeError:
            raise KubeletError("INTERNAL", "kubelet's answer is garbled") from None


def _filled(method: str, reply: bytes, snapshot: Snapshot) -> bytes:
    if method == "List":
        listing = api.ListPodResourcesResponse.FromString(reply)
        _fill_pods(listing.pod_resources, snapshot)
        return listing.SerializeToString()
    if method == "Get":
        one = api.GetPodResourcesResponse.FromString(reply)
        _fill_pods([one.pod_resources], snapshot)
        return one.SerializeToString()
    total, rules = api.AllocatableResourcesResponse.FromString(reply), snapshot.rules
    total.cpu_ids[:] = snapshot.free | snapshot.taken - rules.reserved
    if rules.policy.static_memory:
        del total.memory[:]
        for node, amounts in sorted(rules.capacity.items()):
            total.memory.extend(_memory({node: amounts}))
    return total.SerializeToString()


def _fill_pods(pods: Iterable[api.PodResources], snapshot: Snapshot) -> None:
    grants = {each.ref[1:]: each.grant for each in snapshot.containers}
    for pod in pods:
        for container in pod.containers:
            grant = grants.get((pod.namespace, pod.name, container.name), NO_GRANT)
            container.cpu_ids[:] = grant.cpus
            if snapshot.rules.policy.static_memory:
                del container.memory[:]
                on_all_its_nodes = {**dict.fromkeys(grant.mems, NOTHING), **grant.booking}
                container.memory.extend(_memory(on_all_its_nodes))


def _memory(booking: Booking) -> list[api.ContainerMemory]:
    """Describe a booking as kubelet does: each type of memory's total, with all of the nodes."""
    sizes: Counter[str] = Counter()
    for amounts in booking.values():
        sizes.update({MEMORY: amounts.memory, **amounts.scalars})
    topology = api.TopologyInfo(nodes=[api.NUMANode(ID=node) for node in sorted(booking)])
    return [
        api.ContainerMemory(memory_type=name, size=size, topology=topology)
        for name, size in sizes.items()
        if size > 0
    ]
