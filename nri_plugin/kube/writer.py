"""The requests that write a verdict, an Event and the node's label. A node may make them all."""

from __future__ import annotations

import asyncio
import secrets
import time
from datetime import UTC, datetime
from typing import Any

import msgspec

from nri_plugin.kube.api import Api, ApiFailure
from nri_plugin.kube.known_pod import CONDITION, CPUS_ANNOTATION, KnownPod
from nri_plugin.kube.notes import Series
from nri_plugin.kube.verdict import Verdict

LABEL = "nri-cpuset/active"
GAP_S = 0.05
"""The least time between two writes of one kind."""

_NOT_FOUND, _CONFLICT = 404, 409


def shown_on(pod: KnownPod) -> Verdict | None:
    """Return what the server has of our condition and annotation, if it has either."""
    cpus = pod.cpus_annotation or ""
    if condition := pod.condition:
        return Verdict(condition.status == "True", condition.reason, condition.message, cpus)
    return Verdict(False, "", "", cpus) if cpus else None


class Writer:
    """Makes one request at each call, or raises ApiFailure.

    lightkube is imported only once a client is lent, since `Api` has loaded it by then.
    """

    def __init__(self, api: Api) -> None:
        self._api = api

    async def show(self, pod: KnownPod, verdict: Verdict, replaced: Verdict | None) -> bool:
        """Write the condition and the annotation. Return False if the pod is no longer there."""
        condition = {
            "type": CONDITION,
            "status": str(verdict.exclusive),
            "reason": verdict.reason,
            "message": verdict.message,
        }
        if not (replaced and replaced.reason and replaced.exclusive == verdict.exclusive):
            condition["lastTransitionTime"] = _timestamp(time.time())
        patch = {
            # A uid cannot change, so the patch fails on a new pod of the same name.
            "metadata": {
                "uid": pod.api_uid,
                "annotations": {CPUS_ANNOTATION: verdict.cpus or None},
            },
            "status": {"conditions": [condition]},
        }
        try:
            async with self._api.client("writing pods' status") as client:
                from lightkube.resources.core_v1 import Pod

                await client.patch(Pod.Status, pod.name, patch, namespace=pod.namespace)
        except ApiFailure as failure:
            if failure.status == _NOT_FOUND or "metadata.uid" in str(failure):
                return False
            raise
        await asyncio.sleep(GAP_S)
        return True

    async def mark_disrupted(self, pod: KnownPod, version: str, reason: str, message: str) -> None:
        """Set the condition by which a Job tells an eviction from a failure.

        It fails if the pod has changed since its resource `version`.
        """
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": reason,
            "message": message,
            "lastTransitionTime": _timestamp(time.time()),
        }
        patch = {"metadata": {"resourceVersion": version}, "status": {"conditions": [condition]}}
        async with self._api.client("writing pods' status") as client:
            from lightkube.resources.core_v1 import Pod

            await client.patch(Pod.Status, pod.name, patch, namespace=pod.namespace)

    async def record(self, uid: str, pod: KnownPod | None, series: Series) -> None:
        """Create the Event about the pod, or else the node, or bring its count up to date."""
        note, is_new = series.note, not series.written
        latest = {
            "count": series.count,
            "message": note.message,
            "lastTimestamp": _timestamp(series.last),
        }
        try:
            async with self._api.client("writing Events") as client:
                from lightkube.resources.core_v1 import Event

                subject, namespace = self._subject(uid, pod), pod.namespace if pod else "default"
                stem = subject["name"][:200].rstrip(".-")
                series.name = series.name or f"{stem}.{secrets.token_hex(8)}"
                if is_new:
                    event: dict[str, Any] = {
                        "metadata": {"name": series.name, "namespace": namespace},
                        "involvedObject": subject,
                        "type": "Warning" if note.warning else "Normal",
                        "reason": note.reason,
                        "source": {"component": "nri-cpuset", "host": self._api.node_name},
                        "firstTimestamp": _timestamp(series.first),
                    }
                    await client.create(msgspec.convert(event | latest, Event))
                else:
                    await client.patch(Event, series.name, latest, namespace=namespace)
        except ApiFailure as failure:
            if failure.status == _NOT_FOUND and not is_new:
                series.written = 0  # It has expired, so the retry creates it again.
            # A conflict means that an earlier try got through, and its answer was lost.
            if failure.status != _CONFLICT:
                raise
        await asyncio.sleep(GAP_S)

    async def label(self, *, active: bool) -> None:
        """Set the node's label, unless it is right already."""
        value = "true" if active else "false"
        # A missing Node is the only sign of a wrong name, where we may watch any node's pods.
        async with self._api.client("labelling the node", harmless=()) as client:
            from lightkube.resources.core_v1 import Node

            metadata = (await client.get(Node, self._api.node_name)).metadata
            if not (metadata and metadata.labels and metadata.labels.get(LABEL) == value):
                patch = {"metadata": {"labels": {LABEL: value}}}
                await client.patch(Node, self._api.node_name, patch)

    def _subject(self, uid: str, pod: KnownPod | None) -> dict[str, str]:
        if pod is None:
            # kubelet gives a node's name as its uid, and `kubectl describe` looks for that.
            return {"kind": "Node", "name": self._api.node_name, "uid": self._api.node_name}
        # For a mirror pod it looks for the static pod's uid, which is the one that NRI shows.
        names = {"namespace": pod.namespace, "name": pod.name, "uid": uid}
        return {"apiVersion": "v1", "kind": "Pod", **names}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
