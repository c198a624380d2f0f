"""What pods would get: their whole start, played by the real lifecycle on a copy of the books."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.annotations import ours
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.eligibility import near_for, needs_hints
from nri_plugin.allocation.state import NO_GRANT
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    DeviceHints,
    PodSpec,
    Size,
)
from nri_plugin.control.rows import Report, sharing_reasons
from nri_plugin.devices.locator import Locator
from nri_plugin.pacing import paced
from nri_plugin.placement.request import Refusal

_LOCATE_WITHIN_S = 1.0


class PlannedContainer(NamedTuple):
    name: str
    size: Size
    role: str
    """`init`, `sidecar` or `app`."""


class PlannedPod(NamedTuple):
    spec: PodSpec
    containers: list[PlannedContainer]
    """In the order in which they start."""


async def plan(books: Books, locator: Locator, pods: list[msgspec.Raw]) -> Report:
    trial, rows, running = _Trial(books, locator), [], []
    present = {f"{pod.spec.namespace}/{pod.spec.name}" for pod in books.pods.values()}
    async for raw in paced(pods):
        spec, containers = msgspec.json.decode(raw, type=PlannedPod)
        spec.uid, spec.annotations = f"{spec.namespace}/{spec.name}", ours(spec.annotations)
        if spec.uid in present:
            running.append(spec.uid)
        rows += [row async for row in trial.start(spec, containers)]
    return {"containers": rows, "shared": str(trial.books.pool), "running": running}


class _Trial:
    """A copy of the node's room, in which pods start one after another."""

    def __init__(self, books: Books, locator: Locator) -> None:
        self.books, self._locator = books.trial(), locator
        self._located: dict[tuple[str, ...], DeviceHints] = {}

    async def start(
        self, pod: PodSpec, containers: list[PlannedContainer]
    ) -> AsyncIterator[Report]:
        """Start a pod as kubelet does: a refused init container or sidecar blocks the rest."""
        books, blocker = self.books, ""
        books.begin_step()
        async for name, size, role in paced(containers):
            spec = ContainerSpec(f"{pod.uid}/{name}", name, size)
            row: Report = {"subject": spec.id, "role": role, "millicpus": size.millicpus}
            row["cpus"] = ""
            if blocker:
                row |= {"state": "waiting", "why": [f"It waits for {blocker}, which is refused."]}
            else:
                try:
                    row |= await self._create(pod, spec)
                except Refusal as refusal:
                    row |= {"state": "refused", "reason": refusal.reason, "why": [str(refusal)]}
                    blocker = "" if role == "app" else name
                if role == "init":
                    lifecycle.stop(books, spec.id)
            yield row
        books.end_step()

    async def _create(self, pod: PodSpec, spec: ContainerSpec) -> Report:
        books = self.books
        lifecycle.create(books, pod, spec, await self._hints(pod, spec))
        container = books.containers[spec.id]
        lifecycle.started(books, container)
        grant = container.grant
        if not (container.claim and grant.cpus):
            return {
                "state": "shared",
                "mems": str(grant.mems),
                "why": sharing_reasons(books, container),
            }
        return {
            "state": "exclusive",
            "cpus": str(grant.active),
            "mems": str(grant.mems),
            "numa_nodes": str(books.rules.machine.nodes_of(grant.cpus)),
            "why": container.claim.why,
        }

    async def _hints(self, pod: PodSpec, spec: ContainerSpec) -> DeviceHints:
        near = tuple(near_for(self.books.rules.policy, pod, spec.name))
        if not (near and needs_hints(self.books.rules.policy, pod, spec.size, NO_GRANT)):
            return NO_HINTS
        if near not in self._located:  # A search can take a process, and replicas ask alike.
            self._located[near] = await self._locate(pod, spec, near)
        return self._located[near]

    async def _locate(
        self, pod: PodSpec, spec: ContainerSpec, near: tuple[str, ...]
    ) -> DeviceHints:
        # Nameless, lest it be given the devices of a running pod of the same name.
        nameless = replace(pod, name="")
        try:
            found = await self._locator.find(nameless, spec, near, _LOCATE_WITHIN_S)
        except Refusal as refusal:
            return DeviceHints(refusal=refusal)
        finally:
            self._locator.forget(nameless)
        # kubelet has never heard of this pod, so its silence is no reason to refuse it.
        return DeviceHints(found.localities)
