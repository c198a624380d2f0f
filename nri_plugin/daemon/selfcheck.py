"""One round of the self-check. It gives way to replies, so the books can change at any `yield`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from nri_plugin.allocation import lifecycle, resize
from nri_plugin.allocation.reconcile import catch_up
from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.workload import Qos
from nri_plugin.daemon.drift import Drift
from nri_plugin.daemon.unknown_cgroups import UnknownCgroups
from nri_plugin.engine.engine import Node
from nri_plugin.pacing import paced

INTERVAL_S = 3.0


class SelfCheck:
    def __init__(self, node: Node, resynchronize: Callable[[str], bool]) -> None:
        self._node = node
        self._drift = Drift(node)
        self._unknown_cgroups = UnknownCgroups(node, resynchronize)

    async def run_round(self, rest: float) -> None:
        node, books = self._node, self._node.books
        steps = self._steps()
        async for _ in paced(itertools.count(), rest):
            # A Synchronize may have replaced the books since the last step.
            if node.books is not books or not node.in_charge or next(steps, "done"):
                return

    def _steps(self) -> Iterator[None]:
        node, books, drift = self._node, self._node.books, self._drift
        drift.begin_round()
        node.find_roots()
        node.enforce()
        drift.check_roots()
        yield
        unknown = self._unknown_cgroups.in_unknown_pods()
        for pod in list(books.pods.values()):
            yield
            if books.pods.get(pod.spec.uid) is not pod:
                continue
            if pod.spec.qos is not Qos.GUARANTEED:
                # Where a container's cgroup is there, so is its pod's.
                if not sum(map(drift.check_shared, pod.containers.values())):
                    self._release_if_gone(pod)
            elif not self._release_if_gone(pod):
                self._catch_missed_events(pod)
                drift.check_pod(pod)
                unknown |= self._unknown_cgroups.in_pod(pod)
        yield
        catch_up(books)
        node.enforce()
        node.mend_store()
        self._unknown_cgroups.ask_about(unknown)
        node.health.overlapping_cpus = len(drift.overlap)
        node.health.last_check = node.probe.now()

    def _release_if_gone(self, pod: Pod) -> bool:
        node, spec = self._node, pod.spec
        stopped = pod.maybe_stopped and spec.cgroup and not node.cgroups.exists(spec.cgroup)
        if gone := bool(stopped) or node.probe.has_vanished(spec):
            lifecycle.stop_sandbox(node.books, spec.uid, spec.sandbox)
        return gone

    def _catch_missed_events(self, pod: Pod) -> None:
        """Act on the exits and the resizes of which the runtime has said nothing."""
        node, books = self._node, self._node.books
        resize.expire(books, pod)
        for container in list(pod.containers.values()):
            if node.probe.has_exited(container.spec):
                lifecycle.stop(books, container.spec.id)
        if books.touched or node.enforcer.targets.touched:
            node.enforce()
