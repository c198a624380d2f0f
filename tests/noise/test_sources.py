from dataclasses import replace

import pytest

from nri_plugin.host.interrupts import Interrupt
from nri_plugin.noise.facts import Counter, Sample, Task
from nri_plugin.noise.sources import Cause, Source, find_sources
from tests.noise.support import APP, OTHER_POD, POD, SUBJECT, cpus


def task(name="t", cgroup="", allowed="0-7", cpu=2, ticks=0, voluntary=0, involuntary=0):
    counters = ticks, voluntary, involuntary
    return Task(name, name, f"/{cgroup}", not cgroup, cpus(allowed), cpu, *counters)


def between(before, after, elsewhere=()):
    return find_sources(SUBJECT, Sample(tasks=before, elsewhere=elsewhere), Sample(tasks=after), [])


@pytest.mark.parametrize(
    ("then", "now", "count"),
    [
        pytest.param({2: 10, 3: 1}, {2: 15, 3: 3}, 7, id="summed over the CPUs"),
        pytest.param({2: 2**32 - 2}, {2: 3}, 5, id="a count that wraps"),
        pytest.param({2: 900}, {2: 4}, 4, id="a number that is used again"),
        pytest.param(None, {2: 4}, 4, id="a row that appears"),
    ],
)
def test_counts(then, now, count):
    before = Sample(softirqs={"NET_RX": Counter(then)} if then else {})
    after = Sample(softirqs={"NET_RX": Counter(now), "HI": Counter({2: 0})})
    found = find_sources(SUBJECT, before, after, []).softirqs
    assert found == [Source("NET_RX", Cause.DEVICE_WORK, count)]


@pytest.mark.parametrize(
    ("allowed", "effective", "managed", "own", "count", "cause"),
    [
        pytest.param("0-7", "2", False, False, 3, Cause.DEVICE, id="movable"),
        pytest.param("0-7", "2", False, True, 3, Cause.DEVICE, id="another's device"),
        pytest.param("2-3", "2", False, False, 3, Cause.DEVICE, id="put there by someone else"),
        pytest.param("2-3", "2", False, True, 3, Cause.OWN_DEVICE, id="asked for"),
        pytest.param("0-3", "2", True, False, 3, Cause.MANAGED, id="a shared queue"),
        pytest.param("2", "2", True, True, 3, Cause.OWN_QUEUE, id="a queue for one CPU"),
        pytest.param("0-7", "2", False, False, 0, Cause.DEVICE, id="idle, but it would fire there"),
        pytest.param("0", "0", False, False, 3, Cause.MOVED, id="it fired, and has left since"),
        pytest.param("0-7", "0", False, False, 0, None, id="it fires elsewhere"),
        pytest.param("0-1", "2", False, False, 0, None, id="its move is pending"),
    ],
)
def test_a_devices_interrupt(allowed, effective, managed, own, count, cause):
    route = Interrupt(41, "eth0-rx", cpus(allowed), cpus(effective), managed)
    unused = Interrupt(5, "", cpus("0-7"), cpus("2"), False)
    after = Sample({"41": Counter({2: count}, "PCI-MSI eth0-rx")})
    found = find_sources(replace(SUBJECT, own_interrupts=own), Sample(), after, [unused, route])
    assert found.interrupts == ([Source("eth0-rx (IRQ 41)", cause, count)] if cause else [])


def test_the_processors_own_interrupts_on_x86_and_arm_come_loudest_first():
    rows = {
        "MCP": ("Machine check polls", Cause.PLATFORM),
        "NMI": ("Non-maskable interrupts", Cause.WATCHDOG),
        "TLB": ("TLB shootdowns", Cause.TLB),
        "IPI0": ("Rescheduling interrupts", Cause.WAKE_UP),
        "11": ("GICv3 27 Level arch_timer", Cause.TICK),
        "LOC": ("Local timer interrupts", Cause.TICK),
    }
    after = Sample({key: Counter({2: n}, rows[key][0]) for n, key in enumerate(rows, 1)})
    timer = Interrupt(11, "arch_timer", cpus("0-7"), cpus("0-7"), True)
    found = find_sources(SUBJECT, Sample(), after, [timer]).interrupts
    assert [(each.name, each.cause) for each in reversed(found)] == [
        (f"{description} ({key})", cause) for key, (description, cause) in rows.items()
    ]


@pytest.mark.parametrize(
    ("cgroup", "owner", "cause"),
    [
        pytest.param(APP, None, None, id="its own"),
        pytest.param(f"{APP}/below", None, None, id="below its own"),
        pytest.param(f"../../{APP.partition('/')[2]}", None, None, id="seen from another pod"),
        pytest.param(f"{POD}/pause.scope", "telco/upf", Cause.SANDBOX, id="pause"),
        pytest.param(f"{POD}/b.scope", "telco/upf", Cause.OTHER_CONTAINER, id="a sibling"),
        pytest.param(
            f"{OTHER_POD}/b.scope", "default/web", Cause.OTHER_CONTAINER, id="another pod"
        ),
        pytest.param(
            f"{OTHER_POD}/b/{APP}", "default/web", Cause.OTHER_CONTAINER, id="a borrowed name"
        ),
        pytest.param(
            "kubepods/pod3/c", "kubepods/pod3/c", Cause.OTHER_CONTAINER, id="an unknown pod"
        ),
        pytest.param("../../init.scope", "init.scope", Cause.HOST, id="the host, seen from a pod"),
    ],
)
def test_whose_a_task_is(cgroup, owner, cause):
    found = between({}, {1: task(cgroup=cgroup)})
    assert found.tasks == ([Source(f"t in {owner}", cause, 0, 1, 0)] if owner else [])
    assert found.own_threads == (not owner)


def test_a_task_is_seen_if_it_has_run_and_was_last_on_those_cpus():
    def thread(**values):
        return task("kubelet", "k.service", **values)

    before = {n: thread(voluntary=100) for n in range(5)}
    after = {
        0: thread(voluntary=110, involuntary=1),
        1: thread(voluntary=100, ticks=9),  # It spins.
        2: thread(voluntary=100),
        3: thread(voluntary=900, cpu=7),
        4: thread(voluntary=20),  # A new one with an old id.
        5: thread(voluntary=300),  # A new one.
        6: thread(voluntary=5000),  # It ran elsewhere until now.
    }
    found = between(before, after, elsewhere={6}).tasks
    assert found == [Source("kubelet in k.service", Cause.HOST, 331, allowed=7, seen=4)]


def test_kernel_threads_are_named_only_if_they_were_seen():
    threads = [
        task("kworker/u32:1-events_unbound", voluntary=4),
        task("ksoftirqd/2", allowed="2", voluntary=3),
        task("rcu_preempt", voluntary=2),
        task("irq/41-eth0", allowed="2", voluntary=1),
        task("migration/2", allowed="2"),
        task("migration/3", allowed="3"),
        task("kworker/R-netns"),
    ]
    assert between({}, dict(enumerate(threads))).tasks == [
        Source("kworker/u32:1-events_unbound", Cause.UNBOUND_WORK, 4, 1, 1),
        Source("ksoftirqd/2", Cause.PER_CPU, 3, 1, 1),
        Source("rcu_preempt", Cause.KERNEL_THREAD, 2, 1, 1),
        Source("irq/41-eth0", Cause.HANDLER, 1, 1, 1),
        Source("idle per-CPU threads", Cause.PER_CPU, 0, 2, 0),
        Source("workqueue rescuers", Cause.RESCUER, 0, 1, 0),
    ]


def test_its_own_threads_are_blamed_only_where_two_have_run_on_one_cpu():
    threads = [
        task("rx", APP, cpu=2, involuntary=50),
        task("stats", APP, cpu=2, voluntary=50),
        task("tx", APP, cpu=3, involuntary=2),
        task("asleep", APP, cpu=3),
    ]
    assert between({}, dict(enumerate(threads))).involuntary_switches == [
        Source("rx", Cause.OWN_THREADS, 50),
        Source("tx", Cause.PREEMPTED, 2),
    ]
