"""What containerd or CRI-O does with sandboxes and containers, one step a method.

Each step returns once the plugin has answered and the answer has reached the cgroups. Creating and
starting come in two halves, because other events can fall between them.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from nri_plugin.allocation.runtimes import CONTAINERD, SUB_CGROUP, RuntimeProfile
from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.manifests.cri import MIN_SHARES
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.simulation import messages
from nri_plugin.simulation.cgroups import CgroupTree, Driver
from nri_plugin.simulation.plugin_port import Call, NriEvent, PluginPort, Refused

DEFAULT_VERSION = "2.1.9"


class State(Enum):
    CREATING = "creating"
    """Not stored yet: an update to it is skipped."""
    CREATED = "created"
    STARTING = "starting"
    """It has a cgroup, but an update reaches only its stored spec."""
    RUNNING = "running"
    EXITED = "exited"


@dataclass(eq=False, slots=True)
class Sandbox:
    message: nri.PodSandbox
    qos: Qos
    cgroup: str
    """The pod's."""
    pause_cgroup: str
    pid: int
    gvisor: bool
    """Whether all of the pod's processes run in `pause_cgroup`, leaving the containers' empty."""
    ready: bool = True


@dataclass(eq=False, slots=True)
class Container:
    message: nri.Container
    """The stored spec, which is what events report."""
    sandbox: Sandbox
    cgroup: str
    inner_cgroup: str
    """Where its processes are: `cgroup`, or crun's child of it."""
    state: State = State.CREATING
    first_spec: nri.LinuxResources = field(default_factory=nri.LinuxResources)
    """The resources that it was created with, after the plugin's adjustment."""

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def spec(self) -> nri.LinuxResources:
        return self.message.linux.resources


class Runtime:
    """Keeps sandboxes and containers, tells the plugin of each step, and writes their cgroups."""

    def __init__(
        self,
        socket: Path,
        cgroups: CgroupTree,
        version: str = DEFAULT_VERSION,
        profile: RuntimeProfile = CONTAINERD,
        crun: bool = False,
    ) -> None:
        self.cgroups, self.profile = cgroups, profile
        self._has_units = cgroups.driver is Driver.SYSTEMD
        self._prefix = profile.scope_prefix if self._has_units else profile.cgroupfs_prefix
        self._has_sub_cgroups = crun and self._has_units
        self.sandboxes: dict[str, Sandbox] = {}
        self.containers: dict[str, Container] = {}
        self.updates_of_others = 0
        """Updates asked for beside the request's own container. Each costs a `runc update`."""
        self._serials = itertools.count()
        self._withheld: dict[NriEvent, list[Call]] = {}
        self.port = PluginPort(socket, version, self, profile.name)

    def new_id(self) -> str:
        """Return an id that looks random, and is the same in every run."""
        return hashlib.sha256(str(next(self._serials)).encode()).hexdigest()

    @contextmanager
    def withholding(self, *events: NriEvent) -> Iterator[list[Call]]:
        """Collect these events instead of sending them. `deliver` sends one late, or twice."""
        calls: list[Call] = []
        before = self._withheld
        self._withheld = before | dict.fromkeys(events, calls)
        try:
            yield calls
        finally:
            self._withheld = before

    def deliver(self, call: Call) -> None:
        with self.port.turn(), suppress(Refused):
            reply = self.port.send(call)
            if call.event is NriEvent.StopContainer:
                self._apply_all(nri.UpdatesResponse.FromString(reply).update)

    def run_sandbox(
        self, message: nri.PodSandbox, qos: Qos, cgroup: str, gvisor: bool = False
    ) -> Sandbox:
        """Start the sandbox that kubelet describes in `message`, below the pod's `cgroup`."""
        message.id = self.new_id()
        scope, cgroups_path = self.cgroups.scope(cgroup, self._prefix, message.id)
        with self.port.turn():
            pid = self.cgroups.start_process(scope)
            self.cgroups.set_shares(scope, MIN_SHARES)
            messages.complete_sandbox(message, cgroup, cgroups_path, pid)
            if self._has_units and not self.profile.whole_parent:
                message.linux.cgroup_parent = cgroup.rpartition("/")[2]
            sandbox = Sandbox(message, qos, cgroup, scope, pid, gvisor)
            self.sandboxes[message.id] = sandbox
            try:
                self._send(NriEvent.RunPodSandbox, sandbox)
            except Refused:
                self._stop_sandbox(sandbox)
                self._remove_sandbox(sandbox)
                raise
        return sandbox

    def update_sandbox(self, sandbox: Sandbox, total: nri.LinuxResources) -> None:
        if self.port.release >= (2, 3):
            with self.port.turn():
                self._send(NriEvent.UpdatePodSandbox, sandbox, resources=total)
                self._notify(NriEvent.PostUpdatePodSandbox, sandbox)

    def stop_sandbox(self, sandbox: Sandbox) -> None:
        with self.port.turn():
            self._stop_sandbox(sandbox)

    def remove_sandbox(self, sandbox: Sandbox) -> None:
        with self.port.turn():
            self._remove_sandbox(sandbox)

    def begin_create(
        self,
        sandbox: Sandbox,
        name: str,
        resources: nri.LinuxResources,
        restarts: int = 0,
        devices: Iterable[Device] = (),
    ) -> Container:
        container_id = self.new_id()
        scope, cgroups_path = self.cgroups.scope(sandbox.cgroup, self._prefix, container_id)
        message = messages.container_message(
            sandbox.message, sandbox.qos, container_id, name, cgroups_path, restarts, devices
        )
        nested = self._has_sub_cgroups and not sandbox.gvisor
        container = Container(message, sandbox, scope, f"{scope}/{SUB_CGROUP}" if nested else scope)
        messages.overlay(container.spec, resources)
        container.spec.hugepage_limits.extend(resources.hugepage_limits)
        with self.port.turn():
            try:
                payload = self._send(NriEvent.CreateContainer, sandbox, container)
                reply = nri.CreateContainerResponse.FromString(payload)
                if any(update.container_id == container_id for update in reply.update):
                    raise Refused("the plugin asked to update the container being created")
                self._apply_all(reply.update)
            except Refused:
                if self.profile.reports_refused:
                    messages.drop_kubelet_annotations(message)
                    self._notify_stop(container)
                    self._notify(NriEvent.RemoveContainer, sandbox, container)
                raise
            messages.overlay(container.spec, reply.adjust.linux.resources)
            container.first_spec.CopyFrom(container.spec)
            mounts = {mount.destination: mount for mount in (*message.mounts, *reply.adjust.mounts)}
            del message.mounts[:]
            message.mounts.extend(mounts.values())
            self.containers[container_id] = container
        return container

    def finish_create(self, container: Container) -> None:
        with self.port.turn():
            container.state, container.message.state = State.CREATED, nri.CONTAINER_CREATED
            self._notify(NriEvent.PostCreateContainer, container.sandbox, container)

    def begin_start(self, container: Container) -> None:
        """Make the container's cgroup. Its program's first instruction comes right after this."""
        with self.port.turn():
            if monitor := self._monitor_cgroup(container):
                self.cgroups.start_process(monitor)
            messages.set_pid(container.message, self._start_process(container))
            self._enforce(container, container.spec)
            container.state = State.STARTING
            try:
                self._send(NriEvent.StartContainer, container.sandbox, container)
            except Refused:
                self._stop(container)
                raise

    def finish_start(self, container: Container) -> None:
        with self.port.turn():
            container.state, container.message.state = State.RUNNING, nri.CONTAINER_RUNNING
            self._notify(NriEvent.PostStartContainer, container.sandbox, container)

    def update(self, container: Container, wanted: nri.LinuxResources, fail: bool = False) -> None:
        """Resize it. With `fail`, runc fails after the plugin has agreed, and no event says so."""
        with self.port.turn():
            payload = self._send(NriEvent.UpdateContainer, container.sandbox, container, wanted)
            updates = nri.UpdatesResponse.FromString(payload).update
            self._apply_all(updates, but=container.id)
            if fail:
                raise Refused("runc update failed")
            own = (each.linux.resources for each in updates if each.container_id == container.id)
            self._change(container, wanted, *own)
            self._notify(NriEvent.PostUpdateContainer, container.sandbox, container)

    def stop(self, container: Container) -> None:
        """End the container's process, if it has not ended yet."""
        with self.port.turn():
            self._stop(container)

    def remove(self, container: Container) -> None:
        with self.port.turn():
            self._stop(container)
            del self.containers[container.id]
            self._notify(NriEvent.RemoveContainer, container.sandbox, container)

    def restart(self) -> None:
        """Go away and come back. CRI-O then has each spec as it was at creation."""
        self.port.close()
        with self.port.turn():
            for container in () if self.profile.keeps_updates else self.containers.values():
                container.spec.CopyFrom(container.first_spec)
        self.port.open()

    def lose_processes(self) -> None:
        """Mark everything as stopped, without an event, as containerd finds it after a boot."""
        with self.port.turn():
            for sandbox in self.sandboxes.values():
                sandbox.ready = False
            for container in self.containers.values():
                container.state, container.message.state = State.EXITED, nri.CONTAINER_STOPPED

    def listing(self) -> tuple[list[nri.PodSandbox], list[nri.Container]]:
        unlisted = (State.CREATING, State.EXITED)
        return (
            [sandbox.message for sandbox in self.sandboxes.values()],
            [each.message for each in self.containers.values() if each.state not in unlisted],
        )

    def apply(self, update: nri.ContainerUpdate) -> None:
        self.updates_of_others += 1
        container = self.containers.get(update.container_id)
        if container and container.state not in (State.CREATING, State.EXITED):
            self._change(container, update.linux.resources)

    def _apply_all(self, updates: Sequence[nri.ContainerUpdate], but: str = "") -> None:
        if len({update.container_id for update in updates}) < len(updates):
            raise Refused("the plugin updated one container twice")
        for update in updates:
            if update.container_id != but:
                self.apply(update)

    def _start_process(self, container: Container) -> int:
        if container.sandbox.gvisor:
            self.cgroups.make_scope(container.cgroup)
            return container.sandbox.pid
        if container.inner_cgroup != container.cgroup:
            return self.cgroups.start_process_below(container.cgroup, container.inner_cgroup)
        return self.cgroups.start_process(container.cgroup)

    def _monitor_cgroup(self, container: Container) -> str:
        prefix = self.profile.monitor_prefix
        return prefix and self.cgroups.scope(container.sandbox.cgroup, prefix, container.id)[0]

    def _change(self, container: Container, *changes: nri.LinuxResources) -> None:
        given = nri.LinuxResources()
        for change in changes:
            messages.overlay(given, change)
        messages.overlay(container.spec, given)
        if container.state is State.RUNNING:
            self._enforce(container, container.spec if self.profile.whole_updates else given)

    def _enforce(self, container: Container, resources: nri.LinuxResources) -> None:
        """Write the resources to the cgroup, as runc and crun do. That undoes direct writes."""
        cpu, whole = resources.cpu, resources is container.spec
        for cgroup in dict.fromkeys((container.cgroup, container.inner_cgroup)):
            for name, value in (("cpuset.cpus", cpu.cpus), ("cpuset.mems", cpu.mems)):
                if value:
                    self.cgroups.write(cgroup, name, value)
            if whole or cpu.quota.value:
                self.cgroups.set_quota(cgroup, cpu.quota.value, cpu.period.value)
            if whole or cpu.shares.value:
                self.cgroups.set_shares(cgroup, cpu.shares.value or MIN_SHARES)
        spec = container.spec.cpu
        properties = {"AllowedCPUs": spec.cpus, "CPUQuota": str(spec.quota.value)}
        self.cgroups.from_runtime[container.cgroup] = properties

    def _stop(self, container: Container) -> None:
        if container.state is not State.EXITED:
            container.state = State.EXITED
            cgroups = container.inner_cgroup, container.cgroup, self._monitor_cgroup(container)
            for cgroup in dict.fromkeys(filter(None, cgroups)):
                self.cgroups.remove(cgroup)
            self._notify_stop(container)
            container.message.state = nri.CONTAINER_STOPPED

    def _stop_sandbox(self, sandbox: Sandbox) -> None:
        sandbox.ready = False
        self.cgroups.remove(sandbox.pause_cgroup)
        self._notify(NriEvent.StopPodSandbox, sandbox)

    def _remove_sandbox(self, sandbox: Sandbox) -> None:
        del self.sandboxes[sandbox.message.id]
        self._notify(NriEvent.RemovePodSandbox, sandbox)

    def _notify_stop(self, container: Container) -> None:
        with suppress(Refused):
            reply = self._send(NriEvent.StopContainer, container.sandbox, container)
            self._apply_all(nri.UpdatesResponse.FromString(reply).update)

    def _notify(
        self, event: NriEvent, sandbox: Sandbox, container: Container | None = None
    ) -> None:
        with suppress(Refused):
            self._send(event, sandbox, container)

    def _send(
        self,
        event: NriEvent,
        sandbox: Sandbox,
        container: Container | None = None,
        resources: nri.LinuxResources | None = None,
    ) -> bytes:
        about = container.message if container else None
        call = Call(
            event, nri.Event(pod=sandbox.message, container=about, linux_resources=resources)
        )
        if event in self._withheld:
            self._withheld[event].append(call)
            return b""
        return self.port.send(call)
