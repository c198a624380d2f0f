"""The memory and CPU that the plugin takes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.results import Row
from benchmarks.rig import Options, Rig, kubelet_rig, loaded_rig, rig

_FLAT_MIB = 1
_CFS_PERIOD_S = 0.1


def memory(options: Options) -> Iterator[Row]:
    """Resident memory with 500 containers, half the CPUs held."""
    with rig(options) as bench:
        _populate(bench, 500)
        yield Row("Resident memory with 500 containers", bench.memory_mib(), " MiB")
        bench.node.daemon.restart()
        yield Row("Resident memory after a restart among them", bench.memory_mib(), " MiB")
        _send_events(bench, options.events // 3)  # Fills its caches.
        before = bench.memory_mib()
        _send_events(bench, options.events)
        after = bench.memory_mib()
        detail = f"{before:.1f} to {after:.1f} MiB"
        yield Row(
            f"Growth over {options.events:,} events", after - before, " MiB", _FLAT_MIB, detail
        )
    if not options.plugin:
        with _beside_kubelet(options, 500) as bench:
            yield Row("Resident memory with gRPC", bench.memory_mib(), " MiB", 70)


@contextmanager
def _beside_kubelet(options: Options, containers: int) -> Iterator[Rig]:
    with kubelet_rig(options) as bench:
        _populate(bench, containers)
        bench.list_pod_resources()
        yield bench


def idle(options: Options) -> Iterator[Row]:
    """With 250 containers, and no events."""
    with rig(options) as bench:
        _populate(bench, 250)
        yield from _idle(bench, options, "Idle")
    if not options.plugin:
        with _beside_kubelet(options, 250) as bench:
            yield from _idle(bench, options, "Idle with gRPC")


def _idle(bench: Rig, options: Options, label: str) -> Iterator[Row]:
    time.sleep(2)  # It is still writing the history.
    mean, peak = _cpu_use(bench, options.seconds, lambda: time.sleep(0.01))
    yield Row(f"{label}: share of one CPU", mean / 10, "%", 0.3)
    yield Row(f"{label}: busiest 100 ms", peak, "m")
    yield Row(f"{label}: peak memory", bench.memory_mib("VmHWM"), " MiB")


def loaded(options: Options) -> Iterator[Row]:
    """The peaks that size the service, with exclusive pods coming and going without a pause."""
    with loaded_rig(options, 500) as bench:
        bench.shared += [bench.run(0.5) for _ in range(50)]
        bench.node.daemon.restart()
        used, pods = bench.cpu_seconds(), []
        mean, peak = _cpu_use(bench, options.seconds / 2, lambda: pods.append(bench.churn()))
        each = (bench.cpu_seconds() - used) / len(pods)
        rate = f"{len(pods) / (options.seconds / 2):.0f} pods a second"
        yield Row("Loaded: mean CPU", mean, "m", detail=rate)
        yield Row("Loaded: busiest 100 ms", peak, "m")
        yield Row("Loaded: CPU for each pod's life", each * 1000, " ms")
        yield Row("Loaded: peak memory, a restart included", bench.memory_mib("VmHWM"), " MiB")
        bench.node.daemon.kill()
        bench.node.daemon.start(wait=False)
        yield Row("Starting: busiest 100 ms", _cpu_use(bench, 2, lambda: time.sleep(0.01))[1], "m")


def _populate(bench: Rig, containers: int) -> None:
    bench.fill_half()
    bench.add_burstable(containers - len(bench.exclusive))


def _send_events(bench: Rig, count: int) -> None:
    sent = 0

    def note(*_: object) -> None:
        nonlocal sent
        sent += 1

    bench.node.port.observers.append(note)
    while sent < count and bench.node.port.connected:
        bench.churn()
    bench.node.port.observers.remove(note)


def _cpu_use(bench: Rig, seconds: float, work: Callable[[], object]) -> tuple[float, int]:
    """In millicores: the mean, and the peak over the period on which a quota is enforced."""
    first = last = time.monotonic(), bench.cpu_seconds()
    peak = 0.0
    while last[0] - first[0] < seconds:
        while time.monotonic() - last[0] < _CFS_PERIOD_S:
            work()
        now = time.monotonic(), bench.cpu_seconds()
        peak, last = max(peak, (now[1] - last[1]) / (now[0] - last[0])), now
    return 1000 * (last[1] - first[1]) / (last[0] - first[0]), math.ceil(1000 * peak)
