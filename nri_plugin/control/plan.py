"""The answer to `plan`: what pods would get, by the function that plans them on the node."""

from __future__ import annotations

from dataclasses import replace

import msgspec

from nri_plugin.allocation.annotation_index import ours
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.eligibility import near_for, needs_hints
from nri_plugin.allocation.shape import PodShape
from nri_plugin.allocation.state import NO_GRANT
from nri_plugin.allocation.whole_pod import Planned, PodPlan, plan_pod
from nri_plugin.allocation.workload import NO_HINTS, ContainerSpec, DeviceHints, PodSpec
from nri_plugin.control.rows import Report, sharing_reasons
from nri_plugin.devices.locator import Locator
from nri_plugin.pacing import paced
from nri_plugin.placement.request import Refusal

_LOCATE_WITHIN_S = 1.0


async def plan(books: Books, locator: Locator, pods: list[msgspec.Raw], *, whole: bool) -> Report:
    """Plan the pods in turn. Unless they start `whole`, a refused one may start in part."""
    room, near, rows, running = books.trial(), _Near(books, locator), [], []
    present = {f"{pod.spec.namespace}/{pod.spec.name}" for pod in books.pods.values()}
    async for raw in paced(pods):
        spec, shape = msgspec.json.decode(raw, type=tuple[PodSpec, PodShape])
        spec.uid, spec.annotations = f"{spec.namespace}/{spec.name}", ours(spec.annotations)
        if spec.uid in present:
            running.append(spec.uid)
        hints = {
            each.name: await near.hints(spec, ContainerSpec("", each.name, each.size))
            for each in shape.containers
        }
        planned = plan_pod(room, spec, shape, hints)
        waits = whole and planned.refused is not None
        rows += [plan_row(spec, planned, each, waits=waits) for each in planned.containers]
        room = room if waits else planned.after
    return {"containers": rows, "shared": str(room.pool), "running": running}


def plan_row(pod: PodSpec, planned: PodPlan, each: Planned, *, waits: bool) -> Report:
    """Describe what one container would get. With `waits`, its pod does not start."""
    shape, container, grant, refusal = each
    row: Report = {"subject": f"{pod.uid}/{shape.name}", "role": shape.role, "cpus": ""}
    row["millicpus"] = shape.size.millicpus
    if refusal:
        return row | {"state": "refused", "reason": refusal.reason, "why": [str(refusal)]}
    if waits or not (container and container.claim and grant.cpus):
        if (blocker := planned.refused) and (waits or not container):
            why = f"It waits for {blocker.shape.name}, which is refused."
            return row | {"state": "waiting", "why": [why]}
        assert container
        reasons = sharing_reasons(planned.after, container)
        return row | {"state": "shared", "mems": str(grant.mems), "why": reasons}
    return row | {
        "state": "exclusive",
        "cpus": str(grant.active),
        "mems": str(grant.mems),
        "numa_nodes": str(planned.after.rules.machine.nodes_of(grant.cpus)),
        "why": container.claim.why,
    }


class _Near:
    """Finds what the pods' `near` annotations name, once for each value."""

    def __init__(self, books: Books, locator: Locator) -> None:
        self._policy, self._locator = books.rules.policy, locator
        self._located: dict[tuple[str, ...], DeviceHints] = {}

    async def hints(self, pod: PodSpec, spec: ContainerSpec) -> DeviceHints:
        near = tuple(near_for(self._policy, pod, spec.name))
        if not (near and needs_hints(self._policy, pod, spec.size, NO_GRANT)):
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
