"""What each command and each API costs, on a small node and on a large one."""

import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.growth import cost, cpu_of_children, write_manifests
from benchmarks.results import Row, duration
from benchmarks.rig import MACHINE, Options, Rig, api_server, installed_rig
from nri_plugin.errors import UserError
from nri_plugin.protos.podresources_pb2 import GetPodResourcesRequest
from nri_plugin.simulation.node import COMMAND
from tests.kube.cluster import Cluster, pod_path
from tests.noise.support import table, thread_files
from tests.trees import write_tree

_SMALL, _LARGE = ("small-2s-12", 10), (MACHINE, 500)
_REPEATS = 2
_CHANGES = 20
_CHECKS_FAIL = ("doctor", "install")
"""The stand-in has no containerd or kubelet for them to find."""


def interfaces(options: Options) -> Iterator[Row]:
    """CPU time on 384 CPUs with 500 pods, as a new install runs; and on 12 with 10 pods."""
    with api_server() as cluster:
        cluster.allow_topology()
        small, large = (_costs(options, cluster, *size) for size in (_SMALL, _LARGE))
    for what, seconds in large.items():
        yield Row(what, seconds * 1000, " ms", None, f"small: {duration(small[what])}")


def _costs(options: Options, cluster: Cluster, machine: str, pods: int) -> dict[str, float]:
    with installed_rig(options, cluster, machine) as bench:
        bench.configure({"publishTopology": True})
        bench.node.daemon.start()
        bench.exclusive += [bench.run(2) for _ in range(pods // 10)]
        bench.add_burstable(pods - len(bench.exclusive))
        _give_noise(bench, pods)

        def both() -> float:
            return bench.cpu_seconds() + cpu_of_children()

        costs = {
            f"nri-cpuset {name}, with the daemon's share": _least(both, partial(_run, name, *words))
            for name, words in _commands(bench, cluster, machine, pods).items()
        }
        costs |= {name: _least(bench.cpu_seconds, call) for name, call in _calls(bench).items()}
        return costs | _api_client(bench, cluster)


def _give_noise(bench: Rig, pods: int) -> None:
    """Write what `noise` reads: four interrupts and four of the host's threads for each pod."""
    online = bench.node.machine.online
    interrupts = {str(number): ({0: number}, "PCI-MSI") for number in range(4 * pods)}
    files = {"proc/interrupts": table(online, interrupts), "proc/softirqs": table(online, {})}
    for pid in range(900_000, 900_000 + 4 * pods):
        files |= thread_files(pid, "worker", online, "system.slice/worker.service")
    write_tree(bench.node.host.root, files)


def _commands(bench: Rig, cluster: Cluster, machine: str, pods: int) -> dict[str, list[object]]:
    pod, manifests = bench.exclusive[0], bench.node.directory / "pods.json"
    subject, config = f"{pod.manifest.key}/app", ["--config", bench.node.config_path]
    write_manifests(manifests, [[1]] * (pods // 10))
    return {
        "topology": config,
        "status": config,
        "events": config,
        "explain": [*config, subject],
        "noise": [*config, "--seconds=1", subject],
        "keep": [*config, subject, pod.cpus().lowest],
        "plan": [*config, manifests],
        "simulate": ["--machine", machine, manifests],
        "nodes": ["--kubeconfig", cluster.admin_kubeconfig],
        "doctor": config,
        "install": [*config, "--dry-run"],
        "uninstall": [*config, "--dry-run", "--force"],
    }


def _calls(bench: Rig) -> dict[str, Callable[[], object]]:
    pod = bench.exclusive[0].manifest
    one = GetPodResourcesRequest(pod_namespace=pod.namespace, pod_name=pod.name)
    ask = bench.ask_pod_resources
    return {
        "GET /metrics": bench.node.http_get,
        "PodResources List": ask,
        "PodResources Get": partial(ask, "Get", one.SerializeToString()),
        "PodResources GetAllocatableResources": partial(ask, "GetAllocatableResources"),
    }


def _api_client(bench: Rig, cluster: Cluster) -> dict[str, float]:
    def change_pods() -> None:
        for number in range(_CHANGES):
            labels = {"metadata": {"labels": {"changed": str(time.monotonic_ns())}}}
            cluster.call(
                "PATCH", pod_path(bench.shared[number % len(bench.shared)].manifest), labels
            )

    costs = {
        "API client: a change to a pod": _least(bench.cpu_seconds, change_pods) / _CHANGES,
        "API client: an exclusive pod's life, with NRI": _least(
            bench.cpu_seconds, bench.live_until_published
        ),
    }
    bench.node.daemon.restart()
    registered = bench.cpu_seconds()
    bench.live_until_published()
    return costs | {"API client: loading it, and listing": bench.cpu_seconds() - registered}


def _least(clock: Callable[[], float], call: Callable[[], object]) -> float:
    return min(cost(clock, call) for _ in range(_REPEATS))


def _run(command: str, *arguments: object) -> None:
    words = [*COMMAND, command, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if "Traceback" in done.stderr or (done.returncode and command not in _CHECKS_FAIL):
        raise UserError(f"{command} failed: {done.stderr}")
