"""The memory and CPU that the plugin takes."""

import time
from collections.abc import Iterator

from benchmarks.results import Row
from benchmarks.rig import Options, Rig, loaded_rig, rig

_FLAT_MIB = 1
_FILLS_CACHES = 10_000


def memory(options: Options) -> Iterator[Row]:
    """Resident memory with 500 containers, half the CPUs held."""
    with rig(options) as bench:
        bench.populate(500)
        yield Row("Resident memory with 500 containers", bench.memory_mib(), " MiB")
        bench.node.daemon.restart()
        yield Row("Resident memory after a restart among them", bench.memory_mib(), " MiB")
        yield growth_row(bench, options.events)


def growth_row(bench: Rig, events: int, restarts: int = 0) -> Row:
    """Count only anonymous memory: the kernel may drop pages of code, which would hide a leak."""
    bench.churn_for(min(events // 3, _FILLS_CACHES))
    before = bench.memory_mib("RssAnon")
    bench.churn_for(events, restarts)
    after = bench.memory_mib("RssAnon")
    detail = f"{before:.1f} to {after:.1f} MiB, of {bench.memory_mib():.1f} resident"
    return Row(f"Growth over {events:,} events", after - before, " MiB", _FLAT_MIB, detail)


def idle(options: Options) -> Iterator[Row]:
    """With 250 containers, and no events."""
    with rig(options) as bench:
        bench.populate(250)
        yield from idle_rows(bench, options, "Idle")


def idle_rows(
    bench: Rig, options: Options, label: str, target: float | None = 0.5
) -> Iterator[Row]:
    time.sleep(3)  # It is still writing the history, and telling systemd.
    mean, peak = bench.cpu_use(options.seconds)
    yield Row(f"{label}: share of one CPU", mean / 10, "%", target)
    yield Row(f"{label}: busiest 100 ms", peak, "m")


def loaded(options: Options) -> Iterator[Row]:
    """CPU and peak memory, with exclusive pods coming and going without a pause."""
    with loaded_rig(options, 500) as bench:
        bench.shared += [bench.run(0.5) for _ in range(50)]
        bench.node.daemon.restart()
        used, pods = bench.cpu_seconds(), []
        mean, peak = bench.cpu_use(options.seconds / 2, lambda: pods.append(bench.churn()))
        each = (bench.cpu_seconds() - used) / len(pods)
        rate = f"{len(pods) / (options.seconds / 2):.0f} pods a second"
        yield Row("Loaded: mean CPU", mean, "m", detail=rate)
        yield Row("Loaded: busiest 100 ms", peak, "m")
        yield Row("Loaded: CPU for each pod's life", each * 1000, " ms")
        yield Row("Loaded: peak memory, a restart included", bench.memory_mib("VmHWM"), " MiB")
        bench.node.daemon.kill()
        bench.node.daemon.start(wait=False)
        yield Row("Starting: busiest 100 ms", bench.cpu_use(2)[1], "m")
