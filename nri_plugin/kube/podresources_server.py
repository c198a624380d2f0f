"""Our PodResources socket: kubelet's answers, with CPUs and memory from our books."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from nri_plugin.allocation.books import Books, adjusted
from nri_plugin.allocation.state import Container
from nri_plugin.config.schema import Config
from nri_plugin.kube.podresources_client import (
    SOCKET,
    KubeletError,
    PodResourcesClient,
    grpc_address,
    service,
)
from nri_plugin.placement.resources import MEMORY, NOTHING, Booking
from nri_plugin.protos import podresources_pb2 as api
from nri_plugin.topology.cpuset import EMPTY, CpuSet

if TYPE_CHECKING:
    import grpc

log = logging.getLogger(__name__)

MAX_CALLS = 16
_MAX_REQUEST_BYTES = 1 << 16
_CALL_SECONDS = 10.0
_RETRY_SECONDS = 30.0
_PODS_A_SLICE = 16


@dataclass(frozen=True, slots=True)
class Allocations:
    """A snapshot: it is read across several turns of the loop."""

    allocatable: CpuSet
    capacity: Booking
    """Empty unless memory is static."""
    containers: Mapping[tuple[str, str, str], tuple[CpuSet, Booking]]
    """Exclusive CPUs and booked memory, by namespace, pod and container."""

    @classmethod
    def of(cls, books: Books) -> Allocations:
        static = books.rules.policy.static_memory
        containers = {
            (each.pod.spec.namespace, each.pod.spec.name, each.spec.name): (
                each.grant.cpus,
                _booking(each) if static else {},
            )
            for each in books.containers.values()
            if each.claim
        }
        return cls(books.grantable, books.rules.capacity if static else {}, containers)


def _booking(container: Container) -> Booking:
    """On all its memory nodes. Huge pages booked for the pod go with one of its containers."""
    pod, grant = container.pod, container.grant
    bearer = max(pod.containers.values(), key=lambda each: len(each.grant.cpus))
    own = {**dict.fromkeys(grant.mems, NOTHING), **grant.booking}
    return adjusted(own, pod.hugepages if container is bearer else {}, +1)


class PodResourcesServer:
    def __init__(self, config: Config, books: Callable[[], Allocations]) -> None:
        self.socket = config.run_dir / SOCKET
        self._alias = config.run_dir / "pod-resources.sock"
        self._kubelet = PodResourcesClient(config.kubelet_root)
        self._books = books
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
        import grpc

        # The directory outlives us, so that a client's mount of it survives our restart.
        self.socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.socket.parent.chmod(0o700)
        self._alias.unlink(missing_ok=True)
        self._alias.symlink_to(SOCKET)
        server = grpc.aio.server(
            handlers=[service(self._answer)],
            options=[("grpc.max_receive_message_length", _MAX_REQUEST_BYTES)],
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        server.add_insecure_port(grpc_address(self.socket))
        try:
            self.socket.chmod(0o600)
            await server.start()
            await asyncio.Event().wait()
        finally:
            await server.stop(None)

    async def _answer(
        self, method: str, request: bytes, context: grpc.aio.ServicerContext[bytes, bytes]
    ) -> bytes:
        import grpc

        try:
            reply = await self._kubelet.call(method, request, _CALL_SECONDS)
            return await _filled(method, reply, self._books())
        except KubeletError as error:
            await context.abort(grpc.StatusCode[error.code], error.details)
        except DecodeError:
            await context.abort(grpc.StatusCode.INTERNAL, "kubelet's answer is garbled")


async def _filled(method: str, reply: bytes, books: Allocations) -> bytes:
    if method == "List":
        listing = api.ListPodResourcesResponse.FromString(reply)
        for count, pod in enumerate(listing.pod_resources, 1):
            _fill_pod(pod, books)
            if count % _PODS_A_SLICE == 0:
                await asyncio.sleep(0)  # A container may be waiting to start.
        return listing.SerializeToString()
    if method == "Get":
        one = api.GetPodResourcesResponse.FromString(reply)
        _fill_pod(one.pod_resources, books)
        return one.SerializeToString()
    total = api.AllocatableResourcesResponse.FromString(reply)
    total.cpu_ids[:] = books.allocatable
    if books.capacity:
        del total.memory[:]
        for node, amounts in sorted(books.capacity.items()):
            total.memory.extend(_memory({node: amounts}))
    return total.SerializeToString()


def _fill_pod(pod: api.PodResources, books: Allocations) -> None:
    for container in pod.containers:
        cpus, booking = books.containers.get((pod.namespace, pod.name, container.name), (EMPTY, {}))
        container.cpu_ids[:] = cpus
        if books.capacity:
            del container.memory[:]
            container.memory.extend(_memory(booking))


def _memory(booking: Booking) -> list[api.ContainerMemory]:
    """As kubelet reports it: for each type of memory the total, with all of the nodes."""
    sizes: Counter[str] = Counter()
    for amounts in booking.values():
        sizes.update({MEMORY: amounts.memory, **amounts.scalars})
    topology = api.TopologyInfo(nodes=[api.NUMANode(ID=node) for node in sorted(booking)])
    return [
        api.ContainerMemory(memory_type=name, size=size, topology=topology)
        for name, size in sizes.items()
        if size > 0
    ]
