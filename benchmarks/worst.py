"""The worst pods that Kubernetes' own limits allow, 250 at a time, against the unit's limits."""

import re
import string
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from unittest.mock import patch

from benchmarks.results import Row
from benchmarks.rig import NRI_LIMIT_MS, REPLY_LIMIT_MS, Options, Rig, kubelet_rig
from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.control.client import ask
from nri_plugin.daemon.selfcheck import INTERVAL_S
from nri_plugin.errors import UserError
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.manifests.spec import MAX_ANNOTATION_BYTES
from nri_plugin.nri.annotations import encode_all
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.protos import nri_unread_pb2 as unread
from nri_plugin.simulation.files import write_files
from nri_plugin.simulation.link import Exchange, Link
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.plugin_port import Call
from nri_plugin.simulation.pod import Pod

PODS = 250
_IDLE_PERCENT = 5
_UNIT = Path(__file__).parents[1] / "systemd/nri-cpuset.service"
_NAMESPACE = "n" * 63
"""The worst pods are in this namespace, and those that they must not harm are not."""


class _Trial:
    """A node that is being filled with one kind of pod, and the worst that has been seen of it."""

    def __init__(self, bench: Rig) -> None:
        self.bench, self.node = bench, bench.node
        self.pods: list[Pod] = []
        self.slowest = 0.0, ""
        self.longest_series = self.peak_mib = 0.0
        self.environment = b""
        """Merged into every worst container's messages as they are sent, and so stored once."""
        self._annotations = self._placeholder = b""
        self.node.port.observers.append(self._note)

    def annotate(self, annotations: Mapping[str, str]) -> None:
        """Give every worst pod these annotations.

        A map of many keys is slow to copy, and large. So the stand-in handles one string of the
        same encoded size, for which the annotations are put in on the wire.
        """
        self._annotations = nri.PodSandbox(annotations=encode_all(annotations)).SerializeToString()
        size = len(self._annotations)
        fillers = (unread.PodSandbox(ips=["?" * (size - header)]) for header in range(2, 6))
        self._placeholder = next(
            each.SerializeToString() for each in fillers if each.ByteSize() == size
        )

    def manifest(
        self, sizes: list[float], qos: Qos, annotations: Mapping[str, str] | None = None
    ) -> PodManifest:
        """Make the next pod, with the longest names that Kubernetes allows."""
        containers = {f"{number:c>63}": size for number, size in enumerate(sizes)}
        pod = make_pod(f"{len(self.pods):p>253}", containers, qos, annotations=annotations)
        return replace(pod, namespace=_NAMESPACE)

    def start(
        self, sizes: list[float], qos: Qos, annotations: Mapping[str, str] | None = None
    ) -> Pod:
        self.pods.append(self.bench.start(self.manifest(sizes, qos, annotations)))
        return self.pods[-1]

    def fill(self, total: int, qos: Qos) -> None:
        while len(self.pods) < total:
            self.start([0.1], qos)

    @contextmanager
    def outage(self) -> Iterator[None]:
        """Run the block while the daemon is away, so that nothing in it is refused."""
        self.note_memory()
        self.node.daemon.kill()
        yield
        self.longest_series = max(self.longest_series, sum(self.bench.restart()))

    def note_memory(self) -> None:
        self.peak_mib = max(self.peak_mib, self.bench.memory_mib("VmHWM"))

    @contextmanager
    def sending_payloads(self) -> Iterator[None]:
        port, runtime = self.node.port, self.node.runtime
        send, listing, call_plugin = port.send, runtime.listing, Link.call

        def send_padded(call: Call) -> bytes:
            if self.node.daemon.running and call.message.pod.namespace == _NAMESPACE:
                call.message.pod.MergeFromString(self._placeholder)
                if call.message.HasField("container"):
                    call.message.container.MergeFromString(self.environment)
            return send(call)

        def list_padded() -> tuple[Iterator[nri.PodSandbox], Iterator[nri.Container]]:
            pods, containers = listing()
            return (
                (each.FromString(each.SerializeToString() + self._placeholder) for each in pods),
                (
                    each.FromString(each.SerializeToString() + self.environment)
                    for each in containers
                ),
            )

        def call_annotated(link: Link, method: str, request: bytes) -> Exchange:
            if self._placeholder:
                request = request.replace(self._placeholder, self._annotations)
            return call_plugin(link, method, request)

        with (
            patch.object(port, "send", send_padded),
            patch.object(runtime, "listing", list_padded),
            patch.object(Link, "call", call_annotated),
        ):
            yield

    def _note(self, event: str, exchange: Exchange) -> None:
        self.slowest = max(self.slowest, (exchange.seconds, event))


def _many_keys(trial: _Trial) -> None:
    """15,000 misspelt annotations in each pod. Two pods have 100 containers each."""
    keys = {f"nri-cpuset/x.{number:x}": "" for number in range(15_000)}
    trial.annotate(keys | {"nri-cpuset/x": ""})
    _half_refused(trial, running=[100, 100], refused=[])


def _short_keys(trial: _Trial) -> None:
    """The most annotations that a pod can have: 87,381 keys of three characters, none ours."""
    keys = map("".join, product(string.ascii_letters, repeat=3))
    trial.annotate(dict.fromkeys(islice(keys, MAX_ANNOTATION_BYTES // 3), ""))
    with trial.outage():
        trial.fill(PODS - 10, Qos.GUARANTEED)
    trial.fill(PODS, Qos.GUARANTEED)


def _large_values(trial: _Trial) -> None:
    """One bad annotation of 256 KiB, and 0.9 MB of environment. One pod has 36 containers."""
    key = "nri-cpuset/exclusive"
    annotations = {key: "x" * (MAX_ANNOTATION_BYTES - len(key))}
    environment = [f"VARIABLE_{number}={'x' * 100_000}" for number in range(9)]
    trial.annotate(annotations)
    trial.environment = unread.Container(env=environment).SerializeToString()
    _half_refused(trial, running=[], refused=[36])


def _long_complaints(trial: _Trial) -> None:
    """As many mistakes as are reported one by one, in pods of 10 containers and two of 1,000."""
    names = ["exclusive", "topology-policy", "cpu-options", "scale-down-delay"]
    names += [f"{number:x>63}" for number in range(8)]
    annotations = {f"nri-cpuset/{name}": "\x01" * 500 for name in names}
    trial.annotate(annotations)
    _half_refused(trial, running=[1000] + [10] * 50, refused=[1000] + [10] * 50)


def _half_refused(trial: _Trial, running: list[int], refused: list[int]) -> None:
    """Start half of the pods in an outage, and half to be refused. The lists size the first."""
    with trial.outage():
        for containers in running:
            trial.start([0.1] * containers, Qos.BEST_EFFORT)
        trial.fill(PODS // 2, Qos.GUARANTEED)
    for containers in refused:
        trial.start([0.1] * containers, Qos.BEST_EFFORT)
    trial.fill(PODS, Qos.GUARANTEED)
    if not all(pod.refusals for pod in trial.pods[PODS // 2 :]):
        raise UserError("the plugin has accepted a bad annotation")


def _many_devices(trial: _Trial) -> None:
    """An exclusive container with 1,000 device nodes in each pod, no two lists alike."""
    devices = [Device("c", 240, minor, f"/dev/device{minor}") for minor in range(1000 + PODS)]
    annotations = {"nri-cpuset/topology-policy": "best-effort"}
    for first in range(PODS):
        manifest = trial.manifest([1], Qos.GUARANTEED, annotations)
        trial.pods.append(trial.bench.start(manifest, devices[first : first + 1000]))
    if refused := [pod.refusals for pod in trial.pods if pod.refusals]:
        raise UserError(f"the plugin refused a pod: {refused[0]}")


def _many_containers(trial: _Trial) -> None:
    """One pod with an exclusive container and 1,000 shared ones."""
    trial.start([2] + [0.01] * 1000, Qos.GUARANTEED)
    trial.fill(PODS, Qos.GUARANTEED)


def _many_threads(trial: _Trial) -> None:
    """28 containers with 10,000 threads shrink in an outage, to a size that splits a core."""
    node, threads = trial.node, range(100_000, 110_000)
    annotations = {"nri-cpuset/cpu-options": "full-pcpus-only"}
    pods = [trial.start([6], Qos.GUARANTEED, annotations) for _ in range(29)]
    trial.fill(PODS, Qos.BURSTABLE)
    # They all list the same threads, which cost the daemon as much to read as their own would.
    for thread in threads:
        write_files(node.host.root / f"proc/{thread}", status="Cpus_allowed_list:\t0-383")
    for pod in pods:
        ((name, container),) = pod.containers.items()
        node.cgroups.write(container.cgroup, "cgroup.threads", "\n".join(map(str, threads)))
    pods.pop().resize(name, cpus=4)
    with trial.outage():
        for pod in pods:
            pod.resize(name, cpus=3)
    if any(len(pod.cpus(name)) != 2 for pod in pods):
        raise UserError("the containers have not shrunk to a whole core")


CASES: dict[str, Callable[[_Trial], None]] = {
    "Many keys": _many_keys,
    "Short keys": _short_keys,
    "Large values": _large_values,
    "Long complaints": _long_complaints,
    "Many devices": _many_devices,
    "Many containers": _many_containers,
    "Many threads": _many_threads,
}


def worst(options: Options) -> Iterator[Row]:
    """250 of the worst pods, with gRPC loaded: their start, a restart, and their neighbours."""
    for name, fill in CASES.items():
        try:
            yield from _measure(options, name, fill)
        except (UserError, OSError) as error:  # The other cases are still worth knowing.
            yield Row(f"{name}: failures", 1, "", 0, str(error))


def _measure(options: Options, name: str, fill: Callable[[_Trial], None]) -> Iterator[Row]:
    limit_mib = int(re.search(r"^MemoryMax=(\d+)M$", _UNIT.read_text(), re.MULTILINE)[1])
    with kubelet_rig(options) as bench:
        trial = _Trial(bench)
        with trial.sending_payloads():
            fill(trial)
            _live_beside_clients(trial)
            idle = _idle_percent(bench)
            with trial.outage():
                pass
            _live_beside_clients(trial)
        trial.note_memory()
    seconds, event = trial.slowest
    yield Row(f"{name}: slowest reply", seconds * 1000, " ms", REPLY_LIMIT_MS, event)
    series = trial.longest_series * 1000
    yield Row(f"{name}: all parts of a Synchronize", series, " ms", NRI_LIMIT_MS)
    yield Row(f"{name}: peak memory", trial.peak_mib, " MiB", limit_mib)
    yield Row(f"{name}: idle share of one CPU", idle, "%", _IDLE_PERCENT)


def _live_beside_clients(trial: _Trial) -> None:
    """Start, resize and delete ordinary pods for as long as clients take to ask about the worst."""
    bench, node, first = trial.bench, trial.node, trial.pods[0].manifest

    def ask_everything() -> None:
        bench.ask_pod_resources()
        ask(node.run_dir, "status")
        ask(node.run_dir, "events", query={})
        ask(node.run_dir, "explain", subject=f"{first.key}/{first.containers[0].name}")
        node.http_get()

    with ThreadPoolExecutor(1) as clients:
        asking = clients.submit(ask_everything)
        while True:
            pod = bench.run(4)
            if not (pod.resize(cpus=2) and len(pod.cpus()) == 2):
                raise UserError(f"an ordinary pod did not get its CPUs: {pod.refusals}")
            pod.delete()
            if asking.done():
                return asking.result()


def _idle_percent(bench: Rig) -> float:
    """Measure the daemon's share of a CPU over one period of its self-check."""
    time.sleep(0.3)  # It is still writing the history.
    began, used = time.monotonic(), bench.cpu_seconds()
    time.sleep(INTERVAL_S)
    return 100 * (bench.cpu_seconds() - used) / (time.monotonic() - began)
