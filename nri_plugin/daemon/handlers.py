"""The NRI service: each call becomes a step in the books, and the outcome becomes the reply."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nri_plugin.allocation import lifecycle, recovery, resize
from nri_plugin.allocation.annotations import near_names, read_pod_options
from nri_plugin.allocation.offers import note_refusal
from nri_plugin.allocation.settings import Setting, Update, take_updates
from nri_plugin.allocation.state import Container
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    DeviceHints,
    Phase,
    PodSpec,
    Qos,
    Size,
)
from nri_plugin.engine.engine import Node
from nri_plugin.nri import messages
from nri_plugin.nri.listing import Listing
from nri_plugin.nri.session import NAME, CallError, Code, Reply
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.protos import nri_pb2
from nri_plugin.topology.cpuset import CpuSet

DEFAULT_TIMEOUT_S = 2.0

_NO_SETTING = Setting()

log = logging.getLogger(__name__)

Request = nri_pb2.Event | nri_pb2.StateChangeEvent


class Plugin:
    def __init__(self, node: Node, on_synchronized: Callable[[], None]) -> None:
        self._node, self._on_synchronized = node, on_synchronized
        self._handlers: dict[str, Callable[[Request], Reply]] = {
            "RunPodSandbox": self._run_pod,
            "StopPodSandbox": self._stop_pod,
            "RemovePodSandbox": self._stop_pod,
            "CreateContainer": self._create,
            "StartContainer": self._start,
            "PostStartContainer": self._started,
            "UpdateContainer": self._update,
            "PostUpdateContainer": self._updated,
            "StopContainer": self._stop,
            "RemoveContainer": self._remove,
        }
        self.disconnected()

    def disconnected(self) -> None:
        self._node.health.connected = False
        self._timeout = DEFAULT_TIMEOUT_S
        self._listing = Listing()

    def call(self, method: str, payload: bytes) -> Reply:
        event: Request
        if method in self._handlers:
            event = nri_pb2.Event.FromString(payload)
        elif method == "StateChange":
            event = nri_pb2.StateChangeEvent.FromString(payload)
            method = messages.EVENTS.get(event.event, "")
        elif method == "Synchronize":
            return self._synchronize(payload)
        elif method == "Configure":
            return self._configure(nri_pb2.ConfigureRequest.FromString(payload))
        elif method in ("PostCreateContainer", "Shutdown"):
            return b""
        else:
            raise CallError(Code.UNIMPLEMENTED, f"unknown method {method[:100]!r}")
        if self._node.health.standby or not method:
            return b""
        try:
            return self._handlers[method](event)
        except CallError:
            raise
        except Exception:
            # Refusing a start or a sandbox would fail the pod for good. The others are retried.
            if method in ("CreateContainer", "UpdateContainer"):
                raise
            log.exception("%s failed", method)
            return b""

    def _configure(self, request: nri_pb2.ConfigureRequest) -> Reply:
        self._node.health.runtime = f"{request.runtime_name} {request.runtime_version}"
        self._timeout = min(request.request_timeout / 1000 or DEFAULT_TIMEOUT_S, DEFAULT_TIMEOUT_S)
        return messages.SUBSCRIPTION

    def _synchronize(self, payload: bytes) -> Reply:
        if not self._listing.add(payload):
            return messages.MORE
        listing, self._listing = self._listing, Listing()
        return self._take_over(listing.sandboxes, listing.containers())

    async def _take_over(self, pods: dict[str, PodSpec], specs: list[ContainerSpec]) -> bytes:
        node, updates = self._node, []
        if not node.health.standby:
            hints = await self._locate_unpinned(pods, specs)
            for pod in pods.values():
                node.read_hugepages(pod)
            node.synchronize(pods.values(), specs, hints)
            updates = take_updates(node.books)
            node.enforce()
            await node.enforcer.barrier(self._timeout / 4)
        node.health.connected = True
        node.health.connections += 1
        self._on_synchronized()
        return messages.updates_reply(updates)

    async def _locate_unpinned(
        self, pods: dict[str, PodSpec], specs: list[ContainerSpec]
    ) -> dict[str, DeviceHints]:
        found = {}

        async def locate(pod: PodSpec, spec: ContainerSpec) -> None:
            with suppress(Refusal):  # It is running already.
                near = self._near(pod, spec)
                found[spec.id] = await self._node.locator.find(pod, spec, near, self._timeout / 8)

        unpinned = [
            locate(pods[spec.sandbox], spec)
            for spec in specs
            if spec.size.whole_cpus and not spec.cpus and pods[spec.sandbox].qos is Qos.GUARANTEED
        ]
        await asyncio.gather(*unpinned, return_exceptions=True)
        return found

    def _run_pod(self, event: Request) -> Reply:
        node, pod = self._node, messages.pod_spec(event.pod)
        node.probe.record_cgroups(node.books.pod_for(pod))
        if pod.qos is Qos.GUARANTEED:
            node.locator.prefetch(pod, near_names(pod.annotations))
        node.enforce()
        return b""

    def _stop_pod(self, event: Request) -> Reply:
        lifecycle.stop_sandbox(self._node.books, messages.pod_uid(event.pod), event.pod.id)
        self._node.enforce()
        return b""

    def _create(self, event: Request) -> Reply:
        pod = self._pod(event.pod)
        spec = messages.container_spec(event.container, pod, Phase.CREATED)
        if pod.qos is not Qos.GUARANTEED:
            return self._admit(pod, spec, NO_HINTS)
        self._node.read_hugepages(pod)
        if not (spec.size.whole_cpus or self._node.books.rules.policy.static_memory):
            return self._admit(pod, spec, NO_HINTS)
        return self._once_located(pod, spec, spec.size, partial(self._admit, pod, spec))

    def _admit(self, pod: PodSpec, spec: ContainerSpec, hints: DeviceHints) -> Reply:
        node, books = self._node, self._node.books
        try:
            setting = lifecycle.create(books, pod, spec, hints)
            updates = take_updates(books)
        except Refusal as refusal:
            raise _refused(refusal) from None
        finally:
            node.enforce_soon()
        notices = node.notices.directory(books.containers[spec.id])
        if setting == _NO_SETTING and not (notices or updates):
            return b""
        reply = messages.creation_reply(setting, notices, updates)
        if not updates:
            return reply
        node.enforce()
        return self._after_barrier(reply)

    def _start(self, event: Request) -> Reply:
        node = self._node
        if container := self._known(event, Phase.STARTING):
            lifecycle.advance(node.books, container, Phase.STARTING)
            node.probe.record_cgroups(container.pod)
            node.runtime_wrote(container)
        node.enforce()
        return self._after_barrier(b"")

    def _started(self, event: Request) -> Reply:
        if container := self._node.books.containers.get(event.container.id):
            lifecycle.advance(self._node.books, container, Phase.RUNNING)
        return b""

    def _update(self, event: Request) -> Reply:
        container = self._known(event, messages.phase_of(event.container))
        if container is None or container.pod.spec.qos is Qos.NONE:
            return b""
        assert isinstance(event, nri_pb2.Event)
        pod, spec = container.pod.spec, container.spec
        if container.claim and container.claim.pending:
            reported = messages.size_of(event.container.linux.resources)
            resize.settle(self._node.books, container, reported)
        size = messages.resized(spec.size, event.linux_resources, pod.qos)
        if not spec.cpus:
            # Whoever else names a cpuset gets it overwritten with the right one.
            spec.cpus = CpuSet.parse_or_empty(event.linux_resources.cpu.cpus)
        if container.claim and size.whole_cpus and not container.grant.cpus:
            return self._once_located(pod, spec, size, partial(self._resize, container, size))
        return self._resize(container, size, NO_HINTS)

    def _resize(self, container: Container, size: Size, hints: DeviceHints) -> Reply:
        node, books = self._node, self._node.books
        if books.containers.get(container.spec.id) is not container:
            return b""  # It exited while we looked for its devices.
        # kubelet puts the pod's quota back whenever it tries a resize.
        node.enforcer.invalidate_quota(container.pod.spec.cgroup)
        try:
            own = Update(container.spec.id, resize.request(books, container, size, hints))
            updates = take_updates(books)
        except Refusal as refusal:
            raise _refused(refusal) from None
        finally:
            node.enforce()
        return self._after_barrier(messages.updates_reply(updates, own))

    def _updated(self, event: Request) -> Reply:
        node = self._node
        if container := node.books.containers.get(event.container.id):
            reported = messages.container_spec(event.container, container.pod.spec, Phase.RUNNING)
            resize.confirm(node.books, container, reported)
            node.runtime_wrote(container)
            node.enforce()
        return b""

    def _stop(self, event: Request) -> Reply:
        books = self._node.books
        lifecycle.stop(books, event.container.id)
        updates = take_updates(books)
        self._node.enforce()
        return self._after_barrier(messages.updates_reply(updates)) if updates else b""

    def _remove(self, event: Request) -> Reply:
        if event.container.id in self._node.books.containers:
            lifecycle.stop(self._node.books, event.container.id)
            self._node.enforce()
        return b""

    def _pod(self, message: nri_pb2.PodSandbox) -> PodSpec:
        pod = self._node.books.pods.get(messages.pod_uid(message))
        return pod.spec if pod and pod.spec.sandbox == message.id else messages.pod_spec(message)

    def _known(self, event: Request, phase: Phase) -> Container | None:
        """The event's container, which is adopted if we missed its creation."""
        books, message = self._node.books, event.container
        container = books.containers.get(message.id)
        if container or message.id in books.ended or message.state == nri_pb2.CONTAINER_STOPPED:
            return container
        pod = self._pod(event.pod)
        self._node.read_hugepages(pod)
        container = recovery.adopt(books, pod, messages.container_spec(message, pod, phase))
        self._node.probe.record_cgroups(container.pod)
        return container

    def _near(self, pod: PodSpec, spec: ContainerSpec) -> tuple[str, ...]:
        if not pod.annotations:
            return ()
        return read_pod_options(pod.annotations, spec.name, self._node.books.rules).near

    def _once_located(
        self, pod: PodSpec, spec: ContainerSpec, size: Size, then: Callable[[DeviceHints], Reply]
    ) -> Reply:
        node = self._node
        try:
            near = self._near(pod, spec)
        except Refusal:
            return then(NO_HINTS)  # The books refuse a bad annotation themselves.
        if (known := node.locator.known(pod, spec, near)) is not None:
            return then(known)

        async def find() -> bytes:
            try:
                reply = then(await node.locator.find(pod, spec, near, self._timeout * 0.35))
            except Refusal as refusal:
                running = spec.id in node.books.containers
                note_refusal(
                    node.books, node.books.pod_for(pod), spec.name, size, refusal, resize=running
                )
                node.commit()
                raise _refused(refusal) from None
            return reply if isinstance(reply, bytes) else await reply

        return find()

    def _after_barrier(self, reply: bytes) -> Reply:
        async def wait() -> bytes:
            await self._node.enforcer.barrier(self._timeout * 0.4)
            return reply

        return wait() if self._node.enforcer.busy else reply


def _refused(refusal: Refusal) -> CallError:
    scarce = refusal.reason in (Reason.NOT_ENOUGH_CPUS, Reason.NOT_ENOUGH_MEMORY)
    code = Code.RESOURCE_EXHAUSTED if scarce else Code.FAILED_PRECONDITION
    return CallError(code, f"{NAME}: {refusal}")
