"""What pods would get: their whole start, played by the real lifecycle on a copy of the books."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.annotations import read_pod_options
from nri_plugin.allocation.workload import (
    NO_HINTS,
    ContainerSpec,
    DeviceHints,
    Phase,
    PodSpec,
    Qos,
    Size,
)
from nri_plugin.control.rows import Report, encoded, why_shared
from nri_plugin.engine.engine import Node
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


async def plan(node: Node, pods: list[msgspec.Raw]) -> Report:
    trial, rows, running = _Trial(node), [], []
    everyone = paced(list(node.books.pods.values()))
    present = {f"{pod.spec.namespace}/{pod.spec.name}" async for pod in everyone}
    async for raw in paced(pods):
        spec, containers = msgspec.json.decode(raw, type=PlannedPod)
        spec.uid = f"{spec.namespace}/{spec.name}"
        if spec.uid in present:
            running.append(spec.uid)
        rows += [encoded(row) async for row in trial.start(spec, containers)]
    return {"containers": rows, "shared": str(trial.books.pool), "running": running}


class _Trial:
    def __init__(self, node: Node) -> None:
        self.books, self._locator = node.books.trial(), node.locator
        self._located: dict[tuple[str, ...], DeviceHints | Refusal] = {}

    async def start(
        self, pod: PodSpec, containers: list[PlannedContainer]
    ) -> AsyncIterator[Report]:
        """As kubelet does: an init container ends first, and only a refused app blocks nothing."""
        books, blocker = self.books, ""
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
        # Later pods need only the totals. Thousands kept would set off a full garbage collection.
        books.keep_only_totals()

    async def _create(self, pod: PodSpec, spec: ContainerSpec) -> Report:
        books = self.books
        lifecycle.create(books, pod, spec, await self._hints(pod, spec))
        container = books.containers[spec.id]
        lifecycle.advance(books, container, Phase.RUNNING)
        grant = container.grant
        if not (container.claim and grant.cpus):
            return {"state": "shared", "mems": str(grant.mems), "why": [why_shared(container)]}
        return {
            "state": "exclusive",
            "cpus": str(grant.active),
            "mems": str(grant.mems),
            "numa_nodes": str(books.rules.machine.nodes_of(grant.cpus)),
            "why": container.claim.why,
        }

    async def _hints(self, pod: PodSpec, spec: ContainerSpec) -> DeviceHints:
        rules = self.books.rules
        near = read_pod_options(pod.annotations, spec.name, rules).near
        wanted = spec.size.whole_cpus or rules.policy.static_memory
        if not (near and wanted and pod.qos is Qos.GUARANTEED):
            return NO_HINTS
        if near not in self._located:  # A search can take a process, and replicas ask alike.
            self._located[near] = await self._locate(pod, spec, near)
        if isinstance(found := self._located[near], Refusal):
            raise found.with_traceback(None)
        return found

    async def _locate(
        self, pod: PodSpec, spec: ContainerSpec, near: tuple[str, ...]
    ) -> DeviceHints | Refusal:
        # Nameless, lest it be given the devices of a running pod of the same name.
        nameless = replace(pod, name="")
        try:
            found = await self._locator.find(nameless, spec, near, _LOCATE_WITHIN_S)
        except Refusal as refusal:
            return refusal
        finally:
            self._locator.forget(nameless)
        # kubelet has never heard of this pod, so its silence is no reason to refuse it.
        return DeviceHints(found.localities)
