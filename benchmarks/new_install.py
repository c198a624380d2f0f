"""The daemon as a new install runs it: with the API, gRPC, systemd and `hostIsolation: slices`."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks import quiet
from benchmarks.api import settled_writes
from benchmarks.latency import CREATE
from benchmarks.resources import growth_row, idle_rows
from benchmarks.results import Row, p99, ratio
from benchmarks.rig import SANDBOX_S, Options, Rig, Timings, api_server, installed_rig
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.simulation.irqbalance import StandInIrqbalance
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.topology.cpuset import CpuSet
from tests.daemon.support import metric

_PODS, _IN_POOL, _BURSTABLE = 250, 20, 500
_RESIDENT_MIB = 70
_RESTARTS = 20


def installed(options: Options) -> Iterator[Row]:
    """With the API, gRPC and `slices` on, on 384 CPUs of which half are held."""
    with api_server() as cluster, installed_rig(options, cluster) as bench:
        bench.node.daemon.start()
        _populate(bench)
        yield from idle_rows(bench, options, f"Idle with {_PODS} pods")
        yield _resident(bench, f"with {_PODS} pods of a real size")
        burstable = sum(pod.manifest.qos is Qos.BURSTABLE for pod in bench.shared)
        bench.add_burstable(_BURSTABLE - burstable)
        yield from _creations(bench, options.rounds // 3 + 1)
        # A new pod takes the API server long, so most events are of containers that restart.
        yield growth_row(bench, options.events, _RESTARTS)
        yield _resident(bench, f"with {_BURSTABLE} Burstable pods, after those events")


def everything(options: Options) -> Iterator[Row]:
    """The same with `publishTopology` and a quiet pod too: what sizes the unit and the chart."""
    with (
        api_server() as cluster,
        installed_rig(options, cluster) as bench,
        StandInIrqbalance(bench.node.host.root),
    ):
        cluster.allow_topology()
        quiet.equip(bench)
        bench.configure({"publishTopology": True})
        bench.node.daemon.start()
        bench.ask_pod_resources()
        pod = bench.start(quiet.quiet_manifest())
        wait_until(lambda: quiet.is_quiet(bench, pod), 60)
        _populate(bench)
        wait_until(lambda: cluster.http.get(f"{TOPOLOGIES}/{cluster.node_name}").is_success, 60)
        yield from idle_rows(bench, options, "Idle", target=None)
        yield _resident(bench, "with everything on")
        mean, peak = bench.cpu_use(options.seconds / 2, bench.churn)
        yield Row("Pods coming and going: mean CPU", mean, "m")
        yield Row("Pods coming and going: busiest 100 ms", peak, "m")
        yield _resident(bench, "after that")
        bench.node.daemon.kill()
        bench.node.daemon.start(wait=False)
        yield Row("Starting: busiest 100 ms", bench.cpu_use(3)[1], "m")
        wait_until(lambda: bench.node.port.connected, 60)
        bench.live_until_published()
        yield _resident(bench, "after a restart")


def _populate(bench: Rig) -> None:
    bench.ask_pod_resources()
    bench.shared += [bench.run(0.5) for _ in range(_IN_POOL)]
    bench.populate(_PODS)
    bench.live_until_published()
    settled_writes(bench.cluster)


def _resident(bench: Rig, when: str) -> Row:
    """Measure once the daemon has served the clients that every node has."""
    bench.ask_pod_resources()
    _require_in_force(bench)
    peak = f"peak {bench.memory_mib('VmHWM'):.1f} MiB"
    return Row(f"Resident memory {when}", bench.memory_mib(), " MiB", _RESIDENT_MIB, peak)


def _creations(bench: Rig, rounds: int) -> Iterator[Row]:
    timings, late = Timings(), metric(bench.node, "api_late_pods_total")
    bench.sandbox_seconds = SANDBOX_S
    with bench.timing(timings):
        for _ in range(rounds):
            bench.churn()
            time.sleep(SANDBOX_S)  # It writes the pod's status and its event.
    bench.sandbox_seconds = 0
    if metric(bench.node, "api_late_pods_total") > late:
        raise UserError("some pods' specs came after their containers")
    ours, floor = timings.plugin[CREATE], timings.floor[CREATE]
    what = f"CreateContainer with {_BURSTABLE} Burstable: median / floor"
    yield ratio(what, median(ours), median(floor), 6)
    yield ratio("CreateContainer: 99th percentile / median", p99(ours), median(ours), 3)
    yield ratio("The floor's own 99th percentile / median", p99(floor), median(floor), None)


def _require_in_force(bench: Rig) -> None:
    node, taken = bench.node, CpuSet.union(pod.cpus() for pod in bench.exclusive)
    if metric(node, "api_failing") or node.cgroups.effective_cpus("system.slice") & taken:
        raise UserError(f"the API or `slices` is not in force:\n{node.daemon.log[-2000:]}")
