import os
import threading

import pytest

from nri_plugin.config.paths import HostPaths
from nri_plugin.errors import UserError
from nri_plugin.noise import reading
from nri_plugin.noise.facts import Boot, Counter, Task
from nri_plugin.noise.reading import read_boot, read_counters, read_tasks, watch
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.noise.support import cpus, table, thread_files
from tests.trees import CPU, write_tree


def test_counters_are_taken_from_the_columns_that_the_heading_names(tmp_path):
    rows = {
        "41": ({0: 9, 2: 5, 3: 7, 4: 9}, "PCI-MSIX-0000:00:04.0    1-edge      virtio3-rx"),
        "LOC": ({3: 4294967295}, "Local timer interrupts"),
        "NET_RX": ({2: 1}, ""),
    }
    write_tree(tmp_path, {"interrupts": table([0, 2, 3, 4], rows) + " ERR:          3\n"})
    assert read_counters(f"{tmp_path}/interrupts", cpus("2-3")) == {
        "41": Counter({2: 5, 3: 7}, "PCI-MSIX-0000:00:04.0 1-edge virtio3-rx"),
        "LOC": Counter({2: 0, 3: 4294967295}, "Local timer interrupts"),
        "NET_RX": Counter({2: 1, 3: 0}),
    }
    assert "ERR" not in read_counters(f"{tmp_path}/interrupts", cpus("0"))
    with pytest.raises(UserError, match="no column for CPUs 1"):
        read_counters(f"{tmp_path}/interrupts", cpus("1"))
    with pytest.raises(UserError, match="softirqs: No such file"):
        read_counters(f"{tmp_path}/softirqs", cpus("2"))


def test_only_live_threads_that_are_allowed_there_are_read(tmp_path):
    odd = "a) Z 1\n(b"
    files = thread_files(1, "kubelet", "0-1", "system.slice/kubelet.service")
    files |= thread_files(1, odd, "0-7", "-", thread=2, cpu=3, switches=(5, 6), ticks=7)
    files |= thread_files(3, "ksoftirqd/2", "2")
    files |= thread_files(4, "zombie", "0-7", "init.scope", state="Z")
    files |= thread_files(5, "grouped", "0-7", "init.scope", groups="100000 " * 65536)
    files |= thread_files(6, "exiting", "0-7", "init.scope") | {"proc/6/task/6/stat": None}
    tasks, elsewhere = read_tasks(f"{write_tree(tmp_path, files)}/proc", cpus("2-3"))
    assert (sorted(tasks), elsewhere) == ([2, 3, 5], {1})
    cgroup = "/system.slice/kubelet.service"
    assert tasks[2] == Task(odd, "kubelet", cgroup, False, cpus("0-7"), 3, 7, 5, 6)
    assert tasks[3].is_kernel


def test_the_real_kernel_is_read_from_other_cpus(monkeypatch):
    usual, masks = os.sched_getaffinity(0), []
    if len(usual) < 2:
        pytest.skip("it needs two CPUs")
    cpu, pinned, done = max(usual), threading.Event(), threading.Event()

    def stay():
        os.sched_setaffinity(0, {cpu})
        pinned.set()
        done.wait()

    monkeypatch.setattr(reading.time, "sleep", lambda _: masks.append(os.sched_getaffinity(0)))
    thread = threading.Thread(target=stay)
    thread.start()
    try:
        pinned.wait()
        _, after = watch(HostPaths(), CpuSet.of([cpu]), 1)
    finally:
        done.set()
        thread.join()
    assert (masks, os.sched_getaffinity(0)) == ([usual - {cpu}], usual)
    assert threading.get_native_id() in after.elsewhere
    task = after.tasks[thread.native_id]
    assert (task.last_cpu, task.is_kernel, list(task.allowed)) == (cpu, False, [cpu])
    assert after.softirqs["TIMER"].by_cpu[cpu]


@pytest.mark.parametrize(
    ("nohz_full", "cmdline", "boot"),
    [
        pytest.param(None, "ro", Boot(None), id="a kernel without nohz_full"),
        pytest.param("     (null)", "ro", Boot(EMPTY), id="one that does not use it"),
        pytest.param(
            "2-3",
            "isolcpus=2,3 ro",
            Boot(cpus("2-3"), cpus("2-3"), {"domain"}),
            id="no flag means domain",
        ),
        pytest.param(
            "",
            "isolcpus=nohz,managed_irq,4-7",
            Boot(EMPTY, cpus("4-7"), {"nohz", "managed_irq"}),
            id="flags",
        ),
        pytest.param("", "x.isolcpus=1 -- isolcpus=2", Boot(), id="not the kernel's"),
    ],
)
def test_boot_arguments(tmp_path, nohz_full, cmdline, boot):
    write_tree(tmp_path, {f"{CPU}/nohz_full": nohz_full, "proc/cmdline": cmdline})
    assert read_boot(HostPaths(tmp_path)) == boot
