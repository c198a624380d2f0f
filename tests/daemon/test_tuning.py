"""The annotations that change the host, with the real daemon on a made-up host."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from nri_plugin.allocation.annotations import OF_HOST
from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import load_config
from nri_plugin.enforcement import tuning
from nri_plugin.enforcement.release import release_all
from nri_plugin.host import irqbalance as host_irqbalance
from nri_plugin.simulation.irqbalance import StandInIrqbalance
from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.allocation.world import M16
from tests.daemon.support import metric, status, wait_until, with_prelude

ALL = M16.online
ALLOWED = {"allowAnnotations": dict.fromkeys(OF_HOST, "*")}
QUIET = {"nri-cpuset/quiet": "true"}
EVERYTHING = QUIET | {"nri-cpuset/max-wakeup-latency": "10us", "nri-cpuset/governor": "performance"}
UNBALANCED = {"nri-cpuset/load-balancing": "false"}
OWN = {"nri-cpuset/own-interrupts": "true"}
NIC = "0000:3b:00.0"


@pytest.fixture
def node(make_node):
    """Every CPU has an interrupt of its own, and is in a NIC's RPS mask."""
    node = make_node(M16, ALLOWED, start=False, partitions=True)
    host = node.host.settings
    host.add_nic("eth0", NIC, [ALL, EMPTY])
    for cpu in ALL:
        host.add_interrupt(f"disk-{cpu}", CpuSet.of([cpu]))
    host.add_cpufreq([CpuSet.of([cpu]) for cpu in ALL])
    node.before = host.snapshot()
    node.daemon.start()
    return node


def tuned_cpus(node):
    """The CPUs that each setting of EVERYTHING is in force on."""
    host = node.host.settings
    lists = [text for path, text in host.snapshot().items() if path.endswith("affinity_list")]
    return [
        ALL - CpuSet.union(map(CpuSet.parse, lists)),
        ALL - host.unbound_cpus(),
        ALL - host.rps("eth0", 0),
        CpuSet.of(cpu for cpu in ALL if host.latency(cpu) == "10"),
        CpuSet.of(cpu for cpu in ALL if host.governor(cpu) == "performance"),
    ]


def is_tuned(node, cpus):
    return tuned_cpus(node) == [cpus] * 5


def is_as_before(node):
    return node.host.settings.snapshot() == node.before and not list(node.run_dir.glob("orig*/*"))


def after_a_round(node):
    """Wait until a pass that starts from now on has ended, and has been reported."""
    for _ in range(2):
        last = metric(node, "last_self_check_timestamp_seconds")
        wait_until(lambda last=last: metric(node, "last_self_check_timestamp_seconds") > last)


def conditions(node):
    rows = status(node)["containers"]
    return [(each["type"], each["message"]) for row in rows for each in row["conditions"]]


def slow_down_writes(node):
    """Restart the daemon on a kernel that takes its time, so that no reply is in time by luck."""
    node.daemon.kill()
    code = (
        "import time, nri_plugin.host.kernelfile as k; real = k.write_text\n"
        "k.write_text = lambda *both: (time.sleep(0.005), real(*both))"
    )
    with_prelude(node, code)


def test_settings_are_in_force_before_a_start_or_a_growth_and_follow_a_shrink(node):
    slow_down_writes(node)
    pod = node.run(make_pod("db", 2, annotations=EVERYTHING))
    assert is_tuned(node, pod.cpus())
    assert not node.host.settings.fires_on() & pod.cpus()
    pod.resize(cpus=5)
    assert is_tuned(node, pod.cpus())
    pod.resize(cpus=1)
    wait_until(lambda: is_tuned(node, pod.cpus()))
    assert (conditions(node), metric(node, "drift_repairs_total")) == ([], 0)
    pod.resize(cpus=1.5)
    wait_until(lambda: is_as_before(node))


def test_a_node_without_such_a_pod_never_loads_the_tuners(node):
    node.daemon.kill()
    with_prelude(node, "import sys; sys.modules['nri_plugin.enforcement.tuners'] = None")
    pod = node.run(make_pod("db", 2, annotations={"nri-cpuset/quiet": "false"}))
    after_a_round(node)
    pod.delete()
    assert node.daemon.stop() == 0
    assert is_as_before(node)


def test_a_pod_that_started_without_us_gets_only_what_its_namespace_may_have(node):
    node.daemon.kill()
    node.configure({"reservedSystemCPUs": "0"})
    pod = node.run(make_pod("db", 2, annotations=EVERYTHING))
    node.daemon.start()
    assert [kind for kind, _ in conditions(node)] == ["IgnoredAnnotation"]
    assert is_as_before(node)
    for settings, check in ((ALLOWED, lambda n: is_tuned(n, pod.cpus())), ({}, is_as_before)):
        node.configure({"reservedSystemCPUs": "0", **settings})
        node.daemon.signal(signal.SIGHUP)
        wait_until(lambda check=check: check(node))


def test_two_containers_that_start_at_once_lose_no_edit(node):
    slow_down_writes(node)
    pods = [node.add(make_pod(name, 2, annotations=EVERYTHING)) for name in "abc"]
    containers = [pod.begin_create("app") for pod in pods]
    for container in containers:
        node.runtime.finish_create(container)
    with ThreadPoolExecutor() as threads:
        list(threads.map(node.runtime.begin_start, containers))
    assert is_tuned(node, CpuSet.union(pod.cpus() for pod in pods))


def test_a_late_or_repeated_clean_up_does_not_undo_the_successor(node):
    pod = node.run(make_pod("db", 2, annotations=EVERYTHING))
    with node.runtime.withholding(NriEvent.StopContainer) as late:
        pod.stop_container()
    pod.start()
    for call in late * 2:
        node.runtime.deliver(call)
    pod.collect_garbage()
    assert late
    node.run(make_pod("other", 1, annotations={"nri-cpuset/governor": "powersave"}))
    assert is_tuned(node, pod.cpus())


def test_an_init_container_that_ends_unreported_is_cleaned_up(node):
    own = {f"{key}.setup": value for key, value in EVERYTHING.items()}
    pod = node.add(make_pod("db", 2, init={"setup": 4}, annotations=own))
    pod.start_container("setup")
    assert is_tuned(node, pod.cpus("setup"))
    with node.runtime.withholding(NriEvent.StopContainer):
        pod.stop_container("setup")
    assert pod.start_container("app")
    wait_until(lambda: is_as_before(node))


def test_a_restart_of_the_runtime_forgets_no_container_and_keeps_none_that_has_gone(node):
    staying, leaving = (node.run(make_pod(name, 2, annotations=EVERYTHING)) for name in "ab")
    node.daemon.kill()
    with_prelude(node, "from nri_plugin.daemon import selfcheck; selfcheck.INTERVAL_S = 3600")
    with node.runtime.withholding(*NriEvent):
        leaving.delete()
    node.restart_runtime()
    wait_until(lambda: is_tuned(node, staying.cpus()))
    staying.delete()
    wait_until(lambda: is_as_before(node))


@pytest.mark.parametrize("lose_store", [False, True])
def test_originals_outlive_restarts_of_the_runtime_and_kill_9(node, lose_store):
    staying, leaving = (node.run(make_pod(name, 2, annotations=EVERYTHING)) for name in "ab")
    node.restart_runtime()
    node.daemon.kill()
    leaving.delete()
    for path in node.run_dir.glob("state.db*") if lose_store else ():
        path.unlink()
    node.daemon.start()
    wait_until(lambda: is_tuned(node, staying.cpus()))
    node.daemon.kill()
    staying.delete()
    node.daemon.start()
    wait_until(lambda: is_as_before(node))


def test_an_uninstall_gives_everything_back_without_a_daemon(node):
    with StandInIrqbalance(node.host.root) as irqbalance:
        pod = node.run(make_pod("db", 2, annotations=EVERYTHING))
        node.daemon.kill()
        pod.delete()
        done = release_all(load_config(node.config_path))
        assert not irqbalance.banned_cpus
    assert node.host.settings.snapshot() == node.before
    assert len([line for line in done if line.startswith("put back")]) == 6


def test_an_uninstall_waits_for_a_busy_irqbalance_and_names_one_that_hangs(node, monkeypatch):
    config, real = load_config(node.config_path), host_irqbalance._call

    def wakes_after_a_try(*call):
        try:
            return real(*call)
        finally:
            irqbalance.answering.set()

    with StandInIrqbalance(node.host.root) as irqbalance:
        node.run(make_pod("db", 2, annotations=QUIET))
        wait_until(lambda: irqbalance.banned_cpus)
        node.daemon.kill()
        irqbalance.answering.clear()
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "_UNINSTALL_PATIENCE_S", 0)
            done = release_all(config)
        assert "could not put back irqbalance's banned CPUs (timed out)" in done

        monkeypatch.setattr(host_irqbalance, "_call", wakes_after_a_try)
        done = release_all(config)
        assert not irqbalance.banned_cpus
    assert not [line for line in done if "could not" in line]


def test_a_standby_gives_everything_back(node):
    node.run(make_pod("db", 2, annotations=EVERYTHING))
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName": "static"}')
    wait_until(lambda: is_as_before(node))


def test_nothing_outlives_a_reboot(node):
    host = node.host.settings
    with StandInIrqbalance(node.host.root):
        node.run(make_pod("db", 2, annotations=EVERYTHING))
    assert not (node.host.root / "etc").exists()
    node.reboot(start=False)
    shutil.rmtree(node.host.root / "run")
    # This boot's own value happens to be the one that we wrote in the last.
    host.write("sys/devices/system/cpu/cpu2/cpufreq/scaling_governor", "performance")
    node.before = host.snapshot()
    node.daemon.start()
    after_a_round(node)
    assert is_as_before(node)


def test_what_tuned_wipes_is_repaired_and_counted(node):
    host, pod = node.host.settings, node.run(make_pod("db", 2, annotations=EVERYTHING))
    node.daemon.signal(signal.SIGSTOP)
    for path, value in node.before.items():
        host.write(path, value)
    node.daemon.signal(signal.SIGCONT)
    wait_until(lambda: is_tuned(node, pod.cpus()))
    for reason in ("Interrupts", "UnboundWork", "Power"):
        labels = 'event="drift_repaired"', f'reason="{reason}"'
        wait_until(lambda labels=labels: metric(node, "allocation_events_total", *labels))
    pod.delete()
    wait_until(lambda: is_as_before(node))


def test_a_new_interrupt_or_irqbalance_does_not_wait_for_the_self_check(node):
    node.daemon.kill()
    with_prelude(node, "from nri_plugin.daemon import selfcheck; selfcheck.INTERVAL_S = 3600")
    host, pod = node.host.settings, node.run(make_pod("db", 2, annotations=QUIET))
    late = host.add_interrupt("hinted", pod.cpus())
    wait_until(lambda: not host.allowed(late) & pod.cpus())
    with StandInIrqbalance(node.host.root) as irqbalance:
        wait_until(lambda: irqbalance.banned_cpus == pod.cpus())


@pytest.mark.parametrize("asks", [QUIET, UNBALANCED], ids=["quiet", "load-balancing"])
def test_the_hosts_floor_outranks_an_annotation_and_says_so(make_node, asks):
    # 160 CPUs give the host a floor of 2, and only CPU 0 is reserved.
    node = make_node("power9-smt4-160", ALLOWED, partitions=True)
    host = node.host.settings

    def left_to_host():
        return host.unbound_cpus() if asks is QUIET else node.cgroups.effective_cpus("system.slice")

    pod = node.run(make_pod("a", 158, annotations=asks))
    assert (len(left_to_host()), conditions(node)) == (2, [])
    other = node.run(make_pod("b", 1, annotations=asks))
    wait_until(lambda: metric(node, "unmet_annotations") == 1)
    kept = max(pod.cpus() | other.cpus())
    assert f"the host keeps CPUs {kept}," in conditions(node)[0][1]
    assert {0, kept} <= set(left_to_host())
    other.delete()
    wait_until(lambda: metric(node, "unmet_annotations") == 0)
    assert left_to_host() == node.machine.online - pod.cpus()


def test_irqbalance_is_told_through_its_socket_at_each_start_of_a_pod_and_of_its_own(node):
    theirs = CpuSet.of([15])
    with StandInIrqbalance(node.host.root, theirs) as irqbalance:
        # It is never restarted, so systemd's limit on that is no limit on pods.
        for _ in range(8):
            pod = node.run(make_pod("db", 2, annotations=QUIET))
            assert irqbalance.banned_cpus == pod.cpus() | theirs
            irqbalance.run_round()
            pod.delete()
        pod = node.run(make_pod("db", 2, annotations=QUIET))
        irqbalance.kill()
        irqbalance.start()
        wait_until(lambda: irqbalance.banned_cpus == pod.cpus() | theirs)
        irqbalance.run_round()
        node.daemon.restart()
        pod.delete()
        wait_until(lambda: irqbalance.banned_cpus == theirs)
        irqbalance.run_round()
        wait_until(lambda: is_as_before(node))


def test_a_managed_interrupt_is_named_for_as_long_as_it_fires_on_a_quiet_cpu(node):
    for cpu in ALL:
        node.host.settings.add_interrupt(f"nvme0q{cpu}", CpuSet.of([cpu]), managed=True)
    pod = node.run(make_pod("db", 1, annotations=QUIET))
    ((kind, message),) = conditions(node)
    assert kind == "ManagedInterrupts"
    assert message.endswith(f"interrupts {42 + pod.cpus().lowest} (nvme0q{pod.cpus().lowest})")
    assert metric(node, "managed_interrupt_containers") == metric(node, "degraded_containers") == 1
    assert metric(node, "unmet_annotations") == 0
    node.host.settings.remove_interrupt(42 + pod.cpus().lowest)
    wait_until(lambda: metric(node, "degraded_containers") == 0)


@pytest.mark.parametrize(
    ("pod", "annotation", "why"),
    [
        (make_pod("a", 2, annotations={"nri-cpuset/governor": "x"}), "governor", "offer only perf"),
        (make_pod("a", 2, annotations=OWN), "own-interrupts", "no PCI device"),
        (make_pod("a", 0.5, annotations=QUIET), "quiet", "no exclusive CPUs"),
        (make_pod("a", 2, Qos.BURSTABLE, annotations=QUIET), "quiet", "no exclusive CPUs"),
    ],
)
def test_what_cannot_be_done_is_a_condition(node, pod, annotation, why):
    node.run(make_pod("with-sidecar", 1, sidecars={"proxy": 0.1}, annotations=QUIET))
    node.run(pod)
    ((kind, message),) = conditions(node)
    assert (kind, why in message, annotation in message) == ("UnmetAnnotation", True, True)
    assert metric(node, "unmet_annotations", f'annotation="{annotation}"') == 1
    assert metric(node, "allocation_events_total", 'reason="UnmetAnnotation"') == 1


def test_own_interrupts_come_from_near_and_kubelet_also_late_and_through_a_restart(node):
    host, function = node.host.settings, "0000:3b:02.1"
    first = host.add_interrupt("vfio-msix[0]", device=function)
    node.before = host.snapshot()
    asks = QUIET | OWN | {"nri-cpuset/near": "eth0"}
    with StandInIrqbalance(node.host.root, interrupts=[9]) as irqbalance:
        with StandInKubelet(node.host.root / "var/lib/kubelet") as kubelet:
            kubelet.admit("default", "db", {"app": {}})
            (listed,) = kubelet.pods
            listed.containers[0].devices.add(resource_name="a.b/vf", device_ids=[function, "x"])
            pod = node.run(make_pod("db", 2, annotations=asks))
            wait_until(lambda: {host.allowed(n) for n in (24, 25, first)} == {pod.cpus()})
        assert irqbalance.banned_interrupts == {9, 24, 25, first}
        assert tuned_cpus(node)[1] == pod.cpus()

        node.daemon.restart()
        late = host.add_interrupt("vfio-msix[1]", device=function)
        wait_until(lambda: host.allowed(late) == pod.cpus())
        pod.resize(cpus=4)
        assert host.allowed(first) == pod.cpus()
        pod.delete()
        wait_until(lambda: host.allowed(late) == ALL and irqbalance.banned_interrupts == {9})
    host.remove_interrupt(late)
    wait_until(lambda: is_as_before(node))


def test_a_container_without_load_balancing_alone_gets_an_isolated_partition(node):
    plain, pod = node.run(make_pod("a", 2)), node.run(make_pod("b", 2, annotations=UNBALANCED))
    kinds = [
        node.cgroups.read(p.containers["app"].cgroup, "cpuset.cpus.partition") for p in (plain, pod)
    ]
    assert kinds == ["member", "isolated"]
    pod.resize(cpus=4)
    assert node.cgroups.effective_cpus("system.slice") == ALL - pod.cpus()
    assert pod.pause_cpus() <= node.shared_cpus()
    assert conditions(node) == []
    pod.delete()
    root = node.cgroups.qos_cgroup(Qos.GUARANTEED)
    wait_until(lambda: not node.cgroups.read(root, "cpuset.cpus.exclusive"))


@pytest.mark.parametrize(("kernel", "why"), [("6.1.0", "need Linux 6.11"), ("6.18.0", "outside")])
def test_a_partition_that_cannot_be_made_is_a_condition(node, kernel, why):
    (node.host.root / "proc/sys/kernel/osrelease").write_text(kernel)
    node.daemon.restart()
    node.run(make_pod("a", 2, annotations=UNBALANCED), gvisor=why == "outside")
    wait_until(lambda: metric(node, "unmet_annotations") == 1)
    assert why in conditions(node)[0][1]
