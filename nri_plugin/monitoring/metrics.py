"""The Prometheus metrics that are read from a snapshot at each scrape."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from nri_plugin import __version__
from nri_plugin.allocation.annotations import OF_HOST
from nri_plugin.allocation.conditions import Condition, ConditionType
from nri_plugin.allocation.events import ContainerRef
from nri_plugin.config.schema import HostIsolation, WhileAway
from nri_plugin.enforcement.health import UNPROTECTED
from nri_plugin.engine.health import ApiHealth
from nri_plugin.engine.snapshot import Snapshot
from nri_plugin.monitoring.counters import NAMESPACE
from nri_plugin.monitoring.history import History
from nri_plugin.monitoring.limits import MAX_TROUBLED, fair_selection
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.wording import printable

GAUGES = {
    "exclusive_cpus": "CPUs that containers have to themselves.",
    "free_cpus": "CPUs that an exclusive container could get, held ones included.",
    "shared_cpus": "CPUs in the shared pool.",
    "reserved_cpus": "CPUs that are never exclusive.",
    "held_cpus": "CPUs set aside for containers that have stopped or are yet to start.",
    "largest_free_block_cpus": "The most free CPUs within one core, L3, NUMA node or socket.",
    "shared_requested_cpus": "The CPU requests of the containers in the shared pool.",
    "containers": "Live containers.",
    "degraded_containers": "Containers that run, but not as promised.",
    "managed_interrupt_containers": "Containers that only managed interrupts make degraded.",
    "unmet_annotations": "Containers for which the host does not do what an annotation asks.",
    "container_cpuset_info": "The CPUs and memory nodes of each exclusive container.",
    "container_refused_seconds": "How long a container's creation or resize has been refused.",
    "overlapping_cpus": "Exclusive CPUs that another container could use, at the last self-check.",
    "last_self_check_timestamp_seconds": "When the last self-check ended, or 0.",
    "host_isolation": "1 for the level that keeps host processes off exclusive CPUs.",
    "host_lent_cpus": "Exclusive CPUs on which host daemons stay, so as not to starve.",
    "while_away": "1 for what a new Guaranteed pod would do if the daemon were away.",
    "connected": "1 if registered with the runtime and synchronized.",
    "standby": "1 while kubelet's static policy is in charge.",
    "store_failing": "1 if the state store cannot be written.",
    "history_failing": "1 if the event history cannot be written.",
    "config_rejected": "1 if the last reload failed, and the config before it is in force.",
    "api_failing": "1 if the Kubernetes API cannot be reached, or refuses us.",
    "topology_published": "1 if the node's NodeResourceTopology is ours and can be written.",
    "build_info": "The versions of the daemon, Python and the runtime.",
}

_LONGEST_NAME = 253  # Kubernetes allows no more.
_NAMES = ("namespace", "pod", "container")


class SnapshotCollector(Collector):
    """Takes one snapshot for each scrape, so that all its values are of the same moment."""

    def __init__(self, take_snapshot: Callable[[], Snapshot], history: History) -> None:
        self._take_snapshot, self._history = take_snapshot, history

    def collect(self) -> Iterator[Metric]:
        snapshot = self._take_snapshot()
        yield from _daemon(snapshot)
        yield _gauge("history_failing", self._history.failing)
        yield from _api(snapshot.health.api or ApiHealth())
        yield from _pools(snapshot)
        yield from _containers(snapshot)


def _daemon(snapshot: Snapshot) -> Iterator[Metric]:
    health = snapshot.health
    yield CounterMetricFamily(
        f"{NAMESPACE}_connections",
        "Times that the daemon has synchronized with the runtime.",
        health.connections,
    )
    yield _gauge("connected", snapshot.mode.connected)
    yield _gauge("standby", snapshot.mode.standby)
    yield _gauge("overlapping_cpus", health.overlapping_cpus)
    yield _gauge("last_self_check_timestamp_seconds", health.last_check)
    yield _gauge("store_failing", snapshot.store_failing)
    yield _gauge("config_rejected", health.config_rejected)
    levels = [each for each in HostIsolation if each is not HostIsolation.AUTO]
    yield _by("host_isolation", "level", {each: each is snapshot.isolation for each in levels})
    yield _gauge("host_lent_cpus", len(CpuSet.parse(health.host.lent_cpus)))
    ways = (UNPROTECTED, *WhileAway)
    yield _by("while_away", "protection", {each: each == health.host.while_away for each in ways})
    build = __version__, platform.python_version(), _label(health.runtime)
    yield _series("build_info", ("version", "python", "runtime"), {build: 1})


def _api(health: ApiHealth) -> Iterator[Metric]:
    yield _gauge("api_failing", bool(health.troubles))
    yield CounterMetricFamily(
        f"{NAMESPACE}_api_failures", "Failed attempts to use the Kubernetes API.", health.failures
    )
    yield CounterMetricFamily(
        f"{NAMESPACE}_api_late_pods", "Pods whose spec was not there in time.", health.late_pods
    )
    yield _gauge("topology_published", health.topology_published)
    yield CounterMetricFamily(
        f"{NAMESPACE}_topology_writes",
        "Writes of the NodeResourceTopology.",
        health.topology_writes,
    )
    yield CounterMetricFamily(
        f"{NAMESPACE}_evicted_pods", "Pods deleted for evictRefusedAfter.", health.evicted_pods
    )


def _pools(snapshot: Snapshot) -> Iterator[Metric]:
    yield _gauge("shared_cpus", len(snapshot.pool))
    yield _gauge("reserved_cpus", len(snapshot.rules.reserved))
    yield _gauge("held_cpus", len(snapshot.held))
    nodes = snapshot.rules.machine.cpus_by_node.items()
    for name, cpus in (("exclusive_cpus", snapshot.taken), ("free_cpus", snapshot.free)):
        yield _by(name, "numa_node", {str(node): len(cpus & own) for node, own in nodes})
    yield _by("largest_free_block_cpus", "level", snapshot.largest_free_blocks)


def _containers(snapshot: Snapshot) -> Iterator[Metric]:
    containers, shared = snapshot.containers, snapshot.shared
    yield _gauge("degraded_containers", sum(bool(each.conditions) for each in containers))
    yield from _unmet([each.conditions for each in containers if each.conditions])
    yield _gauge("shared_requested_cpus", sum(each.millicpus for each in shared) / 1000)
    counts = {"exclusive": len(containers) - len(shared), "shared": len(shared)}
    yield _by("containers", "pool", counts)
    # A pod and its replacement can share a name. As keys, they make one series and not two.
    cpusets = {
        (*_names(each.ref), str(each.grant.active), str(each.grant.mems)): 1
        for each in containers
        if each.grant.cpus
    }
    yield _series("container_cpuset_info", (*_NAMES, "cpus", "mems"), cpusets)
    ages = {
        (*_names(each.ref), each.operation, each.obstacle.reason): snapshot.age(each)
        for each in reversed(fair_selection(snapshot.refusals, MAX_TROUBLED))
    }
    yield _series("container_refused_seconds", (*_NAMES, "operation", "reason"), ages)


def _unmet(degraded: list[tuple[Condition, ...]]) -> Iterator[Metric]:
    types = [{each.type for each in own} for own in degraded]
    yield _gauge("managed_interrupt_containers", types.count({ConditionType.MANAGED_INTERRUPTS}))
    names = Counter(name for own in degraded for name in {each.annotation for each in own})
    yield _by("unmet_annotations", "annotation", {name: names[name] for name in OF_HOST})


def _gauge(name: str, value: float) -> Metric:
    return GaugeMetricFamily(f"{NAMESPACE}_{name}", GAUGES[name], value)


def _by(name: str, label: str, values: Mapping[str, float]) -> Metric:
    return _series(name, (label,), {(key,): value for key, value in values.items()})


def _series(name: str, labels: tuple[str, ...], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"{NAMESPACE}_{name}", GAUGES[name], labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _names(ref: ContainerRef) -> tuple[str, ...]:
    return _label(ref.namespace), _label(ref.pod), _label(ref.container)


def _label(untrusted: str) -> str:
    return printable(untrusted[:_LONGEST_NAME])
