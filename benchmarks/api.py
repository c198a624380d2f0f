"""What the Kubernetes API costs, against a real server."""

import itertools
import time
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import median

from benchmarks.latency import CREATE
from benchmarks.placement import SIZES
from benchmarks.results import Row, ratio
from benchmarks.rig import SANDBOX_S, Options, Rig, Timings, api_server, fill_out, kubelet_rig
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from tests.daemon.support import metric
from tests.kube.cluster import Cluster

PODS = 250
_EXCLUSIVE = 20
_QUIET_S = 2.0
_KINDS = {
    "one container": make_pod,
    "with a sidecar": lambda name, cpus: make_pod(name, cpus, sidecars={"proxy": 0.5}),
    "four containers": lambda name, cpus: make_pod(
        name, {"app": cpus, "helper": 2}, init={"setup": 1}, sidecars={"proxy": 0.5}
    ),
}


def api(options: Options) -> Iterator[Row]:
    """With 250 pods of a real size, gRPC, and kubelet's credentials for a real API server."""
    with api_server() as cluster, kubelet_rig(options) as plain, kubelet_rig(options) as linked:
        cluster.add_node()
        linked.configure(cluster.settings())
        linked.node.daemon.restart()
        yield from _compare(options, cluster, plain, linked)


def _compare(options: Options, cluster: Cluster, plain: Rig, linked: Rig) -> Iterator[Row]:
    sizes = itertools.cycle(SIZES)
    for number in range(PODS):
        size = (next(sizes),) if number < _EXCLUSIVE else (0.1, Qos.BURSTABLE)
        manifest = make_pod(f"pod-{number}", *size)
        uid = cluster.create_pod(manifest, fill_out)
        for bench in (plain, linked):
            _start(bench.add(manifest, uid))
    late = metric(linked.node, "api_late_pods_total")
    time_pods = partial(_time_pods, cluster, plain, linked)
    rounds = range(max(options.rounds // 20, 1))
    timed = {
        kind: time_pods(make(f"timed-{number}", next(sizes)) for number in rounds)
        for kind, make in _KINDS.items()
    }
    if metric(linked.node, "api_failing") or metric(linked.node, "api_late_pods_total") > late:
        raise UserError(f"the specs were not cached:\n{linked.node.daemon.log[-2000:]}")
    for kind, sides in timed.items():
        totals = (median(map(sum, pods)) for pods in sides)
        yield ratio(f"CreateContainer with / without the API: {kind}", *totals, 1.3)
        if len(sides[0][0]) > 1:
            firsts = (median(replies[0] for replies in pods) for pods in sides)
            yield ratio("  its first reply alone, which plans the pod", *firsts, None)
    yield Row("Writes to the API in a pod's life, with a resize", _writes(cluster, linked), "", 5)


def _time_pods(
    cluster: Cluster, plain: Rig, linked: Rig, manifests: Iterable[PodManifest]
) -> tuple[list[list[float]], list[list[float]]]:
    """Return the seconds of each pod's CreateContainer replies, with the API and without."""
    cached, without = [], []
    turns = [(plain, without), (linked, cached)]
    for manifest in manifests:
        uid = cluster.create_pod(manifest, fill_out)
        turns.reverse()  # Whoever goes first competes with the server's work on the new pod.
        for bench, pods in turns:
            pod, timings = bench.add(manifest, uid), Timings()
            time.sleep(SANDBOX_S)
            with bench.timing(timings):
                _start(pod)
            pods.append(timings.plugin[CREATE])
            time.sleep(SANDBOX_S)  # What follows a reply must not fall into the other's turn.
            pod.delete()
        cluster.delete_pod(manifest)
    return cached, without


def _writes(cluster: Cluster, bench: Rig) -> int:
    """Count the writes for one pod that starts, is resized and is deleted."""
    before = settled_writes(cluster)
    manifest = make_pod("counted", 2)
    pod = bench.add(manifest, cluster.create_pod(manifest, fill_out))
    for step in (partial(_start, pod), partial(pod.resize, cpus=4), pod.delete):
        step()
        settled_writes(cluster)
    cluster.delete_pod(manifest)
    return settled_writes(cluster) - before


def settled_writes(cluster: Cluster) -> int:
    before = -1
    while before < (count := len(cluster.writes())):
        before = count
        time.sleep(_QUIET_S)
    return count


def _start(pod: Pod) -> None:
    pod.start()
    if pod.refusals:
        raise UserError(f"the plugin refused a pod: {pod.refusals}")
