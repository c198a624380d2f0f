"""Manifests applied in order to several simulated nodes, which the extender's code chooses from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.allocation.published import read_node
from nri_plugin.control.client import ask
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.scheduler.node import Node
from nri_plugin.scheduler.rehearsal import Applicant, Seat, Site
from nri_plugin.simulation.results import ScenarioResult
from nri_plugin.simulation.scenario import Scenario, is_resize, playing
from nri_plugin.topology.machine import Machine

_ANY_NUMBER_OF_PODS = Resources(scalars={"pods": 1 << 30})


class ClusterResult(NamedTuple):
    nodes: dict[str, ScenarioResult]
    unscheduled: dict[str, str]
    """Why each of these pods fits no node."""


def play_on_several(
    count: int,
    machine: Machine,
    settings: Mapping[str, object],
    manifests: Sequence[PodManifest],
    extended: Resources = NOTHING,
) -> ClusterResult:
    with ExitStack() as stack:
        scenarios = {
            f"node-{number}": stack.enter_context(playing(machine, settings, extended))
            for number in range(1, count + 1)
        }
        scheduler = _Scheduler(scenarios)
        for manifest in manifests:
            scheduler.apply(manifest)
        unscheduled = scheduler.reasons()
        return ClusterResult({name: each.result() for name, each in scenarios.items()}, unscheduled)


class _Scheduler:
    """Plays kube-scheduler: binds each new pod, and tries those that wait when room may appear."""

    def __init__(self, scenarios: Mapping[str, Scenario]) -> None:
        self._scenarios = scenarios
        self._sites = {name: self._look_at(name) for name in scenarios}
        self._homes: dict[str, str] = {}
        self._waiting: dict[str, PodManifest] = {}
        self._applicants: dict[int, Applicant] = {}

    def apply(self, manifest: PodManifest) -> None:
        key, home = manifest.key, self._homes.get(manifest.key)
        self._waiting.pop(key, None)
        if home:
            before = self._scenarios[home].wanted[key]
            if manifest.deleted or not is_resize(before, manifest):
                del self._homes[key]
            self._send(home, manifest if key in self._homes else replace(before, deleted=True))
            self._retry()
        if not (manifest.deleted or key in self._homes or self._bind(manifest)):
            self._waiting[key] = manifest

    def reasons(self) -> dict[str, str]:
        return {key: str(self._choose(pod)) for key, pod in self._waiting.items()}

    def _retry(self) -> None:
        failed = set()
        for key, manifest in list(self._waiting.items()):
            if id(manifest.containers) not in failed and self._bind(manifest):
                del self._waiting[key]
            else:
                failed.add(id(manifest.containers))

    def _bind(self, manifest: PodManifest) -> bool:
        if isinstance(seat := self._choose(manifest), str):
            return False
        self._homes[manifest.key] = seat.site.node.name
        self._send(seat.site.node.name, manifest)
        return True

    def _choose(self, manifest: PodManifest) -> Seat | str:
        # The replicas of one document share their very containers.
        if (kind := id(manifest.containers)) not in self._applicants:
            self._applicants[kind] = Applicant(manifest, constrained=False)
        return self._applicants[kind].choose(list(self._sites.values()))

    def _send(self, name: str, manifest: PodManifest) -> None:
        self._scenarios[name].apply([manifest])
        self._sites[name] = self._look_at(name)

    def _look_at(self, name: str) -> Site:
        scenario, node = self._scenarios[name], Node(name)
        node.publish(read_node(ask(scenario.node.run_dir, "room")))
        return Site(node, scenario.unrequested + _ANY_NUMBER_OF_PODS)
