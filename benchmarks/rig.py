"""A simulated node under load, with the plugin's and the floor's time for each request."""

import itertools
import json
import math
import random
import re
import shlex
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from benchmarks.placement import SIZES
from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.errors import UserError
from nri_plugin.kube.grpc_socket import grpc_address
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.simulation.link import Exchange, Link
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import SimulatedNode, simulated_node
from nri_plugin.simulation.plugin_port import Refused
from nri_plugin.simulation.pod import Pod
from nri_plugin.simulation.systemd import StandInSystemd
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.topology.machine import Machine
from tests.daemon.support import copy_credentials
from tests.kube.cluster import HOW_TO_INSTALL, Cluster, installed, running_cluster

MACHINE = "epyc-genoa-nps1-384"
NRI_LIMIT_MS = 2000
REPLY_LIMIT_MS = NRI_LIMIT_MS / 4
# A slow plugin is to be measured, not dropped.
_PATIENCE_S = 60.0
_CFS_PERIOD_S = 0.1
SANDBOX_S = 0.03
"""A real pod's sandbox takes far longer than this, and its spec arrives meanwhile."""
_FULL_AFTER = 20
"""After this many refusals, another plugin is taken to have filled the node as far as it will."""


@dataclass(frozen=True)
class Options:
    plugin: str | None = None
    """Another plugin's command line, with `{socket}`, `{root}` and `{config}` to be filled in."""
    rounds: int = 1000
    events: int = 30_000
    seconds: int = 12
    refusals: list[str] = field(default_factory=list)
    """Collects what another plugin said each time that it refused a start or a resize."""
    only: tuple[str, ...] = ()

    def runs(self, case: str) -> bool:
        return not self.only or case in self.only


@dataclass
class Timings:
    """Seconds for each request, by event."""

    plugin: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    floor: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class NoSandbox:
    """A pod whose sandbox was refused."""

    manifest: PodManifest
    refusals: dict[str, str]

    def delete(self) -> None:
        """Nothing of it is left on the node."""


def _pause() -> None:
    time.sleep(0.01)


class Rig:
    """Loads a node with pods, and measures its plugin."""

    def __init__(self, node: SimulatedNode, floor: Link, options: Options) -> None:
        self.node = node
        self.exclusive: list[Pod] = []
        self.shared: list[Pod | NoSandbox] = []
        self.kubelet: StandInKubelet | None = None
        self.cluster: Cluster | None = None
        """If there is one, each pod is also made and deleted there."""
        self.sandbox_seconds = 0.0
        self.random = random.Random(1)
        self._floor, self._options = floor, options
        self._names = (f"pod-{number}" for number in itertools.count())

    def run(self, cpus: float | dict[str, float], qos: Qos = Qos.GUARANTEED) -> Pod | NoSandbox:
        name = next(self._names) + (f"-on-{self.cluster.node_name}" if self.cluster else "")
        manifest = make_pod(name, cpus, qos)
        try:
            pod = self.start(manifest)
        except Refused as refusal:
            pod = NoSandbox(manifest, {"sandbox": str(refusal)})
        self.count_refusals(pod)
        return pod

    def count_refusals(self, pod: Pod | NoSandbox) -> None:
        """Note what another plugin has refused. Ours has room for it all, and so fails the run."""
        if pod.refusals and not self._options.plugin:
            raise UserError(f"the plugin refused a pod: {pod.refusals}")
        self._options.refusals.extend(pod.refusals.values())

    def start(self, manifest: PodManifest, devices: Sequence[Device] = ()) -> Pod:
        """Start a pod that the plugin may refuse. Each of its containers gets `devices`."""
        uid = self.cluster.create_pod(manifest, fill_out) if self.cluster else ""
        pod = self.add(manifest, uid, devices)
        if self.sandbox_seconds:
            time.sleep(self.sandbox_seconds)
        pod.start()
        return pod

    def add(self, manifest: PodManifest, uid: str, devices: Sequence[Device] = ()) -> Pod:
        """Admit a pod and start its sandbox."""
        names, node = [each.name for each in manifest.containers], self.node
        if self.kubelet:
            self.kubelet.admit(manifest.namespace, manifest.name, {name: {} for name in names})
        return Pod(node.runtime, manifest, dict.fromkeys(names, devices), node.host.cfs, uid=uid)

    def delete(self, pod: Pod) -> None:
        pod.delete()
        if self.kubelet:
            self.kubelet.remove(pod.manifest.namespace, pod.manifest.name)
        if self.cluster:
            self.cluster.delete_pod(pod.manifest)

    def live_until_published(self) -> None:
        """Run an exclusive pod until the API shows its CPUs, which takes a list of all pods."""
        pod = self.run(2)

        def is_published() -> bool:
            time.sleep(0.02)  # Asking without a pause would keep the server from the daemon.
            return "status.nri-cpuset" in str(self.cluster.get_pod(pod.manifest)["metadata"])

        wait_until(is_published, _PATIENCE_S)
        self.delete(pod)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Add to the config, for the daemon's next start."""
        path = self.node.config_path
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        if "kubeconfig" in settings:
            copy_credentials(self.node, settings["kubeconfig"])

    def restart(self, lose_store: bool = False) -> list[float]:
        """Restart the plugin, and return the seconds that each part of Synchronize took."""
        node, parts = self.node, []

        def note(event: str, exchange: Exchange) -> None:
            if event == "Synchronize":
                parts.append(exchange.seconds)

        node.daemon.kill()
        for path in node.run_dir.glob("state.db*") if lose_store else ():
            path.unlink()
        with self.observing(note):
            node.daemon.start()
        return parts

    def ask_pod_resources(self, method: str = "List", request: bytes = b"") -> None:
        """Make a call on the daemon's PodResources socket, which it opens once gRPC is loaded."""
        ours = self.node.run_dir / "pod-resources/kubelet.sock"
        wait_until(ours.exists)
        with grpc.insecure_channel(grpc_address(ours)) as channel:
            call = channel.unary_unary(f"/v1.PodResourcesLister/{method}")

            def is_answered() -> bool:
                try:
                    call(request, timeout=_PATIENCE_S, wait_for_ready=True)
                except grpc.RpcError as error:
                    # Pods start here so fast that their lookups use up kubelet's rate limit.
                    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                        return False
                    raise UserError(f"PodResources {method} failed: {error.details()}") from None
                return True

            wait_until(is_answered)

    def fill_half(self) -> None:
        refused = 0
        while self._has_room() and refused < _FULL_AFTER:
            refused += not self._add_exclusive()
        if not self.exclusive:
            raise UserError(f"the plugin refused every pod: {self._options.refusals[-1]}")

    def add_burstable(self, containers: int, each_pod: int = 1) -> None:
        sizes = {f"app-{number}": 0.1 for number in range(each_pod)}
        self.shared += [self.run(sizes, Qos.BURSTABLE) for _ in range(containers // each_pod)]

    def populate(self, containers: int) -> None:
        """Fill half of the CPUs, and add Burstable containers up to this number in all."""
        self.fill_half()
        self.add_burstable(containers - len(self.exclusive) - len(self.shared))

    def churn(self) -> None:
        """Random exclusive pods leave until the node is under half full, and one arrives."""
        while not self._has_room():
            self._remove_exclusive()
        # Without a departure, a plugin that is full below half would refuse all that follow.
        if not self._add_exclusive() and len(self.exclusive) > 1:
            self._remove_exclusive()

    @contextmanager
    def observing(self, observer: Callable[[str, Exchange], None]) -> Iterator[None]:
        """Call `observer` after each of the plugin's replies."""
        self.node.port.observers.append(observer)
        try:
            yield
        finally:
            self.node.port.observers.remove(observer)

    def timing(self, timings: Timings) -> AbstractContextManager[None]:
        """Note each reply's time, and at once send the floor the same request."""

        def note(event: str, exchange: Exchange) -> None:
            timings.plugin[event].append(exchange.seconds)
            timings.floor[event].append(self._floor.call(exchange.method, exchange.request).seconds)

        return self.observing(note)

    def churn_for(self, events: int, restarts: int = 0) -> None:
        """Churn until the plugin has had this many events, with so many `restarts` for each pod."""
        sent = 0

        def note(*_: object) -> None:
            nonlocal sent
            sent += 1

        with self.observing(note):
            while sent < events and self.node.port.connected:
                self.churn()
                for pod in self.random.sample(self.shared, restarts):
                    pod.restart(pod.manifest.containers[0].name)
                    pod.collect_garbage()

    def memory_mib(self, kind: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.node.daemon.pid}/status").read_text()
        return int(re.search(rf"{kind}:\s*(\d+)", status)[1]) / 1024

    def cpu_seconds(self) -> float:
        """The plugin's, over all its threads. /proc has it only in ticks of 10 ms."""
        return time.clock_gettime(~self.node.daemon.pid << 3 | 2)  # As clock_getcpuclockid(3).

    def cpu_use(self, seconds: float, work: Callable[[], object] = _pause) -> tuple[float, int]:
        """Return the mean millicores, and the peak over the period on which a quota is enforced."""
        first = last = time.monotonic(), self.cpu_seconds()
        peak = 0.0
        while last[0] - first[0] < seconds:
            while time.monotonic() - last[0] < _CFS_PERIOD_S:
                work()
            now = time.monotonic(), self.cpu_seconds()
            peak, last = max(peak, (now[1] - last[1]) / (now[0] - last[0])), now
        return 1000 * (last[1] - first[1]) / (last[0] - first[0]), math.ceil(1000 * peak)

    def _add_exclusive(self) -> bool:
        pod = self.run(self.random.choice(SIZES))
        if pod.refusals:
            self.delete(pod)
            return False
        self.exclusive.append(pod)
        return True

    def _remove_exclusive(self) -> None:
        self.delete(self.exclusive.pop(self.random.randrange(len(self.exclusive))))

    def _has_room(self) -> bool:
        held = sum(pod.manifest.containers[0].requests.millicpus for pod in self.exclusive)
        return held / 1000 < len(self.node.machine.cpus) / 2


@contextmanager
def rig(options: Options, machine: Machine | str = MACHINE, start: bool = True) -> Iterator[Rig]:
    with simulated_node(machine, start=False) as node, _floor() as floor:
        node.port.request_timeout = _PATIENCE_S
        if options.plugin:
            places = {"socket": node.port.path, "root": node.host.root, "config": node.config_path}
            node.daemon.command = [
                re.sub(r"\{(socket|root|config)\}", lambda match: str(places[match[1]]), word)
                for word in shlex.split(options.plugin)
            ]
        if start:
            node.daemon.start()
        try:
            yield Rig(node, floor, options)
        finally:
            # The runtime fails open, so a dead plugin would look like a fast one.
            if not node.port.connected:
                raise UserError(
                    f"the plugin was lost: {list(node.port.drops)}\n{node.daemon.log[-2000:]}"
                )


@contextmanager
def loaded_rig(options: Options, burstable: int) -> Iterator[Rig]:
    with rig(options) as loaded:
        loaded.add_burstable(burstable)
        loaded.fill_half()
        yield loaded


@contextmanager
def kubelet_rig(
    options: Options, machine: Machine | str = MACHINE, start: bool = True
) -> Iterator[Rig]:
    """Make a rig with kubelet's socket, which makes the daemon load gRPC as on a real node."""
    with (
        rig(options, machine, start=False) as bench,
        StandInKubelet(bench.node.host.root / "var/lib/kubelet") as bench.kubelet,
    ):
        bench.kubelet.offer({"example.com/gpu": [0, 1]})
        if start:
            bench.node.daemon.start()
            bench.ask_pod_resources()
        yield bench


@contextmanager
def installed_rig(
    options: Options, cluster: Cluster, machine: Machine | str = MACHINE
) -> Iterator[Rig]:
    """Make a rig as `install` sets a node up: with gRPC, the API, systemd and `slices`.

    The daemon is yet to be started.
    """
    cluster.add_node()
    with kubelet_rig(options, machine, start=False) as bench:
        StandInSystemd(bench.node.host).listen()
        bench.cluster = cluster
        bench.configure({"hostIsolation": "slices", **cluster.settings()})
        yield bench


@contextmanager
def api_server() -> Iterator[Cluster]:
    if not installed():
        raise UserError(f"it {HOW_TO_INSTALL}")
    with running_cluster() as cluster:
        yield cluster


def fill_out(body: dict) -> None:
    """Bring a pod to about 15 kB of JSON, with the server's record of who manages each field."""
    spec, container = body["spec"], body["spec"]["containers"][0]
    body["metadata"]["labels"] = {f"example.com/label-{n}": "some-value" for n in range(10)}
    spec["volumes"] = [{"name": f"volume-{n}", "secret": {"secretName": "it"}} for n in range(8)]
    container["volumeMounts"] = [{"name": f"volume-{n}", "mountPath": f"/{n}"} for n in range(8)]
    container["env"] = [{"name": f"SETTING_{n}", "value": "x" * 60} for n in range(40)]
    container["readinessProbe"] = container["livenessProbe"] = {"httpGet": {"port": 8080}}
    body["metadata"]["annotations"]["example.com/applied"] = json.dumps(container)[:3000]


@contextmanager
def _floor() -> Iterator[Link]:
    ours, theirs = socket.socketpair()
    script = Path(__file__).with_name("floor.py")
    with theirs:
        process = subprocess.Popen([sys.executable, "-I", str(script)], stdin=theirs)
    with process, closing(Link(ours, _PATIENCE_S)) as link:
        link.call("StateChange", b"")  # Waits for it to start.
        yield link
