"""Conducts the chart's removal, from a Job that Helm runs before it deletes anything.

Helm has made a second DaemonSet by then. Its init container fails on a node with exclusive
containers, and its main container is ready once it has given the node back.

1. Wait until every node has passed the first. If one does not, nothing has changed.
2. Delete the daemon's DaemonSet. Each main container begins once its node's daemon has gone.
3. Wait until they are all ready.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from lightkube import ApiError, AsyncClient
from lightkube.resources.apps_v1 import DaemonSet
from lightkube.resources.core_v1 import Node, Pod

from nri_plugin.chart.readiness import one_line
from nri_plugin.errors import UserError
from nri_plugin.kube.api import Api, ApiFailure

_POLL_S = 2.0
_PAGE = 100
_MOST_NODES = 20
_NOT_FOUND = 404
_DRAIN = "Drain those nodes (kubectl drain NODE --ignore-daemonsets), and uninstall again"

log = logging.getLogger(__name__)


async def remove(api: Api, namespace: str, name: str, seconds: float) -> None:
    """Have every node given back, or raise UserError. `name` is that of the daemon's DaemonSet."""
    removal = _Removal(api, namespace, f"{name}-removal", time.monotonic() + seconds)
    try:
        if problems := await removal.wait_for("Initialized"):
            raise UserError(f"nothing was removed.{problems}\n{_DRAIN}")
        await removal.delete(name)
        if problems := await removal.wait_for("Ready"):
            raise UserError(
                f"the daemon has stopped, but not every node is given back.{problems}\n"
                "Uninstall again, or bring the daemon back with `helm rollback`"
            )
    except ApiFailure as failure:
        raise UserError(f"the Kubernetes API failed: {failure}") from None
    finally:
        # Left there, its pods would give nodes back at the next update.
        with suppress(ApiFailure):
            await removal.delete(f"{name}-removal")
        await api.close()
    log.info("every node that is up has been given back")


class _Removal:
    """Watches the pods of the removal's own DaemonSet, and deletes DaemonSets."""

    def __init__(self, api: Api, namespace: str, name: str, deadline: float) -> None:
        self._api, self._namespace, self._name, self._deadline = api, namespace, name, deadline

    async def delete(self, daemon_set: str) -> None:
        async with self._api.client("deleting a DaemonSet") as client:
            try:
                await client.delete(DaemonSet, daemon_set, namespace=self._namespace)
            except ApiError as error:
                if error.status.code != _NOT_FOUND:
                    raise

    async def wait_for(self, condition: str) -> str:
        """Wait until each pod has the condition or has failed. Return a line for each problem."""
        async with self._api.client("listing nodes") as client:
            nodes = client.list(Node, chunk_size=_PAGE)
            down = {_name(node) async for node in nodes if not _has(node, "Ready")}
        while True:
            async with self._api.client("listing pods") as client:
                pods, complete = await self._pods(client)
            behind = {_node_of(pod): pod for pod in pods if not _has(pod, condition)}
            skipped = sorted(behind.keys() & down)
            failures = {node: _failure(pod) for node, pod in behind.items() if node not in down}
            if (complete and all(failures.values())) or time.monotonic() > self._deadline:
                break
            await asyncio.sleep(_POLL_S)
        for node in skipped:
            log.warning("%s is not ready, and is left out", node)
        lines = [f"{node}: {why or 'not done in time'}" for node, why in sorted(failures.items())]
        if len(lines) > _MOST_NODES:
            lines[_MOST_NODES:] = [f"and {len(lines) - _MOST_NODES} more nodes"]
        lines += [] if complete else [f"the DaemonSet {self._name} did not get its pods in time"]
        return "".join(f"\n  {line}" for line in lines)

    async def _pods(self, client: AsyncClient) -> tuple[list[Pod], bool]:
        """Return its pods, and whether every node has one."""
        owner = await client.get(DaemonSet, self._name, namespace=self._namespace)
        assert owner.metadata
        labels = owner.spec.selector.matchLabels if owner.spec else None
        listed = client.list(
            Pod, namespace=self._namespace, labels=dict(labels or {}), chunk_size=_PAGE
        )
        # Those of an earlier attempt may still be there.
        pods = [pod async for pod in listed if owner.metadata.uid in _owners(pod)]
        status = owner.status
        counted = status and status.observedGeneration
        return pods, bool(status and counted and len(pods) >= status.desiredNumberScheduled)


def _name(node: Node) -> str:
    return (node.metadata and node.metadata.name) or ""


def _owners(pod: Pod) -> list[str]:
    return [each.uid for each in (pod.metadata and pod.metadata.ownerReferences) or ()]


def _node_of(pod: Pod) -> str:
    return (pod.spec and pod.spec.nodeName) or f"pod {pod.metadata and pod.metadata.name}"


def _has(subject: Node | Pod, condition: str) -> bool:
    conditions = (subject.status and subject.status.conditions) or ()
    return any(each.type == condition and each.status == "True" for each in conditions)


def _failure(pod: Pod) -> str:
    """Return the last line from a container whose latest run has failed, if there is one."""
    if not (status := pod.status):
        return ""
    for container in (*(status.initContainerStatuses or ()), *(status.containerStatuses or ())):
        ends = (state and state.terminated for state in (container.state, container.lastState))
        if (end := next(filter(None, ends), None)) and end.exitCode:
            last = (end.message or "").strip().rpartition("\n")[2].removeprefix("Error: ")
            return one_line(last or f"it ended with status {end.exitCode}")
    return ""
