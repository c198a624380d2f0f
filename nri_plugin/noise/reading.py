"""Reads the kernel's counters for some CPUs, from `proc` and sysfs."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from nri_plugin.config.paths import HostPaths
from nri_plugin.errors import UserError
from nri_plugin.host.kernelfile import names_in, read_text
from nri_plugin.noise.facts import Boot, Counter, Sample, Task
from nri_plugin.topology.cpuset import CpuSet

_PF_KTHREAD = 0x00200000
# A thread names itself, but the kernel escapes line breaks in `status`.
_ALLOWED = re.compile(r"\nCpus_allowed_list:(.*)")
_SWITCHES = re.compile(r"\nvoluntary_ctxt_switches:\s*(\d+)\s+nonvoluntary_ctxt_switches:\s*(\d+)")
_parse_cpulist = cache(CpuSet.parse_or_empty)


def read_boot(host: HostPaths) -> Boot:
    nohz_full = read_text(str(host.ours("/sys/devices/system/cpu/nohz_full")))
    # What follows `--` is for init.
    arguments = (read_text(str(host.ours("/proc/cmdline"))) or "").partition(" -- ")[0]
    flags: set[str] = set()
    lists = []
    for named, cpulist in re.findall(r"(?<!\S)isolcpus=((?:[a-z_]+,)*)(\S+)", arguments):
        flags.update(named.split(",")[:-1] or ["domain"])
        lists.append(CpuSet.parse_or_empty(cpulist))
    return Boot(
        None if nohz_full is None else CpuSet.parse_or_empty(nohz_full),
        CpuSet.union(lists),
        frozenset(flags),
    )


def watch(host: HostPaths, cpus: CpuSet, seconds: float) -> tuple[Sample, Sample]:
    """Sample the counters twice, `seconds` apart."""
    proc = str(host.ours("/proc"))

    def counters() -> tuple[dict[str, Counter], dict[str, Counter]]:
        return read_counters(f"{proc}/interrupts", cpus), read_counters(f"{proc}/softirqs", cpus)

    with _away_from(cpus):
        # The tasks take longest to read, so they go outside the time that the rates are over.
        tasks = read_tasks(proc, cpus)
        end = time.monotonic() + seconds
        before = Sample(*counters(), *tasks)
        time.sleep(max(end - time.monotonic(), 0))
        return before, Sample(*counters(), *read_tasks(proc, cpus))


@contextmanager
def _away_from(cpus: CpuSet) -> Iterator[None]:
    """Keep this process off the CPUs, where it would disturb the container and count itself."""
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, usual - set(cpus) or usual)
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


def read_counters(path: str, cpus: CpuSet) -> dict[str, Counter]:
    """Read a table with a column for each CPU. Offline CPUs may have none."""
    try:
        heading, *lines = _whole(path).split("\n")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    numbers = [int(number) for number in re.findall(r"CPU(\d+)", heading)]
    columns = {cpu: column for column, cpu in enumerate(numbers) if cpu in cpus}
    if not columns:
        raise UserError(f"{path} has no column for CPUs {cpus}")
    counters, width = {}, len(numbers)
    for line in lines:
        key, _, rest = line.partition(":")
        cells = rest.split(None, width)
        # A row such as ERR has one number for the whole machine.
        with suppress(IndexError, ValueError):
            if cells[width - 1].isdecimal():
                by_cpu = {cpu: int(cells[column]) for cpu, column in columns.items()}
                counters[key.strip()] = Counter(by_cpu, " ".join("".join(cells[width:]).split()))
    return counters


def read_tasks(proc: str, cpus: CpuSet) -> tuple[dict[int, Task], set[int]]:
    """Return the threads that are allowed on `cpus`, and the ids of the others."""
    tasks, elsewhere = {}, set()
    for pid in filter(str.isdecimal, names_in(proc)):
        process = None
        for thread in names_in(f"{proc}/{pid}/task"):
            directory = f"{proc}/{pid}/task/{thread}"
            with suppress(OSError):  # It has exited.
                status = _whole(f"{directory}/status")
                allowed, switches = _ALLOWED.search(status), _SWITCHES.search(status)
                if not (allowed and switches and (mask := _parse_cpulist(allowed[1])) & cpus):
                    elsewhere.add(int(thread))
                    continue
                name, _, rest = _whole(f"{directory}/stat").partition("(")[2].rpartition(")")
                # proc(5) numbers the fields from 1, and the first after the name is 3.
                stat = ["", "", "", *rest.split()]
                if len(stat) <= 39 or stat[3] in "ZX":  # The dead keep their last mask.
                    continue
                process = process or _process(f"{proc}/{pid}")
                tasks[int(thread)] = Task(
                    name,
                    *process,
                    is_kernel=bool(int(stat[9]) & _PF_KTHREAD),
                    allowed=mask,
                    last_cpu=int(stat[39]),
                    ticks=int(stat[14]) + int(stat[15]),
                    voluntary=int(switches[1]),
                    involuntary=int(switches[2]),
                )
    return tasks, elsewhere


def _process(directory: str) -> tuple[str, str]:
    """Return a process's name and its cgroup."""
    unified = re.search(r"^0::(.*)", _whole(f"{directory}/cgroup"), re.MULTILINE)
    return _whole(f"{directory}/comm").removesuffix("\n"), unified[1] if unified else ""


def _whole(path: str) -> str:
    """Read a file of any size. Even `status` is long, for a process with many groups."""
    with open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")
