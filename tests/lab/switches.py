"""Which tasks the kernel really ran on which CPUs, from ftrace's `sched_switch`."""

import re
from contextlib import contextmanager
from typing import NamedTuple

from nri_plugin.topology.cpuset import CpuSet
from tests.lab.pods import SPIN

_TRACEFS = "/sys/kernel/tracing"
_INSTANCE = f"{_TRACEFS}/instances/lab"
_SWITCH = re.compile(r"\[(\d+)\].* next_comm=(.*) next_pid=(\d+)")
_KERNEL_THREADS = "cat /sys/fs/cgroup/cgroup.threads"
_BRIEF_KERNEL_THREADS = ("kworker/", "psimon")
"""These can come and go between two looks. A service that watches its pressure gets a psimon."""


class Switch(NamedTuple):
    cpu: int
    command: str
    pid: int


@contextmanager
def traced(node, cpus):
    """Yield a list that, at the end, has each switch on these CPUs to a user process."""
    switches, kernel = [], node.sh(_KERNEL_THREADS).split()
    node.sh(
        f"[ -e {_TRACEFS}/instances ] || mount -t tracefs none {_TRACEFS}; mkdir {_INSTANCE};"
        f"cd {_INSTANCE}; echo {CpuSet.of(cpus).mask:x} >tracing_cpumask;"
        "echo 'next_pid != 0' >events/sched/sched_switch/filter;"
        "echo 1 >events/sched/sched_switch/enable"
    )
    try:
        yield switches
        text = node.sh(f"echo 0 >{_INSTANCE}/tracing_on; cat {_INSTANCE}/trace")
        kernel += node.sh(_KERNEL_THREADS).split()
    finally:
        node.sh(f"rmdir {_INSTANCE}")
    kept, written = re.search(r"entries-written: (\d+)/(\d+)", text).groups()
    assert kept == written, "the trace has lost events"
    switches += [
        Switch(int(cpu), command, int(pid))
        for cpu, command, pid in _SWITCH.findall(text)
        if pid not in kernel and not command.startswith(_BRIEF_KERNEL_THREADS)
    ]


def threads_of(node, pod, name="app"):
    return set(map(int, node.sh(f"cat {pod.scope(name)}/cgroup.threads").split()))


def start_busy_daemons(node):
    """Start two services that keep waking up and forking, which makes the kernel seek idle CPUs."""
    for unit, script in (("lab-forking", "while sleep 0.05; do :; done"), ("lab-spinning", SPIN)):
        node.sh(f"systemd-run --unit={unit} --property=CPUQuota=20% sh -c '{script}'")
        node.undo.callback(node.sh, f"systemctl stop {unit}")
