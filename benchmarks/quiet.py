"""What a quiet pod costs, on a machine with many interrupts."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.results import Row, p99, ratio
from benchmarks.rig import REPLY_LIMIT_MS, Options, Rig, Timings, rig
from nri_plugin.errors import UserError
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.simulation.irqbalance import StandInIrqbalance
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from nri_plugin.topology.cpuset import CpuSet

NICS, QUEUES, MANAGED = 25, 64, 400
_ASKS = {"quiet": "true", "max-wakeup-latency": "10us", "governor": "performance"}
_STARTS = 9
_EVENTS = ("CreateContainer", "StartContainer")


def quiet(options: Options) -> Iterator[Row]:
    """A quiet pod of 16 CPUs, on 384 CPUs with 2,000 interrupts and irqbalance."""
    with rig(options, start=False) as bench, StandInIrqbalance(bench.node.host.root):
        equip(bench)
        bench.node.daemon.start()
        bench.add_burstable(100)
        alone, beside, meanwhile, own = Timings(), Timings(), Timings(), Timings()
        growths, starts = [], []
        for _ in range(_STARTS):
            _ordinary_pods(bench, alone, options.rounds // _STARTS + 1)
            pod = bench.node.add(quiet_manifest())
            with bench.timing(own):
                began = time.perf_counter()
                pod.start()
                starts.append(time.perf_counter() - began)
            if not is_quiet(bench, pod):
                raise UserError("the pod has started before its interrupts had left")
            _ordinary_pods(bench, beside, options.rounds // _STARTS + 1)
            with bench.timing(own):
                pod.resize(cpus=32)
            growths.append(own.plugin["UpdateContainer"][-1])
            # Its exit has every interrupt written again, behind the replies to these pods.
            pod.delete()
            while _has_originals(bench):
                _ordinary_pods(bench, meanwhile, 1)
        idle = bench.cpu_use(options.seconds / 2)[0] / 1000
        pod = bench.start(quiet_manifest())
        audited = bench.cpu_use(options.seconds / 2)[0] / 1000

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


def equip(bench: Rig) -> None:
    node, host = bench.node, bench.node.host.settings
    bench.configure({"allowAnnotations": dict.fromkeys(_ASKS, "*")})
    # The worst case: every interrupt that can move is allowed everywhere, and so has to be written.
    for nic in range(NICS):
        host.add_nic(f"eth{nic}", f"0000:{nic + 1:02x}:00.0", [CpuSet()] * QUEUES)
    for queue in range(MANAGED):
        cpu = CpuSet.of([queue % len(node.machine.cpus)])
        host.add_interrupt(f"nvme0q{queue}", cpu, managed=True)
    host.add_cpufreq([CpuSet.of([cpu]) for cpu in node.machine.cpus])


def quiet_manifest() -> PodManifest:
    return make_pod("quiet", 16, annotations={f"nri-cpuset/{k}": v for k, v in _ASKS.items()})


def is_quiet(bench: Rig, pod: Pod) -> bool:
    # The last interrupt that can move is also the last to be written.
    allowed = bench.node.host.settings.allowed(23 + NICS * QUEUES)
    return len(pod.cpus()) == 16 and not allowed & pod.cpus()


def _ordinary_pods(bench: Rig, timings: Timings, count: int) -> None:
    with bench.timing(timings):
        for _ in range(count):
            bench.run(4).delete()


def _has_originals(bench: Rig) -> bool:
    return any(bench.node.run_dir.glob("originals/*workqueues.json"))
