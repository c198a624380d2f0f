"""How long it takes to start, and to take over a node that is already full."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from benchmarks.results import Row, ratio
from benchmarks.rig import Options, Rig, Timings, loaded_rig, rig
from nri_plugin.simulation.link import Exchange
from nri_plugin.simulation.node import COMMAND
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

_QUARTER_OF_LIMIT_MS = 500
_LINEAR = 1.5
"""How much dearer each container or CPU may be in the larger case."""
_REPEATS = 7
_LIBRARIES = {
    "run": "asyncio, cgroupspy.controllers, cgroupspy.nodes, click, google.protobuf.internal."
    "builder, google.protobuf.descriptor_pool, jeepney, msgspec, prometheus_client, sqlite3, yaml",
    "status": "click, json, rich.console, socket, yaml",
    "--help": "click",
}


def synchronize(options: Options) -> Iterator[Row]:
    """Synchronize, just after the plugin has started."""
    with rig(options) as bench:
        small = _synchronize(bench, 500)
        large = _synchronize(bench, 5000)
    with rig(options, _huge_machine()) as bench:
        wide = _synchronize(bench, 500)
        timings = Timings()
        with bench.timing(timings):
            for _ in range(options.rounds // 5 + 1):
                bench.churn()
    for what, seconds in (
        ("500 containers", small),
        ("5,000 containers", large),
        ("500 containers on 4,096 CPUs", wide),
    ):
        yield Row(f"Synchronize of {what}", seconds * 1000, " ms", _QUARTER_OF_LIMIT_MS)
    yield ratio(
        "Synchronize, each container: of 5,000 / of 500", large / 5000, small / 500, _LINEAR
    )
    yield ratio("Synchronize, each CPU: of 4,096 / of 384", wide / 4096, small / 384, _LINEAR)
    ours, floor = (median(times["CreateContainer"]) for times in (timings.plugin, timings.floor))
    yield ratio("CreateContainer on 4,096 CPUs: median / floor", ours, floor, None)


def _synchronize(bench: Rig, containers: int) -> float:
    node, totals = bench.node, []
    bench.fill_half()
    node.daemon.kill()
    bench.add_burstable(containers - len(node.runtime.containers) + 1, each_pod=2)

    def note(event: str, exchange: Exchange) -> None:
        if event == "Configure":
            totals.append(0.0)
        totals[-1] += exchange.seconds * (event == "Synchronize")

    node.port.observers.append(note)
    for _ in range(3):
        node.daemon.restart()
    node.port.observers.remove(note)
    return median(totals)


def _huge_machine() -> Machine:
    sockets, cores = 16, 2048
    cpus = (
        Cpu(core + thread * cores, core, core // 8, core // 128, core // 128)
        for core in range(cores)
        for thread in range(2)
    )
    nodes = (
        NumaNode(node, 1 << 40, {other: 10 if other == node else 32 for other in range(sockets)})
        for node in range(sockets)
    )
    return Machine("4096 CPUs", cpus, nodes)


def start(options: Options) -> Iterator[Row]:
    """Against a Python that only imports the libraries that each command needs."""
    with rig(options, start=False) as bench:
        yield _against_imports("Start to registered", "run", lambda: _time_to_register(bench))
    if not options.plugin:
        with loaded_rig(options, 100) as bench:
            status = [*COMMAND, "status", "--config", str(bench.node.config_path)]
            yield _against_imports("status", "status", lambda: _time_to_run(status))
        yield _against_imports("--help", "--help", lambda: _time_to_run([*COMMAND, "--help"]))


def _against_imports(what: str, command: str, measure: Callable[[], float]) -> Row:
    # Like a daemon that has registered, the baseline is not charged for tidying up at its exit.
    leave = "; import os; os._exit(0)" if command == "run" else ""
    baseline = [sys.executable, "-P", "-c", f"import {_LIBRARIES[command]}{leave}"]
    pairs = [(measure(), _time_to_run(baseline)) for _ in range(_REPEATS)]
    ours, imports = map(median, zip(*pairs, strict=True))
    return ratio(f"{what} / importing its libraries", ours, imports, 1.5)


def _time_to_register(bench: Rig) -> float:
    node, moments = bench.node, []
    node.daemon.kill()
    node.port.observers[:] = [lambda *_: moments.append(time.perf_counter())]
    started = time.perf_counter()
    node.daemon.start()
    return moments[0] - started


def _time_to_run(command: Sequence[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
