"""Finds where a container's devices are, without ever holding up the loop.

Each question (kubelet's devices for a pod, a `near` name, a list of device nodes) is a task. An
answer stands for the pod's life, so a restart or a resize needs no source to be up. A failure is
not kept: `find` asks again. Nothing of a request is kept either, since a pod decides its size.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from nri_plugin.allocation.near import normalized
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    Device,
    DeviceHints,
    PodSpec,
    Qos,
)
from nri_plugin.config.schema import Config
from nri_plugin.devices.assignments import WHOLE_POD, Assignments, ByContainer, Unanswered
from nri_plugin.devices.device_nodes import Devices, is_privileged
from nri_plugin.devices.dra import DraDevices
from nri_plugin.devices.interfaces import Interfaces, Missing
from nri_plugin.devices.owned import OwnedDevices
from nri_plugin.kube.resource_slices import ResourceSlices
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Locality, Reason, Refusal
from nri_plugin.protos.podresources_pb2 import PodResources

# How long after asking a kubelet without devices may still surprise us. Making the sandbox
# usually takes longer, so nothing waits.
_GRACE_SECONDS = 0.1

MOST_NEAR_NAMES = 64
"""Different `near` names in one pod."""
_MOST_DEVICE_LISTS = 64
"""Kept for one pod. An older one is looked up again when it is needed."""

_KUBELET = None
_Question = None | str | int
"""_KUBELET, a `near` name, or the hash of a container's device nodes."""
_Outcome = ByContainer | Missing | str | None
"""An answer; a bad name; why a source is silent; or None if kubelet does not list the pod."""


class _Lookup(NamedTuple):
    task: asyncio.Task[_Outcome]
    started: float

    @property
    def answer(self) -> ByContainer | None:
        task = self.task
        if not task.done() or task.cancelled() or task.exception():
            return None
        outcome = task.result()
        return None if isinstance(outcome, Missing | str) else outcome


class Locator:
    """Gathers a container's device hints from kubelet, DRA, its device nodes and `near`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        """Replace it on a reload. Only the topology scope is read again."""
        self.slices = ResourceSlices()
        """Empty, unless the daemon has it follow the API server."""
        self._assignments = Assignments(config)
        self._dra = DraDevices(config, self._assignments, self.slices)
        self._devices = Devices(config.host)
        self._interfaces = Interfaces(config.host)
        self.owned = OwnedDevices(self._devices, self._interfaces, self._assignments, self.slices)
        self._pods: dict[str, dict[_Question, _Lookup]] = {}
        self._watcher: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._watcher = asyncio.create_task(self._assignments.watch())

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        for lookups in self._pods.values():
            for lookup in lookups.values():
                lookup.task.cancel()
        self._pods.clear()
        self._dra.close()

    def prefetch(self, pod: PodSpec, near: Iterable[str]) -> None:
        """Start looking up what the pod's containers will need."""
        self._dra.prefetch(pod)
        with suppress(Refusal):  # `find` says it again, to a container.
            for question in self._questions(pod, (), near):
                self._look_up(pod, question, ())

    def known(
        self, pod: PodSpec, container: ContainerSpec, near: Sequence[str]
    ) -> DeviceHints | None:
        """Return the container's hints if all are at hand, or None if `find` must be awaited."""
        questions = self._questions(pod, container.devices, near)
        if (claimed := self._dra.known(pod)) is None:
            return None
        if not questions and not claimed:
            return NO_HINTS
        lookups = self._pods.get(pod.uid, {})
        localities: tuple[Locality, ...] = ()
        for question in questions:
            if question not in lookups or (answer := lookups[question].answer) is None:
                return None
            localities += self._share(answer, question, container)
        return DeviceHints(localities + self._share(claimed, _KUBELET, container))

    async def find(
        self, pod: PodSpec, container: ContainerSpec, near: Sequence[str], timeout: float
    ) -> DeviceHints:
        """Gather the hints that come within the timeout. Raises Refusal for a bad `near`."""
        deadline = time.monotonic() + timeout
        self._dra.prefetch(pod)
        lookups = {
            question: self._look_up(pod, question, container.devices)
            for question in self._questions(pod, container.devices, near)
        }
        localities: tuple[Locality, ...] = ()
        unknown = []
        # kubelet comes last, so that a bad `near` is refused without waiting for it.
        for question, (task, started) in lookups.items():
            optional = question is _KUBELET and self._assignments.unlikely and not container.devices
            limit = min(deadline, started + _GRACE_SECONDS) if optional else deadline
            if not task.done():
                await asyncio.wait([task], timeout=max(0, limit - time.monotonic()))
            if task.done() and not task.cancelled():
                outcome = task.result()
                if isinstance(outcome, Missing):
                    raise outcome.refusal()
                if isinstance(outcome, str):
                    unknown.append(outcome)
                else:
                    localities += self._share(outcome or {}, question, container)
            elif not optional:
                unknown.append(f"{_source(question)} did not answer within {timeout:.2g} s")
        localities += self._share(await self._dra.wait(pod, deadline), _KUBELET, container)
        return DeviceHints(localities, "; ".join(unknown))

    async def container_names(self, pod: PodSpec, timeout: float) -> list[str]:
        """List a pod's sidecars and app containers, if kubelet tells them within the timeout."""
        with suppress(TimeoutError, Unanswered):
            async with asyncio.timeout(timeout):
                names = await self._assignments.listed(pod, _container_names)
                return names or []
        return []

    def forget(self, pod: PodSpec) -> None:
        # What is still running ends by itself, and `find` may be waiting for it.
        self._pods.pop(pod.uid, None)
        self._dra.forget(pod)

    def _questions(
        self, pod: PodSpec, devices: tuple[Device, ...], near: Iterable[str]
    ) -> list[_Question]:
        if pod.qos is not Qos.GUARANTEED:
            return []
        questions: list[_Question] = list(dict.fromkeys(map(normalized, near)))
        if devices and not is_privileged(devices):
            questions.append(hash(devices))
        if not self._assignments.ruled_out():
            questions.append(_KUBELET)
        return questions

    def _look_up(self, pod: PodSpec, question: _Question, devices: tuple[Device, ...]) -> _Lookup:
        """Return the pod's lookup for a question, which is started if need be. Raises Refusal."""
        lookups = self._pods.setdefault(pod.uid, {})
        _drop_if_failed(lookups, question)
        if question not in lookups:
            _make_room(lookups, question)
            task = asyncio.create_task(self._answer(pod, question, devices))
            task.add_done_callback(lambda _: _drop_if_failed(lookups, question))
            lookups[question] = _Lookup(task, time.monotonic())
        return lookups[question]

    async def _answer(
        self, pod: PodSpec, question: _Question, devices: tuple[Device, ...]
    ) -> _Outcome:
        """Ask one source. A failure is returned, because an exception would keep its frames."""
        if isinstance(question, str):
            found = await self._interfaces.locate(question)
            return found if isinstance(found, Missing) else {WHOLE_POD: found}
        if question is not _KUBELET:
            return {WHOLE_POD: await asyncio.to_thread(self._devices.localities, devices)}
        try:
            return await self._assignments.of(pod)
        except Unanswered as error:
            return str(error)

    def _share(
        self, answer: ByContainer, question: _Question, container: ContainerSpec
    ) -> tuple[Locality, ...]:
        """Pick the container's part of an answer.

        Under pod scope the first container chooses for all, so it must see all devices.
        """
        own = question is _KUBELET and self.config.policy.scope is not Scope.POD
        return answer.get(container.name if own else WHOLE_POD, ())


def _container_names(pod: PodResources) -> list[str]:
    return [each.name for each in pod.containers]


def _drop_if_failed(lookups: dict[_Question, _Lookup], question: _Question) -> None:
    lookup = lookups.get(question)
    if lookup and lookup.task.done() and lookup.answer is None:
        del lookups[question]


def _make_room(lookups: dict[_Question, _Lookup], question: _Question) -> None:
    """Keep a pod's lookups within the limits, before `question` joins them. Raises Refusal."""
    alike = [each for each in lookups if type(each) is type(question)]
    if isinstance(question, int) and len(alike) >= _MOST_DEVICE_LISTS:
        del lookups[alike[0]]
    elif isinstance(question, str) and len(alike) >= MOST_NEAR_NAMES:
        raise Refusal(
            Reason.ANNOTATION,
            f"nri-cpuset/near names more than {MOST_NEAR_NAMES} different devices in one pod",
            "name fewer: one for each NUMA node is enough",
        )


def _source(question: _Question) -> str:
    if isinstance(question, str):
        return f"the search for {question[:40]!r}"
    return "kubelet's PodResources API" if question is _KUBELET else "sysfs"
