"""How long it takes to start, and to take over a node that is already full."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from benchmarks.results import Row, ratio
from benchmarks.rig import REPLY_LIMIT_MS, Options, Rig, Timings, loaded_rig, rig
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.simulation.node import COMMAND
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

_LINEAR = 1.5
"""How much dearer each container may be in the larger case."""
_WIDER = 2
"""How much dearer the same containers may be on a machine with over ten times the CPUs."""
_REPEATS = 7
_LIBRARIES = {
    "run": "asyncio, cgroupspy.controllers, cgroupspy.nodes, click, google.protobuf.internal."
    "builder, google.protobuf.descriptor_pool, jeepney, msgspec, prometheus_client, sqlite3, yaml",
    "status": "click, json, rich.console, socket, yaml",
    "--help": "click",
}


def synchronize(options: Options) -> Iterator[Row]:
    """Synchronize, just after the plugin has started. Half of the containers are Guaranteed."""
    with rig(options) as bench:
        small, large = _recoveries(bench, 25, 500), _recoveries(bench, 250, 5000)
    with rig(options, _huge_machine()) as bench:
        wide = _recoveries(bench, 25, 500)
        bench.fill_half()
        full = median(sum(bench.restart(lose_store=True)) for _ in range(3))
        exclusive, timings = len(bench.exclusive), Timings()
        with bench.timing(timings):
            for _ in range(options.rounds // 5 + 1):
                bench.churn()
    for case in small:
        for what, times in (("500", small), ("5,000", large), ("500 on 4,096 CPUs", wide)):
            yield Row(f"Synchronize of {what}, {case}", times[case] * 1000, " ms", REPLY_LIMIT_MS)
        each = large[case] / 5000, small[case] / 500
        yield ratio(f"Each container, {case}: of 5,000 / of 500", *each, _LINEAR)
        yield ratio(
            f"The same 500, {case}: on 4,096 CPUs / on 384", wide[case], small[case], _WIDER
        )
    what = f"Synchronize of {exclusive} exclusive on 4,096 CPUs, store lost"
    yield Row(what, full * 1000, " ms", REPLY_LIMIT_MS)
    ours, floor = (median(times["CreateContainer"]) for times in (timings.plugin, timings.floor))
    yield ratio("CreateContainer on 4,096 CPUs: median / floor", ours, floor, None)


def _recoveries(bench: Rig, exclusive: int, containers: int) -> dict[str, float]:
    """Add containers up to these numbers while the plugin is away, and time three recoveries."""
    bench.node.daemon.kill()
    bench.exclusive += [bench.run(1) for _ in range(exclusive - len(bench.exclusive))]
    sizes = {f"app-{number}": 0.1 for number in range(5)}
    for qos in (Qos.GUARANTEED, Qos.BURSTABLE):
        present = sum(each.sandbox.qos is qos for each in bench.node.runtime.containers.values())
        missing = containers // 2 - present
        bench.shared += [bench.run(sizes, qos) for _ in range(missing // len(sizes))]
    times = {
        "after an outage": sum(bench.restart()),
        "store kept": median(sum(bench.restart()) for _ in range(3)),
        "store lost": median(sum(bench.restart(lose_store=True)) for _ in range(3)),
    }
    if len({pod.cpus() for pod in bench.exclusive if len(pod.cpus()) == 1}) != exclusive:
        raise UserError("the plugin has not given each exclusive container a CPU of its own")
    return times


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
    return ratio(f"{what} / importing its libraries", ours, imports, None)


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
