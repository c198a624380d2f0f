"""Prometheus metrics, read from the daemon's state at each scrape."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain, islice
from typing import NamedTuple

from prometheus_client import Metric, ProcessCollector, generate_latest

from nri_plugin import __version__
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.state import Pod
from nri_plugin.config.schema import HostIsolation
from nri_plugin.engine.engine import Node
from nri_plugin.engine.health import Health
from nri_plugin.engine.snapshot import Census, take_census
from nri_plugin.monitoring.counters import BUCKETS, Counters
from nri_plugin.monitoring.history import History
from nri_plugin.pacing import REST_S, paced
from nri_plugin.placement.alignment import largest_free_blocks
from nri_plugin.wording import printable

PREFIX = "nri_cpuset_"

HELP = {
    "allocation_events_total": "Allocation events, repeats included.",
    "alignments_total": "Placements, by whether they span as few groups as their size needs.",
    "drift_repairs_total": "Cgroup settings that the self-check found wrong and put back.",
    "connections_total": "Times that the daemon has synchronized with the runtime.",
    "request_duration_seconds": "Time from reading an NRI request to writing its reply.",
    "exclusive_cpus": "CPUs that containers have to themselves.",
    "free_cpus": "CPUs that an exclusive container could get, held ones included.",
    "shared_cpus": "CPUs in the shared pool.",
    "reserved_cpus": "CPUs that are never exclusive.",
    "held_cpus": "CPUs set aside for stopped containers.",
    "largest_free_block_cpus": "The most free CPUs within one core, L3, NUMA node or socket.",
    "shared_requested_cpus": "The CPU requests of the containers in the shared pool.",
    "containers": "Live containers.",
    "degraded_containers": "Containers that run, but not as promised.",
    "container_cpuset_info": "The CPUs and memory nodes of each exclusive container.",
    "container_refused_seconds": "How long a container's creation or resize has been refused.",
    "overlapping_cpus": "Exclusive CPUs that another container could use, at the last self-check.",
    "last_self_check_timestamp_seconds": "When the last self-check ended, or 0.",
    "host_isolation": "1 for the level that keeps host processes off exclusive CPUs.",
    "connected": "1 if registered with the runtime and synchronized.",
    "standby": "1 while kubelet's static policy is in charge.",
    "store_failing": "1 if the state store cannot be written.",
    "history_failing": "1 if the event history cannot be written.",
    "config_rejected": "1 if the last reload failed, and the config before it is in force.",
    "build_info": "The versions of the daemon, Python and the runtime.",
}

_PROCESS = ProcessCollector(registry=None)
_SAMPLES_A_PIECE = 6
_LONGEST_NAME = 253  # Kubernetes allows no more.
_UPPER_BOUNDS = (*map(str, BUCKETS), "+Inf")


class _Sample(NamedTuple):
    value: float
    labels: Mapping[str, str] = {}
    suffix: str = ""


def _family(name: str, samples: Iterable[_Sample], kind: str = "gauge") -> Iterator[Metric]:
    """In pieces that are each quick to make and to print. `render_metrics` joins them."""
    if name.endswith("_total"):
        kind = "counter"
    rest = iter(samples)
    while some := list(islice(rest, _SAMPLES_A_PIECE)):
        piece = Metric(PREFIX + name.removesuffix("_total"), HELP[name], kind)
        for value, labels, suffix in some:
            piece.add_sample(PREFIX + name + suffix, dict(labels), value)
        yield piece


def _single(values: Mapping[str, float]) -> Iterator[Metric]:
    for name, value in values.items():
        yield from _family(name, [_Sample(value)])


def _by(name: str, label: str, values: Mapping[str, float]) -> Iterator[Metric]:
    return _family(name, (_Sample(value, {label: key}) for key, value in values.items()))


def _label(untrusted: str) -> str:
    return printable(untrusted[:_LONGEST_NAME])


def _names(pod: Pod, container: str) -> dict[str, str]:
    namespace, name = _label(pod.spec.namespace), _label(pod.spec.name)
    return {"namespace": namespace, "pod": name, "container": _label(container)}


def _distinct(samples: Iterable[_Sample]) -> Iterator[_Sample]:
    """A pod and its replacement can share a name, and Prometheus rejects a series given twice."""
    seen = set()
    for sample in samples:
        if (key := tuple(sample.labels.values())) not in seen:
            seen.add(key)
            yield sample


def _counts(counters: Counters) -> Iterator[Metric]:
    events = list(counters.events.items())
    yield from _family(
        "allocation_events_total",
        (_Sample(n, {"event": kind, "reason": reason}) for (kind, reason), n in events),
    )
    repairs = sum(n for (kind, _), n in events if kind == Kind.DRIFT_REPAIRED)
    yield from _single({"drift_repairs_total": repairs})
    alignments = [
        _Sample(n, {"boundary": boundary, "aligned": str(aligned).lower()})
        for (boundary, aligned), n in counters.alignments.items()
    ]
    yield from _family("alignments_total", alignments)
    yield from _family("request_duration_seconds", _durations(counters), "histogram")


def _durations(counters: Counters) -> Iterator[_Sample]:
    for method, histogram in list(counters.durations.items()):
        counts, seconds = list(accumulate(histogram.counts)), histogram.seconds
        for bound, count in zip(_UPPER_BOUNDS, counts, strict=True):
            yield _Sample(count, {"method": method, "le": bound}, "_bucket")
        yield _Sample(counts[-1], {"method": method}, "_count")
        yield _Sample(seconds, {"method": method}, "_sum")


def _pools(books: Books) -> Iterator[Metric]:
    rules, taken, free = books.rules, books.taken, books.free
    sizes = {"shared": books.pool, "reserved": rules.reserved, "held": books.held}
    yield from _single({f"{name}_cpus": len(cpus) for name, cpus in sizes.items()})
    for name, cpus in (("exclusive_cpus", taken), ("free_cpus", free)):
        by_node = {str(node): len(cpus & own) for node, own in rules.machine.cpus_by_node.items()}
        yield from _by(name, "numa_node", by_node)
    yield from _by(
        "largest_free_block_cpus",
        "level",
        largest_free_blocks(books.rules.machine, books.free - books.rules.isolated),
    )


def _containers(census: Census, now: float) -> Iterator[Metric]:
    yield from _single({"degraded_containers": census.degraded})
    yield from _single({"shared_requested_cpus": census.shared_millicpus / 1000})
    counts = {"exclusive": len(census.containers) - census.shared, "shared": census.shared}
    yield from _by("containers", "pool", counts)
    cpusets = (
        _Sample(1, _names(c.pod, c.spec.name) | {"cpus": str(g.active), "mems": str(g.mems)})
        for c, g in census.grants.items()
        if g.cpus.mask
    )
    yield from _family("container_cpuset_info", _distinct(cpusets))
    refusals = (
        _Sample(
            max(now - each.refused.since, 0),
            _names(each.pod, each.container)
            | {"operation": each.operation, "reason": each.refused.refusal.reason},
        )
        for each in census.refusals
    )
    yield from _family("container_refused_seconds", _distinct(refusals))


def _condition(health: Health, history: History) -> Iterator[Metric]:
    yield from _single(
        {
            "connected": health.connected,
            "connections_total": health.connections,
            "standby": health.standby,
            "overlapping_cpus": health.overlapping_cpus,
            "last_self_check_timestamp_seconds": health.last_check,
            "store_failing": health.store_failing,
            "history_failing": history.failing,
            "config_rejected": health.config_rejected,
        }
    )
    levels = [each.value for each in HostIsolation if each is not HostIsolation.AUTO]
    yield from _by("host_isolation", "level", {e: e == health.isolation for e in levels})
    build = {
        "version": __version__,
        "python": platform.python_version(),
        "runtime": _label(health.runtime),
    }
    yield from _family("build_info", [_Sample(1, build)])


class _Collector(NamedTuple):
    """Of one piece, since `generate_latest` prints all that it is given in one go."""

    piece: Metric

    def collect(self) -> list[Metric]:
        return [self.piece]


async def render_metrics(node: Node, counters: Counters, history: History) -> bytes:
    books = node.books
    pieces = chain(
        _PROCESS.collect(),
        _condition(node.health, history),
        _pools(books),
        _containers(await take_census(books), books.probe.now()),
        _counts(counters),
    )
    parts, previous = [], ""
    # With rests, since whoever reaches the port may ask.
    async for piece in paced(pieces, REST_S):
        text = generate_latest(_Collector(piece))
        # A family has its HELP and TYPE lines once.
        parts.append(text.split(b"\n", 2)[2] if piece.name == previous else text)
        previous = piece.name
    return b"".join(parts)
