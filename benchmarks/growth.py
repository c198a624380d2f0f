"""How the cost of each interface grows from the usual size to ten times it."""

import json
import resource
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.results import Row, ratio
from benchmarks.rig import MACHINE, Options, Rig, Timings, kubelet_rig
from nri_plugin.allocation.workload import Qos
from nri_plugin.control.client import ask
from nri_plugin.errors import UserError
from nri_plugin.manifests.spec import MAX_CONTAINERS
from nri_plugin.simulation.pod import Pod

USUAL, LARGE = 100, 1000
_LINEAR = 20
"""A linear cost grows at most 10 times, and a quadratic one up to 100 times."""
_REPEATS = 5

_Shape = Callable[[int], list[list[float]]]
"""For a number of containers, the CPUs of each in each pod. The first is exclusive."""


def _by_pods(count: int) -> list[list[float]]:
    return [[1 if number % 10 == 0 else 0.01] for number in range(count)]


def _by_containers(count: int, pods: int = 1) -> list[list[float]]:
    return [[1] + [0.01] * (count // pods - 1)] * pods


def growth(options: Options) -> Iterator[Row]:
    """Each interface with 1,000 Guaranteed pods, or containers in one pod, over that with 100."""
    # A manifest's pod has a limit, so there the same number of containers takes several pods.
    in_manifests = partial(_by_containers, pods=LARGE // MAX_CONTAINERS)
    for by, on_node, planned in (
        ("pods", _by_pods, _by_pods),
        ("containers in a pod", _by_containers, in_manifests),
    ):
        usual, large = (_costs(options, on_node, planned, count) for count in (USUAL, LARGE))
        for interface in usual:
            yield ratio(f"By {by}: {interface}", large[interface], usual[interface], _LINEAR)


def _costs(options: Options, on_node: _Shape, planned: _Shape, count: int) -> dict[str, float]:
    """Return each interface's seconds: a reply's latency, or the CPU time of a client's answer."""
    with kubelet_rig(options) as bench:
        node = bench.node
        node.daemon.kill()
        pods = [bench.run(_named(sizes), Qos.GUARANTEED) for sizes in on_node(count)]
        bench.restart()
        costs = {
            "Synchronize": min(sum(bench.restart()) for _ in range(2)),
            "Synchronize, store lost": min(sum(bench.restart(lose_store=True)) for _ in range(2)),
        }
        bench.ask_pod_resources()
        costs |= _replies(bench, pods[0])
        subject = f"{pods[0].manifest.key}/app-0"
        question = partial(ask, node.run_dir)
        for interface, call in {
            "status": partial(question, "status"),
            "explain": partial(question, "explain", subject=subject),
            "events": partial(question, "events", query={"subject": subject}),
            "keep": partial(question, "keep", subject=subject, cpus=str(pods[0].cpus("app-0"))),
            "metrics": node.http_get,
            "PodResources List": bench.ask_pod_resources,
        }.items():
            costs[interface] = min(cost(bench.cpu_seconds, call) for _ in range(_REPEATS))
        path = node.directory / "pods.json"
        plan = partial(_run, bench, "plan", "--config", node.config_path, path)
        simulate = partial(_run, bench, "simulate", "--machine", MACHINE, path)
        write_manifests(path, [[1]])
        starting = cost(cpu_of_children, simulate)
        write_manifests(path, planned(count))
        costs["plan"] = min(cost(bench.cpu_seconds, plan) for _ in range(2))
        # Its start-up would hide a quadratic cost, and is too unsteady to take off in full.
        costs["simulate"] = cost(cpu_of_children, simulate) - 0.8 * starting
    return costs


def _named(sizes: list[float]) -> dict[str, float]:
    return {f"app-{number}": size for number, size in enumerate(sizes)}


def _replies(bench: Rig, pod: Pod) -> dict[str, float]:
    """Time each event over a new pod's life, and a restart and resizes of containers in `pod`."""
    rounds: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(_REPEATS):
        timings = Timings()
        with bench.timing(timings):
            bench.run(4).delete()
            last = pod.manifest.containers[-1].name
            done = [pod.resize("app-0", cpus=2), pod.resize("app-0", cpus=1)]
            done += [pod.restart("app-0"), pod.restart(last)]
            pod.collect_garbage()
        if not all(done):
            raise UserError(f"the plugin refused a container: {pod.refusals}")
        for event, times in timings.plugin.items():
            rounds[event].append(sum(times) / len(times))
    return {event: median(times) for event, times in rounds.items()}


def cost(clock: Callable[[], float], call: Callable[[], object]) -> float:
    before = clock()
    call()
    return clock() - before


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run(bench: Rig, *arguments: str | Path) -> None:
    """Run a command of the same installation as the daemon's."""
    daemon = bench.node.daemon.command
    if "run" not in daemon:
        raise UserError("--plugin must be an `nri-cpuset run`")
    words = [*daemon[: daemon.index("run")], *arguments, "--json"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"{arguments[0]} failed: {done.stderr}")


def write_manifests(path: Path, pods: list[list[float]]) -> None:
    def manifest(number: int, sizes: list[float]) -> object:
        containers = [
            {"name": name, "resources": {"limits": {"cpu": str(size), "memory": "16Mi"}}}
            for name, size in _named(sizes).items()
        ]
        names = {"name": f"planned-{number}"}
        spec = {"containers": containers}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": names, "spec": spec}

    items = [manifest(number, sizes) for number, sizes in enumerate(pods)]
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
