"""The NRI handlers. Each decodes its event, calls the engine and encodes the outcome."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from nri_plugin.allocation import lifecycle, pod_level, recovery, resize
from nri_plugin.allocation.admission import needs_plan
from nri_plugin.allocation.annotation_index import near_names
from nri_plugin.allocation.eligibility import near_for, needs_hints
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.settings import Update
from nri_plugin.allocation.shape import PodShape
from nri_plugin.allocation.state import NO_GRANT, Container, Grant
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    DeviceHints,
    Phase,
    PodSpec,
    Qos,
    Size,
)
from nri_plugin.daemon.own_devices import find_devices, needs_devices
from nri_plugin.devices.locator import Locator
from nri_plugin.enforcement.notices import mount_source
from nri_plugin.engine.engine import Engine
from nri_plugin.kube.pod_source import NO_PODS, PodSource
from nri_plugin.nri import messages
from nri_plugin.nri.dispatch import NAME, CallError, Code, EventMessage
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.protos import nri_pb2

DEFAULT_TIMEOUT_S = 2.0

# The shares of the runtime's time limit that a reply may spend on waiting.
_FOR_SHAPE, _FOR_HINTS, _FOR_BARRIER = 0.1, 0.35, 0.4
_FOR_ALL_HINTS, _FOR_FIRST_BARRIER = 0.125, 0.25

_RETRIED = ("CreateContainer", "UpdateContainer")
"""kubelet repeats these if they fail. Failing any other would fail the pod for good."""

log = logging.getLogger(__name__)


class Handlers:
    """The `Service` that answers the runtime."""

    def __init__(
        self,
        engine: Engine,
        locator: Locator,
        on_synchronized: Callable[[], None],
        pods: PodSource = NO_PODS,
    ) -> None:
        self._pods = pods
        self._engine, self._locator, self._on_synchronized = engine, locator, on_synchronized
        self._timeout = DEFAULT_TIMEOUT_S
        self._by_name: dict[str, Callable[[EventMessage], Awaitable[bytes]]] = {
            "RunPodSandbox": self._run_pod,
            "StopPodSandbox": self._stop_pod,
            "RemovePodSandbox": self._remove_pod,
            "CreateContainer": self._create,
            "StartContainer": self._start,
            "PostStartContainer": self._started,
            "UpdateContainer": self._update,
            "PostUpdateContainer": self._updated,
            "StopContainer": self._stop,
            "RemoveContainer": self._remove,
        }
        engine.subscribe(self._forget_ended_pods)

    def configure(self, request: nri_pb2.ConfigureRequest) -> None:
        self._engine.health.runtime = f"{request.runtime_name} {request.runtime_version}"
        self._timeout = min(request.request_timeout / 1000 or DEFAULT_TIMEOUT_S, DEFAULT_TIMEOUT_S)

    def disconnected(self) -> None:
        self._engine.disconnected()

    async def synchronize(
        self, sandboxes: dict[str, PodSpec], containers: list[ContainerSpec]
    ) -> bytes:
        hints = await self._hints_for_unplaced(sandboxes, containers)
        outcome = self._engine.synchronize(sandboxes.values(), containers, hints)
        await self._engine.enforced(self._timeout * _FOR_FIRST_BARRIER)
        self._on_synchronized()
        return messages.updates_reply(outcome.updates)

    async def handle(self, name: str, event: EventMessage) -> bytes:
        if self._engine.mode.standby:
            return b""
        try:
            return await self._by_name[name](event)
        except Refusal as refusal:
            scarce = refusal.reason in (Reason.NOT_ENOUGH_CPUS, Reason.NOT_ENOUGH_MEMORY)
            code = Code.RESOURCE_EXHAUSTED if scarce else Code.FAILED_PRECONDITION
            raise CallError(code, f"{NAME}: {refusal}") from None
        except Exception:
            if name in _RETRIED:
                raise
            log.exception("%s failed", name)
            return b""

    async def _run_pod(self, event: EventMessage) -> bytes:
        pod = messages.pod_spec(event.pod)
        self._engine.step(lambda books: lifecycle.run_sandbox(books, pod))
        if pod.qos is Qos.GUARANTEED:
            self._locator.prefetch(pod, near_names(pod.annotations))
        return b""

    async def _stop_pod(self, event: EventMessage) -> bytes:
        uid, sandbox = messages.pod_uid(event.pod), event.pod.id
        self._engine.step(lambda books: lifecycle.stop_sandbox(books, uid, sandbox))
        return b""

    async def _remove_pod(self, event: EventMessage) -> bytes:
        uid, sandbox = messages.pod_uid(event.pod), event.pod.id
        self._engine.step(lambda books: lifecycle.remove_sandbox(books, uid, sandbox))
        return b""

    async def _create(self, event: EventMessage) -> bytes:
        engine, pod = self._engine, self._pod(event.pod)
        spec = messages.container_spec(event.container, pod, Phase.CREATED)
        shape = None
        if pod.qos is Qos.GUARANTEED:
            shape = await self._pods.shape(pod.uid, self._timeout * _FOR_SHAPE)
            spec.bare_sidecar = not shape and await self._is_bare_sidecar(pod, spec)
        if shape and needs_plan(engine.books, pod, shape, spec.name):
            hints = await self._hints_for_pod(pod, spec, shape)
        else:
            hints = {spec.name: await self._hints(pod, spec, spec.size, NO_GRANT)}
        if engine.mode.standby:
            return b""  # kubelet's policy took over while we looked for its devices.
        setting, outcome = engine.create(pod, spec, hints, shape)
        notices = mount_source(engine.config, engine.books.containers[spec.id])
        await self._before_updates(outcome)
        return messages.creation_reply(setting, notices, outcome.updates)

    async def _is_bare_sidecar(self, pod_spec: PodSpec, spec: ContainerSpec) -> bool:
        """Whether this is a sidecar without resources, which was refused for its pod's total."""
        pod = self._engine.books.pods.get(pod_spec.uid)
        if not (pod and pod.refused and pod_level.is_stuck_on_total(pod, spec)):
            return False
        names = await self._locator.container_names(pod_spec, self._timeout * _FOR_SHAPE)
        return pod_level.holds_up_others(pod, spec.name, names)

    async def _start(self, event: EventMessage) -> bytes:
        if container := self._find_or_adopt(event, Phase.STARTING):
            self._engine.step(lambda books: lifecycle.start(books, container))
            if needs_devices(container):
                await find_devices(
                    self._engine, self._locator, container, self._timeout * _FOR_HINTS
                )
        await self._engine.enforced_for(container, self._timeout * _FOR_BARRIER)
        return b""

    async def _started(self, event: EventMessage) -> bytes:
        if container := self._engine.books.containers.get(event.container.id):
            self._engine.step(lambda books: lifecycle.started(books, container))
        return b""

    async def _update(self, event: EventMessage) -> bytes:
        engine = self._engine
        container = self._find_or_adopt(event, messages.phase_of(event.container))
        if container is None or container.pod.spec.qos is Qos.NONE:
            return b""
        assert isinstance(event, nri_pb2.Event)
        pod = container.pod.spec
        spec = messages.container_spec(event.container, pod, container.spec.phase)
        asked = messages.resize_request(event, pod.qos)
        hints = await self._hints(pod, spec, asked.applied_to(container.spec.size), container.grant)
        if engine.books.containers.get(spec.id) is not container:
            return b""  # It exited while we looked for its devices.
        setting, outcome = engine.resize(container, asked, hints)
        await engine.enforced_for(container, self._timeout * _FOR_BARRIER)
        return messages.updates_reply(outcome.updates, Update(spec.id, setting))

    async def _updated(self, event: EventMessage) -> bytes:
        if container := self._engine.books.containers.get(event.container.id):
            reported = messages.container_spec(event.container, container.pod.spec, Phase.RUNNING)
            self._engine.step(lambda books: resize.confirm(books, container, reported))
        return b""

    async def _stop(self, event: EventMessage) -> bytes:
        outcome = self._engine.stop(event.container.id)
        await self._before_updates(outcome)
        return messages.updates_reply(outcome.updates)

    async def _remove(self, event: EventMessage) -> bytes:
        if (container_id := event.container.id) in self._engine.books.containers:
            self._engine.step(lambda books: lifecycle.stop(books, container_id))
        return b""

    async def _before_updates(self, outcome: Outcome) -> None:
        """Wait until others have left the CPUs that the reply's updates give away."""
        if outcome.updates:
            await self._engine.enforced(self._timeout * _FOR_BARRIER)

    def _pod(self, message: nri_pb2.PodSandbox) -> PodSpec:
        pod = self._engine.books.pods.get(messages.pod_uid(message))
        return pod.spec if pod and pod.spec.sandbox == message.id else messages.pod_spec(message)

    def _find_or_adopt(self, event: EventMessage, phase: Phase) -> Container | None:
        """Return the event's container, which is adopted if we missed its creation."""
        books, message = self._engine.books, event.container
        container = books.containers.get(message.id)
        if container or message.id in books.ended or message.state == nri_pb2.CONTAINER_STOPPED:
            return container
        pod = self._pod(event.pod)
        spec = messages.container_spec(message, pod, phase)
        return self._engine.step(lambda books: recovery.adopt(books, pod, spec))[0]

    async def _hints(
        self, pod: PodSpec, spec: ContainerSpec, size: Size, has: Grant, share: float = _FOR_HINTS
    ) -> DeviceHints:
        """Find out where the container's devices are, if that matters."""
        if (known := self._known_hints(pod, spec, size, has)) is not None:
            return known
        near = near_for(self._engine.books.rules.policy, pod, spec.name)
        try:
            return await self._locator.find(pod, spec, near, self._timeout * share)
        except Refusal as refusal:
            return DeviceHints(refusal=refusal)

    def _known_hints(
        self, pod: PodSpec, spec: ContainerSpec, size: Size, has: Grant
    ) -> DeviceHints | None:
        """Return the container's hints, or None if they have to be waited for."""
        policy = self._engine.books.rules.policy
        if not needs_hints(policy, pod, size, has):
            return NO_HINTS
        return self._locator.known(pod, spec, near_for(policy, pod, spec.name))

    async def _hints_for_pod(
        self, pod: PodSpec, first: ContainerSpec, shape: PodShape
    ) -> dict[str, DeviceHints]:
        """Find the devices of every container, as far as they are known before it is created."""
        specs = {each.name: ContainerSpec("", each.name, each.size) for each in shape.containers}
        specs[first.name] = first
        hints, searches = {}, {}
        for name, spec in specs.items():
            # A search is a task, which costs more than placing the container does.
            if (known := self._known_hints(pod, spec, spec.size, NO_GRANT)) is None:
                searches[name] = self._hints(pod, spec, spec.size, NO_GRANT)
            else:
                hints[name] = known
        return hints | dict(zip(searches, await asyncio.gather(*searches.values()), strict=True))

    async def _hints_for_unplaced(
        self, pods: dict[str, PodSpec], specs: list[ContainerSpec]
    ) -> dict[str, DeviceHints]:
        """Find the devices of the containers that started while we were away, by container id."""
        policy, searches = self._engine.books.rules.policy, {}
        for spec in () if self._engine.mode.standby else specs:
            pod, has = pods[spec.sandbox], Grant(spec.cpus, mems=spec.mems)
            if needs_hints(policy, pod, spec.size, has):
                searches[spec.id] = self._hints(pod, spec, spec.size, has, _FOR_ALL_HINTS)
        found = await asyncio.gather(*searches.values(), return_exceptions=True)
        pairs = zip(searches, found, strict=True)
        return {key: hints for key, hints in pairs if isinstance(hints, DeviceHints)}

    def _forget_ended_pods(self, outcome: Outcome) -> None:
        for pod in outcome.ended:
            self._locator.forget(pod)
