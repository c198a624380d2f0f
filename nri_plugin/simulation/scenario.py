"""Manifests applied in order to a simulated node."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.shape import Role
from nri_plugin.config.schema import load_config
from nri_plugin.errors import UserError
from nri_plugin.host.node_rules import read_rules
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.placement.resources import NOTHING, Resources, shortfalls
from nri_plugin.simulation.node import SimulatedNode, simulated_node
from nri_plugin.simulation.pod import Pod
from nri_plugin.simulation.results import (
    Action,
    ContainerResult,
    ScenarioResult,
    ScenarioStep,
    Standing,
)
from nri_plugin.topology.cpuset import CpuSet, NodeSet
from nri_plugin.topology.machine import Machine

# Failing open would pass off a busy workstation's delay as a placement.
_PATIENCE_S = 60.0
MAX_RETRIES = 20_000


def play(
    machine: Machine,
    settings: Mapping[str, object],
    manifests: Sequence[PodManifest],
    extended: Resources = NOTHING,
) -> ScenarioResult:
    with playing(machine, settings, extended) as scenario:
        # The replicas of one document share their very containers.
        for _, replicas in groupby(manifests, lambda manifest: id(manifest.containers)):
            scenario.apply(replicas)
        return scenario.result()


@contextmanager
def playing(
    machine: Machine, settings: Mapping[str, object], extended: Resources
) -> Iterator[Scenario]:
    """Start a node with its daemon, and yield its kubelet."""
    with simulated_node(machine, {**settings, "metricsAddress": None}, start=False) as node:
        rules = read_rules(replace(load_config(node.config_path), source="--config"))
        node.port.request_timeout = _PATIENCE_S
        node.daemon.start()
        yield Scenario(node, rules, extended)


class Scenario:
    """Plays kubelet: admits, starts, resizes and deletes pods, and records each step."""

    def __init__(self, node: SimulatedNode, rules: Rules, extended: Resources) -> None:
        self.steps: list[ScenarioStep] = []
        self.wanted: dict[str, PodManifest] = {}
        self.node, self._rules = node, rules
        self._pods: dict[str, Pod] = {}
        self._unfit: dict[str, str] = {}
        self._waiting: dict[str, str] = {}
        """The pods that are refused something, in order, each with what it is asking for."""
        self._retries, self._skipped_some = 0, False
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

    @property
    def unrequested(self) -> Resources:
        """What the scheduler takes the node to have left."""
        cpus = Resources(1000 * len(self._rules.machine.online - self._rules.reserved))
        return self._capacity[0] + cpus - self._used

    def result(self) -> ScenarioResult:
        """Stop the daemon, and return what came of it all."""
        node = self.node
        if self._skipped_some:
            # Each pod that was skipped as another's twin gets a reason that is up to date.
            self._retry(skip_twins=False)
        # It finishes writing cgroups before it exits, so what is read next is final.
        if node.port.drops or not node.port.connected or node.daemon.stop():
            said = [*node.port.drops, *node.daemon.log.splitlines()[-20:]]
            raise UserError("\n".join(["the daemon failed during the simulation:", *said]))
        final = [each for key in self.wanted for each in self.results(key)]
        present = [each for each in final if each.standing is not Standing.FINISHED]
        return ScenarioResult(self._rules, self.steps, present, node.shared_cpus())

    def results(self, key: str) -> Iterator[ContainerResult]:
        if manifest := self.wanted.get(key):
            for container in manifest.containers:
                yield self._result(manifest, container)

    def _change(self, before: PodManifest | None, manifest: PodManifest) -> None:
        key = manifest.key
        if manifest.deleted:
            self._record(Action.DELETE, key)
            self._delete(key)
        elif before and key in self._pods and is_resize(before, manifest):
            self.wanted[key] = manifest
            self._resize(key)
            self._record(Action.RESIZE, key)
        else:
            self._delete(key)
            self._start(manifest)
            self._record(Action.REPLACE if before else Action.START, key)

    def _start(self, manifest: PodManifest) -> None:
        self.wanted[manifest.key] = manifest
        if self._kubelet_admits(manifest, NOTHING):
            self._pods[manifest.key] = self.node.run(manifest)
            self._note_waiting(manifest.key)

    def _resize(self, key: str) -> None:
        pod, manifest = self._pods[key], self.wanted[key]
        if self._kubelet_admits(manifest, pod.manifest.need):
            pod.apply(manifest)
        pod.start()
        self._note_waiting(key)

    def _note_waiting(self, key: str) -> None:
        pod = self._pods[key]
        if not pod.refusals and key not in self._unfit:
            self._waiting.pop(key, None)
        else:
            # A pod that holds CPUs has its own chances. Those that hold none are alike.
            asking = replace(self.wanted[key], name=key if pod.containers else "")
            self._waiting[key] = hashlib.sha256(repr(asking).encode()).hexdigest()

    def _delete(self, key: str) -> None:
        self.wanted.pop(key, None)
        self._unfit.pop(key, None)
        self._waiting.pop(key, None)
        if pod := self._pods.pop(key, None):
            self._used -= pod.manifest.need
            pod.delete()

    def _retry(self, skip_twins: bool = True) -> None:
        """Try again what was refused, as kubelet does, but not what has only just failed."""
        failed = set()
        for key, asking in list(self._waiting.items()):
            if skip_twins and asking in failed:
                self._skipped_some = True
                continue
            pod = self._pods[key]
            self._retries += len(pod.manifest.containers)
            if skip_twins and self._retries > MAX_RETRIES:
                raise UserError(
                    f"refused containers were tried again more than the limit of {MAX_RETRIES:,} "
                    "times: simulate fewer pods that do not fit, or fewer resizes and deletions"
                )
            before = set(pod.refusals), key in self._unfit
            self._resize(key)
            if before == (set(pod.refusals), key in self._unfit):
                failed.add(asking)
            else:
                self._record(Action.RETRY, key)

    def _kubelet_admits(self, manifest: PodManifest, own: Resources) -> bool:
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
                standing=Standing.SHARED if cpus & self.node.shared_cpus() else Standing.EXCLUSIVE,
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


def is_resize(before: PodManifest, after: PodManifest) -> bool:
    return _fixed_part(before) == _fixed_part(after)


def _fixed_part(pod: PodManifest) -> object:
    """Return what cannot change in place. A pod that differs in this is deleted and made anew."""
    containers = [(each.name, each.role, each.limits.scalars) for each in pod.containers]
    return (
        pod.qos,
        containers,
        pod.annotations,
        bool(pod.requests),
        pod.limits.scalars,
        pod.overhead,
    )
