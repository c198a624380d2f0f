"""How long the runtime waits for the plugin's replies."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.results import Row, duration, p99, ratio
from benchmarks.rig import Options, Rig, Timings, loaded_rig
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.simulation.link import Exchange
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import COMMAND
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.topology.cpuset import CpuSet

CREATE, UPDATE = "CreateContainer", "UpdateContainer"
_NEIGHBOURS = 50
_SCRAPER = """
import http.client, sys
while True:
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/metrics")
    connection.getresponse().read()
    connection.close()
"""


def create(options: Options) -> Iterator[Row]:
    """Creations and resizes on 384 CPUs, half of them held."""
    many, few, grown, shrunk, shared = (Timings() for _ in range(5))
    with loaded_rig(options, 500) as busy, loaded_rig(options, 10) as calm:
        updates = -sum(each.node.runtime.updates_of_others for each in (busy, calm))
        # Taking turns spreads the machine's own noise evenly over what is compared.
        for _ in range(options.rounds):
            with busy.timing(many):
                busy.churn()
            with calm.timing(few):
                calm.churn()
            with busy.timing(shared):
                busy.run(0.1, Qos.BURSTABLE).delete()
            _grow_and_shrink(busy, grown, shrunk)
        updates += sum(each.node.runtime.updates_of_others for each in (busy, calm))
    ours, floor = median(many.plugin[CREATE]), median(many.floor[CREATE])
    yield ratio("CreateContainer with 500 Burstable: median / floor", ours, floor, 6)
    yield ratio("CreateContainer: 99th percentile / median", p99(many.plugin[CREATE]), ours, 3)
    yield ratio("The floor's own 99th percentile / median", p99(many.floor[CREATE]), floor, None)
    faster, slower = sorted((ours, median(few.plugin[CREATE])))
    yield ratio("CreateContainer with 10 and with 500: slower / faster", slower, faster, 1.5)
    yield Row("Runtime updates of other containers", updates, "", 0)
    yield ratio("Growth / exclusive creation", median(grown.plugin[UPDATE]), ours, None)
    if shrunk.plugin[UPDATE]:  # There is nothing to shrink after a growth that was refused.
        yield ratio("Shrink / exclusive creation", median(shrunk.plugin[UPDATE]), ours, None)
    yield ratio(
        "Shared creation / floor", median(shared.plugin[CREATE]), median(shared.floor[CREATE]), 5
    )


def _grow_and_shrink(bench: Rig, grown: Timings, shrunk: Timings) -> None:
    pod = bench.random.choice(bench.exclusive)
    cpus = pod.manifest.containers[0].requests.millicpus / 1000
    for size, timings in ((cpus + bench.random.choice((1, 2, 4)), grown), (cpus, shrunk)):
        with bench.timing(timings):
            pod.resize(cpus=size)
        bench.count_refusals(pod)


def life(options: Options) -> Iterator[Row]:
    """All the events of one exclusive pod, beside Guaranteed pods that run in the shared pool."""
    lives, writes = max(options.rounds // 5, 1), {}
    for neighbours in (0, _NEIGHBOURS):
        with loaded_rig(options, 10) as bench:
            bench.shared += [bench.run(0.5) for _ in range(neighbours)]
            timings, before = Timings(), _writes(bench)
            for _ in range(lives):
                with bench.timing(timings):
                    _live(bench)
            writes[neighbours] = _writes(bench) - before
        medians = {event: median(times) for event, times in timings.plugin.items()}
        floor = sum(map(median, timings.floor.values()))
        yield ratio(
            f"A pod's life beside {neighbours} such pods / floor",
            sum(medians.values()),
            floor,
            None,
        )
        for event, seconds in medians.items():
            yield Row(f"  {event}", seconds * 1e6, " us")
    each = (writes[_NEIGHBOURS] - writes[0]) / (_NEIGHBOURS * lives * 2)
    yield Row("Writes for each such pod and move of the pool", round(each, 1), "", 1)


def _live(bench: Rig) -> None:
    """The pool moves twice."""
    neighbours = [pod for pod in bench.shared if not pod.refusals][-1:]

    def pool() -> list[CpuSet]:
        return [pod.cpus(pod.manifest.containers[0].name) for pod in neighbours]

    before = pool()
    bench.run(4).delete()
    wait_until(lambda: pool() == before)


def _writes(bench: Rig) -> int:
    lines = Path(f"/proc/{bench.node.daemon.pid}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["syscw"])


def disturbed(options: Options) -> Iterator[Row]:
    """Every reply of a churning node, while the daemon has other work."""
    with loaded_rig(options, 500) as bench:
        node = bench.node
        between_checks, checking = _around_self_checks(bench, options.seconds)
        calm = _replies(bench, options.seconds / 3)
        with _running([sys.executable, "-c", _SCRAPER, str(node.metrics_port)]):
            scraped = _replies(bench, options.seconds / 3)
        with _running([*COMMAND, "status", "--watch", "--config", str(node.config_path)]):
            watched = _replies(bench, options.seconds / 3)
    for what, times, quiet in (
        ("back-to-back scrapes", scraped, calm),
        ("a self-check", checking, between_checks),
        ("status --watch", watched, calm),
    ):
        label = f"99th percentile during {what} / quiet"
        if times:
            detail = f"{duration(p99(times))} / {duration(p99(quiet))}, {len(times)} replies"
            yield Row(label, p99(times) / p99(quiet), "x", 3, detail)
        else:
            yield Row(label, float("nan"), "", 3, "no reply fell within one")


def _replies(bench: Rig, seconds: float) -> list[float]:
    timings, end = Timings(), time.monotonic() + seconds
    with bench.timing(timings):
        while time.monotonic() < end:
            bench.churn()
    return [each for times in timings.plugin.values() for each in times]


def _around_self_checks(bench: Rig, seconds: float) -> tuple[list[float], list[float]]:
    """A check is under way once it has read the first pinned container's file, but not the last."""
    first, last = (
        bench.node.cgroups.root / pod.containers["app"].cgroup / "cpuset.cpus"
        for pod in (bench.exclusive[0], bench.exclusive[-1])
    )
    probe = bench.node.add(make_pod("probe", 4))
    quiet: list[float] = []
    checking: list[float] = []

    def sort(_event: str, exchange: Exchange) -> None:
        (checking if first.stat().st_atime else quiet).append(exchange.seconds)
        if last.stat().st_atime:
            mark_unread()

    def mark_unread() -> None:
        for path in (first, last):
            os.utime(path, (0, 0))

    mark_unread()
    # A check is over in milliseconds. Containers that never start give the most replies in it.
    end = time.monotonic() + seconds
    with bench.observing(sort):
        while time.monotonic() < end:
            bench.node.runtime.remove(probe.begin_create("app"))
    return quiet, checking


@contextmanager
def _running(command: Sequence[str]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            time.sleep(1)  # Its own start-up is not what is measured.
            yield
            if process.poll() is not None:
                raise UserError(f"{' '.join(command)} ended early")
        finally:
            process.kill()
