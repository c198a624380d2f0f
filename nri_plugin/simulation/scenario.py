"""Manifests applied in order to a simulated node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from nri_plugin.allocation.rules import Rules
from nri_plugin.config.schema import load_config
from nri_plugin.errors import UserError
from nri_plugin.host.node_rules import read_rules
from nri_plugin.manifests import ContainerManifest, PodManifest, Role
from nri_plugin.placement.resources import NOTHING, Resources, shortfalls
from nri_plugin.simulation.node import SimulatedNode, simulated_node
from nri_plugin.simulation.outcome import (
    Action,
    ContainerResult,
    ScenarioResult,
    ScenarioStep,
    Standing,
)
from nri_plugin.simulation.pod import Pod
from nri_plugin.topology.cpuset import CpuSet, NodeSet
from nri_plugin.topology.machine import Machine

# Failing open would pass off a busy workstation's delay as a placement.
_PATIENCE_S = 60.0


def play(
    machine: Machine,
    settings: Mapping[str, object],
    manifests: Sequence[PodManifest],
    extended: Resources = NOTHING,
) -> ScenarioResult:
    with simulated_node(machine, {**settings, "metricsAddress": None}, start=False) as node:
        rules = read_rules(replace(load_config(node.config_path), source="--config"))
        node.port.request_timeout = _PATIENCE_S
        node.daemon.start()
        scenario = _Scenario(node, rules, extended)
        # The replicas of one document share their very containers.
        for _, replicas in groupby(manifests, lambda manifest: id(manifest.containers)):
            scenario.apply(replicas)
        # It finishes writing cgroups before it exits, so what is read next is final.
        if node.port.drops or not node.port.connected or node.daemon.stop():
            said = [*node.port.drops, *node.daemon.log.splitlines()[-20:]]
            raise UserError("\n".join(["the daemon failed during the simulation:", *said]))
        final = [each for key in scenario.wanted for each in scenario.results(key)]
        present = [each for each in final if each.standing is not Standing.FINISHED]
        return ScenarioResult(rules, scenario.steps, present, node.shared_cpus())


class _Scenario:
    def __init__(self, node: SimulatedNode, rules: Rules, extended: Resources) -> None:
        self.steps: list[ScenarioStep] = []
        self.wanted: dict[str, PodManifest] = {}
        self._node = node
        self._pods: dict[str, Pod] = {}
        self._unfit: dict[str, str] = {}
        # kubelet admits against the whole machine, which is here booked as one node.
        self._capacity = {0: sum(rules.capacity.values(), extended)}
        self._used = NOTHING

    def apply(self, replicas: Iterable[PodManifest]) -> None:
        may_have_made_room = False
        for manifest in replicas:
            if manifest != (before := self.wanted.get(manifest.key)):
                self._change(before, manifest)
                may_have_made_room |= before is not None
        if may_have_made_room:
            self._retry()

    def results(self, key: str) -> Iterator[ContainerResult]:
        if manifest := self.wanted.get(key):
            for container in manifest.containers:
                yield self._result(manifest, container)

    def _change(self, before: PodManifest | None, manifest: PodManifest) -> None:
        key = manifest.key
        if manifest.deleted:
            self._record(Action.DELETE, key)
            self._delete(key)
        elif before and key in self._pods and _fixed_part(manifest) == _fixed_part(before):
            self.wanted[key] = manifest
            self._resize(key)
            self._record(Action.RESIZE, key)
        else:
            self._delete(key)
            self._start(manifest)
            self._record(Action.REPLACE if before else Action.START, key)

    def _start(self, manifest: PodManifest) -> None:
        self.wanted[manifest.key] = manifest
        if self._admit(manifest, NOTHING):
            self._pods[manifest.key] = self._node.run(manifest)

    def _resize(self, key: str) -> None:
        pod, manifest = self._pods[key], self.wanted[key]
        if self._admit(manifest, pod.manifest.need):
            pod.apply(manifest)
        pod.start()

    def _delete(self, key: str) -> None:
        self.wanted.pop(key, None)
        self._unfit.pop(key, None)
        if pod := self._pods.pop(key, None):
            self._used -= pod.manifest.need
            pod.delete()

    def _retry(self) -> None:
        """kubelet keeps trying what was refused."""
        for key, pod in self._pods.items():
            refused, unfit = set(pod.refusals), key in self._unfit
            if refused or unfit:
                self._resize(key)
                if (refused, unfit) != (set(pod.refusals), key in self._unfit):
                    self._record(Action.RETRY, key)

    def _admit(self, manifest: PodManifest, own: Resources) -> bool:
        # Whether there are CPUs enough is what the daemon is here to say.
        need = replace(manifest.need, millicpus=0)
        lacking = shortfalls(need, NodeSet.of([0]), self._capacity, {0: self._used - own})
        if lacking:
            self._unfit[manifest.key] = "kubelet has no room for " + "; ".join(map(str, lacking))
        else:
            self._unfit.pop(manifest.key, None)
            self._used += manifest.need - own
        return not lacking

    def _record(self, action: Action, key: str) -> None:
        self.steps.append(ScenarioStep(action, key, tuple(self.results(key))))

    def _result(self, manifest: PodManifest, container: ContainerManifest) -> ContainerResult:
        key, name = manifest.key, container.name
        millicpus = manifest.enforced(container)[0].millicpus
        result = ContainerResult(key, name, manifest.qos, millicpus, Standing.WAITING)
        pod = self._pods.get(key)
        if pod is None:
            return replace(result, standing=Standing.NOT_ADMITTED, problem=self._unfit[key])
        if pod.is_running(name):
            cpus = pod.cpus(name)
            return replace(
                result,
                standing=Standing.SHARED if cpus & self._node.shared_cpus() else Standing.EXCLUSIVE,
                cpus=cpus,
                mems=pod.mems(name),
                quota=pod.quota(name),
                problem=self._unfit.get(key) or pod.refusals.get(name, ""),
            )
        if name in pod.refusals:
            return replace(result, standing=Standing.REFUSED, problem=pod.refusals[name])
        if container.role is Role.INIT and name in pod.containers:
            given = CpuSet.parse(pod.containers[name].spec.cpu.cpus)
            return replace(result, standing=Standing.FINISHED, cpus=given)
        return result


def _fixed_part(pod: PodManifest) -> object:
    """What cannot change in place. A pod that differs in this is deleted and made anew."""
    containers = [(each.name, each.role, each.limits.scalars) for each in pod.containers]
    return pod.qos, containers, pod.annotations, pod.requests, pod.limits, pod.overhead
