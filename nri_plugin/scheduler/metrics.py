"""The extender's Prometheus metrics."""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nri_plugin.scheduler.fleet import Fleet
from nri_plugin.scheduler.node import MODES

PREFIX = "nri_cpuset_scheduler"
RESULTS = {
    "filter": ("passed", "placed", "unschedulable", "error"),
    "preempt": ("allowed", "vetoed", "error"),
    "bind": ("bound", "declined", "error"),
}
_BUCKETS = (0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0)


class Metrics(Collector):
    """Counts the answers, and reads the fleet at each scrape."""

    def __init__(self, fleet: Fleet, is_ready: Callable[[], bool]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._fleet, self._is_ready = fleet, is_ready
        self.registry = registry = CollectorRegistry()
        self.seconds = Histogram(
            f"{PREFIX}_request_seconds",
            "The time to answer kube-scheduler.",
            ["verb"],
            registry=registry,
            buckets=_BUCKETS,
        )
        self.answers = Counter(
            f"{PREFIX}_answers", "Answers to kube-scheduler.", ["verb", "result"], registry=registry
        )
        self.wakeups = Counter(
            f"{PREFIX}_wakeups", "Waiting pods sent back to the queue.", registry=registry
        )
        for verb, results in RESULTS.items():
            for result in results:
                self.answers.labels(verb, result)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            f"{PREFIX}_ready", "1 while it follows the pods and the topologies.", self._is_ready()
        )
        yield GaugeMetricFamily(
            f"{PREFIX}_waiting_pods", "Pods that fit on no node.", len(self._fleet.waiting)
        )
        modes = Tally(node.mode for node in self._fleet.nodes.values())
        nodes = GaugeMetricFamily(f"{PREFIX}_nodes", "Nodes that publish.", labels=["mode"])
        for mode in MODES:
            nodes.add_metric([mode], modes[mode])
        yield nodes
