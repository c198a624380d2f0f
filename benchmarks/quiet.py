"""What a quiet pod costs, on a machine with many interrupts."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.results import Row, p99, ratio
from benchmarks.rig import REPLY_LIMIT_MS, Options, Rig, Timings, rig
from nri_plugin.errors import UserError
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.simulation.irqbalance import StandInIrqbalance
from nri_plugin.simulation.pod import Pod, make_pod
from nri_plugin.topology.cpuset import CpuSet

NICS, QUEUES, MANAGED = 25, 64, 400
_ASKS = {"quiet": "true", "max-wakeup-latency": "10us", "governor": "performance"}
_STARTS = 9
_EVENTS = ("CreateContainer", "StartContainer")


def quiet(options: Options) -> Iterator[Row]:
    """A quiet pod of 16 CPUs, on 384 CPUs with 2,000 interrupts and irqbalance."""
    with rig(options, start=False) as bench, StandInIrqbalance(bench.node.host.root):
        _equip(bench)
        bench.node.daemon.start()
        bench.add_burstable(100)
        alone, beside, meanwhile, own = Timings(), Timings(), Timings(), Timings()
        growths, starts = [], []
        for _ in range(_STARTS):
            _ordinary_pods(bench, alone, options.rounds // _STARTS + 1)
            pod = bench.node.add(_quiet_manifest())
            with bench.timing(own):
                began = time.perf_counter()
                pod.start()
                starts.append(time.perf_counter() - began)
            _require_quiet(bench, pod)
            _ordinary_pods(bench, beside, options.rounds // _STARTS + 1)
            with bench.timing(own):
                pod.resize(cpus=32)
            growths.append(own.plugin["UpdateContainer"][-1])
            # Its exit has every interrupt written again, behind the replies to these pods.
            pod.delete()
            while _has_originals(bench):
                _ordinary_pods(bench, meanwhile, 1)
        idle = _idle_share(bench, options.seconds)
        pod = bench.start(_quiet_manifest())
        audited = _idle_share(bench, options.seconds)

    detail = f"median {median(starts) * 1000:.0f} ms"
    yield Row("A quiet pod's start, the slowest", max(starts) * 1000, " ms", REPLY_LIMIT_MS, detail)
    yield Row("Its growth, the slowest", max(growths) * 1000, " ms", REPLY_LIMIT_MS)
    for event in _EVENTS:
        usual, during = median(alone.plugin[event]), meanwhile.plugin[event]
        yield ratio(
            f"Others' {event} beside it / without", median(beside.plugin[event]), usual, 1.2
        )
        yield ratio("The same while all its interrupts are written", median(during), usual, None)
        yield Row("The 99th percentile of that", p99(during) * 1000, " ms")
    yield Row("Idle CPU beside it", audited * 100, "%", None, f"{idle * 100:.2f}% without")


def _equip(bench: Rig) -> None:
    node, host = bench.node, bench.node.host.settings
    node.configure({"allowAnnotations": dict.fromkeys(_ASKS, "*")})
    # The worst case: every interrupt that can move is allowed everywhere, and so has to be written.
    for nic in range(NICS):
        host.add_nic(f"eth{nic}", f"0000:{nic + 1:02x}:00.0", [CpuSet()] * QUEUES)
    for queue in range(MANAGED):
        cpu = CpuSet.of([queue % len(node.machine.cpus)])
        host.add_interrupt(f"nvme0q{queue}", cpu, managed=True)
    host.add_cpufreq([CpuSet.of([cpu]) for cpu in node.machine.cpus])


def _quiet_manifest() -> PodManifest:
    return make_pod("quiet", 16, annotations={f"nri-cpuset/{k}": v for k, v in _ASKS.items()})


def _require_quiet(bench: Rig, pod: Pod) -> None:
    host = bench.node.host.settings
    # The last that can move is also the last to be written.
    if len(pod.cpus()) != 16 or host.allowed(23 + NICS * QUEUES) & pod.cpus():
        raise UserError("the pod has started before its interrupts had left")


def _ordinary_pods(bench: Rig, timings: Timings, count: int) -> None:
    with bench.timing(timings):
        for _ in range(count):
            bench.run(4).delete()


def _has_originals(bench: Rig) -> bool:
    return any(bench.node.run_dir.glob("originals/*workqueues.json"))


def _idle_share(bench: Rig, seconds: int) -> float:
    before = bench.cpu_seconds()
    time.sleep(seconds)
    return (bench.cpu_seconds() - before) / seconds
