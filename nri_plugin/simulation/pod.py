"""What kubelet does with one pod."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from nri_plugin.allocation.cgroup_paths import parent
from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.workload import Device
from nri_plugin.manifests.cri import (
    DEFAULT_CFS,
    Cfs,
    container_resources,
    linux_resources,
    pod_sandbox,
)
from nri_plugin.manifests.pod import ContainerManifest, PodManifest, overlaid
from nri_plugin.placement.resources import Resources, hugepage_name
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.simulation.cgroups import kernel_page_size
from nri_plugin.simulation.plugin_port import Refused
from nri_plugin.simulation.pod_cgroup import PodCgroup
from nri_plugin.simulation.runtime import Container, Runtime, Sandbox, State
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

_Sized = TypeVar("_Sized", ContainerManifest, PodManifest)


class Pod:
    """A pod that kubelet has admitted. A container's refusal raises nothing: see `refusals`."""

    def __init__(
        self,
        runtime: Runtime,
        manifest: PodManifest,
        devices: Mapping[str, Sequence[Device]] | None = None,
        cfs: Cfs = DEFAULT_CFS,
        gvisor: bool = False,
        uid: str = "",
    ) -> None:
        self.manifest = manifest
        """What kubelet has allocated, which includes a size that the plugin refuses."""
        self.uid = uid or str(uuid.UUID(runtime.new_id()[:32]))
        self.cgroup = runtime.cgroups.pod_cgroup(manifest.qos, self.uid)
        self.containers: dict[str, Container] = {}
        """The latest of each name."""
        self.refusals: dict[str, str] = {}
        """By container, why its last start or resize failed."""
        self.finished = False
        self._runtime = runtime
        self._cgroups = runtime.cgroups
        self._devices = devices or {}
        self._cfs, self._gvisor = cfs, gvisor
        self._pod_cgroup = PodCgroup(self._cgroups, self.cgroup, cfs, self._announce)
        self._actual: dict[str, ContainerManifest] = {}
        """By container, the requests and the limits, inherited ones included, that are in force."""
        self._pod_level = manifest.requests, manifest.limits
        """The pod-level resources that are in force."""
        self._ephemeral: dict[str, ContainerManifest] = {}
        self._restarts: dict[str, int] = {}
        self._dead: list[Container] = []
        self._dead_sandboxes: list[Sandbox] = []
        self._run_sandbox()

    def start(self) -> None:
        """Start, in order, whatever should run and does not. Init containers run to their end."""
        if not (self.sandbox.ready or self.finished):
            self.replace_sandbox()
        for container in self.manifest.containers:
            name, role = container.name, container.role
            if role is Role.INIT and name in self.containers and name not in self.refusals:
                self.stop_container(name)
                continue
            if self.is_running(name):
                continue
            if not self.start_container(name) and role is not Role.APP:
                return
            if role is Role.INIT:
                self.stop_container(name)

    def begin_create(self, name: str, cpus: CpuSet = EMPTY) -> Container:
        """Take the first of the runtime's four steps, or raise Refused.

        `cpus` is what kubelet's static policy chose.
        """
        wanted = self._ephemeral.get(name) or self.manifest.container(name)
        resources = container_resources(self.manifest, wanted, self._cfs)
        resources.cpu.cpus = str(cpus)
        limits = overlaid(self.manifest.limits, wanted.limits)
        for size in self._cgroups.page_sizes if self._runtime.profile.shows_hugepages else ():
            limit = limits.amount(hugepage_name(size))
            resources.hugepage_limits.add(page_size=kernel_page_size(size), limit=limit)
        restarts = self._restarts.get(name, 0)
        container = self._runtime.begin_create(
            self.sandbox, name, resources, restarts, self._devices.get(name, ())
        )
        previous = self.containers.get(name)
        self.containers[name], self._actual[name] = container, self._in_force(wanted)
        self._restarts[name] = restarts + 1
        self.refusals.pop(name, None)
        if previous:
            self._dead.append(previous)
        return container

    def start_container(self, name: str, cpus: CpuSet = EMPTY) -> bool:
        try:
            container = self.begin_create(name, cpus)
            self._runtime.finish_create(container)
            self._runtime.begin_start(container)
        except Refused as refusal:
            self.refusals[name] = str(refusal)
            return False
        self._runtime.finish_start(container)
        return True

    def stop_container(self, name: str = "app") -> None:
        """Let a container crash or end. `start` brings it back."""
        self._runtime.stop(self.containers[name])

    def restart(self, name: str = "app") -> bool:
        self.stop_container(name)
        return self.start_container(name)

    def debug(self, name: str = "debugger") -> bool:
        """Add an ephemeral container, as `kubectl debug` does. It is never restarted or resized."""
        self._ephemeral[name] = ContainerManifest(name)
        return self.start_container(name)

    def remove_containers(self) -> None:
        """Stop and remove every container, as `RestartAllContainers` does. `start` follows it."""
        self.collect_garbage()
        self.refusals.clear()
        while self.containers:
            self._runtime.remove(self.containers.popitem()[1])

    def restart_all(self) -> None:
        self.remove_containers()
        self.start()

    def replace_sandbox(self) -> None:
        """Stop the sandbox and start another under the same uid, as kubelet does after a boot.

        The runtime lists the old one until `collect_garbage`.
        """
        self._stop_sandbox()
        old = self.sandbox
        self._run_sandbox()
        self._dead_sandboxes.append(old)
        self._dead += self.containers.values()
        self.containers.clear()
        self.refusals.clear()

    def resize(
        self, name: str = "app", *, cpus: float = 0, memory: int = 0, fail: bool = False
    ) -> bool:
        """Change a container's requests, and the limits it has. See `apply`."""
        old = self.manifest.container(name)
        new = _resized(old, cpus, memory)
        containers = tuple(new if each is old else each for each in self.manifest.containers)
        return self.apply(replace(self.manifest, containers=containers), fail)

    def resize_pod(self, *, cpus: float = 0, memory: int = 0, fail: bool = False) -> bool:
        """Change the pod-level requests, and the limits it has. See `apply`."""
        return self.apply(_resized(self.manifest, cpus, memory), fail)

    def apply(self, manifest: PodManifest | None = None, fail: bool = False) -> bool:
        """Resize running containers to `manifest`, or try again. With `fail`, runc fails.

        Memory goes first, with the old CPU values. Any change of pod-level resources takes both
        steps, so even one of memory alone restores the pod's quota.
        """
        self.manifest = manifest = manifest or self.manifest
        running = [self._in_force(c) for c in manifest.containers if self.is_running(c.name)]
        for each in running:
            self.refusals.pop(each.name, None)
        pod_level = manifest.requests, manifest.limits
        steps = {
            ("memory",): [_with_cpu_of(self._actual[each.name], each) for each in running],
            ("quota", "shares"): sorted(running, key=self._cpu_growth),
        }
        for values, sizes in steps.items():
            changed = [size for size in sizes if size != self._actual[size.name]]
            due = changed or pod_level != self._pod_level
            update = partial(self._update, changed, fail)
            if due and not self._pod_cgroup.resize(manifest, values, update):
                return False
        self._pod_level = pod_level
        return True

    def forget_sizes(self) -> None:
        """Lose kubelet's record of what is in force. `apply` then resizes as if from nothing."""
        self._actual = {
            name: ContainerManifest(name, role=c.role) for name, c in self._actual.items()
        }

    def finish(self) -> None:
        """End the containers, sidecars last, and remove the sandbox's and the pod's cgroups."""
        if not self.finished:
            self.finished = True
            self._stop_sandbox()
            self._cgroups.remove(self.cgroup)

    def collect_garbage(self) -> None:
        """Remove the containers and sandboxes that have a successor."""
        while self._dead:
            self._runtime.remove(self._dead.pop(0))
        while self._dead_sandboxes:
            self._runtime.remove_sandbox(self._dead_sandboxes.pop(0))

    def delete(self) -> None:
        self.finish()
        self.remove_containers()
        self._runtime.remove_sandbox(self.sandbox)

    def is_running(self, name: str = "app") -> bool:
        return name in self.containers and self.containers[name].state is State.RUNNING

    def applied(self, name: str = "app") -> ContainerManifest:
        """Return the size that the runtime has applied to a container, with inherited limits."""
        return self._actual[name]

    def cpus(self, name: str = "app") -> CpuSet:
        """Return the CPUs that the kernel lets a container's processes use."""
        return self._cgroups.effective_cpus(self._scope(name))

    def mems(self, name: str = "app") -> NodeSet:
        return self._cgroups.effective_mems(self._scope(name))

    def pause_cpus(self) -> CpuSet:
        return self._cgroups.effective_cpus(self.sandbox.pause_cgroup)

    def quota(self, name: str = "app") -> int | None:
        """Return the tighter of a container's quota and the pod's, in microseconds a period."""
        inner = self._scope(name)
        quotas = map(self._cgroups.quota, {inner, parent(inner), self.cgroup})
        return min(filter(None, quotas), default=None)

    def pin_thread(self, name: str, cpus: CpuSet) -> int:
        return self._cgroups.start_thread(self._scope(name), cpus)

    def stop_thread(self, name: str, thread: int) -> None:
        self._cgroups.stop_thread(self._scope(name), thread)

    def _scope(self, name: str) -> str:
        """Return the cgroup that holds a running container's processes."""
        container = self.containers.get(name)
        if not container or container.state not in (State.STARTING, State.RUNNING):
            why = self.refusals.get(name, "it was not refused")
            raise LookupError(f"{self.manifest.key}/{name} is not running: {why}")
        return self.sandbox.pause_cgroup if self._gvisor else container.inner_cgroup

    def _run_sandbox(self) -> None:
        manifest = self.manifest
        if not (self._cgroups.root / self.cgroup).exists():
            self._pod_cgroup.make(manifest)
            self._pod_level = manifest.requests, manifest.limits
        message = pod_sandbox(manifest, self._cfs)
        message.uid = self.uid
        try:
            self.sandbox = self._runtime.run_sandbox(
                message, manifest.qos, self.cgroup, self._gvisor
            )
        except Refused:
            self._cgroups.remove(self.cgroup)
            raise

    def _stop_sandbox(self) -> None:
        for container in reversed(self.containers.values()):
            self._runtime.stop(container)
        self._runtime.stop_sandbox(self.sandbox)

    def _announce(self, total: nri.LinuxResources) -> None:
        with suppress(Refused):
            self._runtime.update_sandbox(self.sandbox, total)

    def _in_force(self, container: ContainerManifest) -> ContainerManifest:
        """Add the limits that a container inherits. Unlike a creation, a resize adds no request."""
        return replace(container, limits=self.manifest.enforced(container)[1])

    def _cpu_growth(self, new: ContainerManifest) -> int:
        old = self._actual[new.name]
        return (
            new.limits.millicpus - old.limits.millicpus
            or new.requests.millicpus - old.requests.millicpus
        )

    def _update(self, sizes: Sequence[ContainerManifest], fail: bool) -> bool:
        for size in sizes:
            wanted = linux_resources(size.requests, size.limits, self._cfs)
            for page_bytes in self._cgroups.page_sizes:
                wanted.hugepage_limits.add(page_size=kernel_page_size(page_bytes))
            try:
                self._runtime.update(self.containers[size.name], wanted, fail)
            except Refused as refusal:
                self.refusals[size.name] = str(refusal)
                return False
            self._actual[size.name] = size
        return True


def _resized(old: _Sized, cpus: float, memory: int) -> _Sized:
    change = Resources(round(cpus * 1000), memory)
    limits = Resources(old.limits.millicpus and change.millicpus, old.limits.memory and memory)
    return replace(
        old, requests=overlaid(old.requests, change), limits=overlaid(old.limits, limits)
    )


def _with_cpu_of(old: ContainerManifest, new: ContainerManifest) -> ContainerManifest:
    return replace(
        new,
        requests=replace(new.requests, millicpus=old.requests.millicpus),
        limits=replace(new.limits, millicpus=old.limits.millicpus),
    )
