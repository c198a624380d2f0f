"""Tells the books of our scheduler's choices for the node's pods."""

from __future__ import annotations

from nri_plugin.allocation.choice import read_choice
from nri_plugin.engine.engine import Engine
from nri_plugin.kube.pods import Pods


class ChoiceFollower:
    """Passes on each pod's choice while it is turned on, and takes all back when it is not."""

    def __init__(self, engine: Engine, pods: Pods) -> None:
        self._engine, self._pods, self._on = engine, pods, False
        self._passed_on: dict[str, str] = {}
        """The annotations, by uid."""
        pods.subscribe(self._note_pod)

    def turn(self, *, on: bool) -> None:
        self._on = on
        for uid in self._pods.known:
            self._note_pod(uid)

    def _note_pod(self, uid: str) -> None:
        pod = self._pods.known.get(uid)
        text = pod.choice if pod and self._on and not pod.deleting else ""
        if text != self._passed_on.pop(uid, ""):
            self._engine.promise(uid, read_choice(text, pod.api_uid, pod.shape) if pod else None)
        if text:
            self._passed_on[uid] = text
