"""Compares two samples, and says what each source of noise is."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from nri_plugin.host.interrupts import Interrupt
from nri_plugin.noise.facts import Counter, Sample, Subject, Task

_WRAP = 1 << 32


class Cause(Enum):
    """The kinds of noise that differ in what removes them."""

    DEVICE = auto()
    OWN_DEVICE = auto()
    MOVED = auto()
    """A device's interrupt that is no longer allowed on the CPUs."""
    MANAGED = auto()
    """A managed interrupt that also serves other CPUs."""
    OWN_QUEUE = auto()
    """A managed interrupt that serves only the container's."""
    DEVICE_WORK = auto()
    TICK = auto()
    BALANCING = auto()
    WAKE_UP = auto()
    TLB = auto()
    WATCHDOG = auto()
    PLATFORM = auto()
    OWN_THREADS = auto()
    PREEMPTED = auto()
    SANDBOX = auto()
    OTHER_CONTAINER = auto()
    HOST = auto()
    UNBOUND_WORK = auto()
    KERNEL_THREAD = auto()
    HANDLER = auto()
    RESCUER = auto()
    PER_CPU = auto()


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    cause: Cause
    count: int
    """How often it fired, or for tasks how many switches they made."""
    allowed: int = 0
    """For tasks, how many may run on the CPUs."""
    seen: int = 0
    """How many of those ran, and did so last on the CPUs."""


class Sources(NamedTuple):
    """Each list has the loudest first."""

    interrupts: list[Source]
    softirqs: list[Source]
    involuntary_switches: list[Source]
    tasks: list[Source]
    own_threads: int


_OF_PROCESSOR = {
    Cause.TICK: re.compile("Local timer|arch_timer|riscv-timer|stimer0|Timer broadcast"),
    Cause.WAKE_UP: re.compile("Rescheduling|Function call|IRQ work|Doorbell"),
    Cause.TLB: re.compile("TLB shootdowns"),
    Cause.WATCHDOG: re.compile("Non-maskable|Performance monitoring|arm-pmu"),
}
"""By description, since the architectures abbreviate differently."""
_OF_SOFTIRQ = {
    "TIMER": Cause.TICK,
    "HRTIMER": Cause.TICK,
    "RCU": Cause.TICK,
    "SCHED": Cause.BALANCING,
}
_SLEEPERS = {
    Cause.UNBOUND_WORK: "unbound workers",
    Cause.KERNEL_THREAD: "other kernel threads",
    Cause.HANDLER: "interrupt threads",
    Cause.RESCUER: "workqueue rescuers",
    Cause.PER_CPU: "idle per-CPU threads",
}


def find_sources(
    subject: Subject, before: Sample, after: Sample, routes: Iterable[Interrupt]
) -> Sources:
    owner_of = _owners(subject, {task.cgroup for task in after.tasks.values()})
    own: list[Task] = []
    others: list[Task] = []
    for task in _progress(before, after):
        (others if task.is_kernel or owner_of[task.cgroup] else own).append(task)
    softirqs = (
        Source(name, _OF_SOFTIRQ.get(name, Cause.DEVICE_WORK), count)
        for name, counter in after.softirqs.items()
        if (count := _increase(before.softirqs.get(name), counter))
    )
    return Sources(
        _loudest_first(_interrupts(subject, before, after, routes)),
        _loudest_first(softirqs),
        _loudest_first(_preemptions(own)),
        _loudest_first(_intruders(subject, others, owner_of)),
        len(own),
    )


def _loudest_first(sources: Iterable[Source]) -> list[Source]:
    return sorted(sources, key=lambda each: (-each.count, -each.seen, -each.allowed))


def _increase(before: Counter | None, after: Counter) -> int:
    total = 0
    for cpu, now in after.by_cpu.items():
        then = before.by_cpu.get(cpu, 0) if before else 0
        # A count that fell has wrapped, or else belongs to a new interrupt with an old number.
        total += (now - then) % _WRAP if now >= then or then - now > _WRAP // 2 else now
    return total


def _interrupts(
    subject: Subject, before: Sample, after: Sample, routes: Iterable[Interrupt]
) -> Iterator[Source]:
    """Yield the interrupts that fired, and the devices' that would have fired there."""
    counts = {
        key: _increase(before.interrupts.get(key), counter)
        for key, counter in after.interrupts.items()
    }
    for route in routes:
        key = str(route.number)
        if not route.name or _of_processor(route.name):
            continue
        if (count := counts.pop(key, 0)) or route.allowed & route.effective & subject.cpus:
            yield Source(f"{route.name} (IRQ {key})", _of_device(subject, route), count)
    for key, count in counts.items():
        if count:
            description = after.interrupts[key].description
            other = Cause.DEVICE if key.isdecimal() else Cause.PLATFORM
            yield Source(f"{description} ({key})", _of_processor(description) or other, count)


def _of_processor(description: str) -> Cause | None:
    return next(
        (cause for cause, words in _OF_PROCESSOR.items() if words.search(description)), None
    )


def _of_device(subject: Subject, route: Interrupt) -> Cause:
    if not route.allowed & subject.cpus:
        return Cause.MOVED
    only_ours = route.allowed <= subject.cpus
    if route.managed:
        return Cause.OWN_QUEUE if only_ours else Cause.MANAGED
    return Cause.OWN_DEVICE if only_ours and subject.own_interrupts else Cause.DEVICE


def _progress(before: Sample, after: Sample) -> Iterator[Task]:
    """Yield each task with what it has added to its counters."""
    for thread, now in after.tasks.items():
        # Of one that has only now come to these CPUs, nothing is known to have happened here.
        then = now if thread in before.elsewhere else before.tasks.get(thread)
        if then and now.voluntary >= then.voluntary and now.involuntary >= then.involuntary:
            yield now._replace(
                ticks=now.ticks - then.ticks,
                voluntary=now.voluntary - then.voluntary,
                involuntary=now.involuntary - then.involuntary,
            )
        else:
            yield now  # It is new, though its id may be an old one.


def _has_run(task: Task) -> bool:
    return bool(task.ticks or task.voluntary or task.involuntary)


def _preemptions(own: list[Task]) -> Iterator[Source]:
    running_on: defaultdict[int, int] = defaultdict(int)
    for task in filter(_has_run, own):
        running_on[task.last_cpu] += 1
    counts: defaultdict[tuple[str, Cause], int] = defaultdict(int)
    for task in own:
        cause = Cause.OWN_THREADS if running_on[task.last_cpu] > 1 else Cause.PREEMPTED
        counts[task.name, cause] += task.involuntary
    return (Source(name, cause, count) for (name, cause), count in counts.items() if count)


_Owner = tuple[str, Cause]


def _owners(subject: Subject, cgroups: Iterable[str]) -> dict[str, _Owner | None]:
    """Say whose each cgroup is, with None for the container's own.

    Only the last part of a pod's path is compared: in a cgroup namespace, `proc` shows paths
    relative to the reader's.
    """
    pods = {cgroup.rpartition("/")[2]: name for cgroup, name in subject.pods.items()}
    ours = subject.cgroup.split("/")[-2:]
    siblings = [cgroup.split("/")[-2:] for cgroup in subject.siblings]

    def owner(cgroup: str) -> _Owner | None:
        parts = [part for part in cgroup.split("/") if part not in ("", "..")]
        # The first match counts, since a container can name the cgroups below its own.
        at = next((at for at, part in enumerate(parts) if part in pods), None)
        if at is None:
            in_a_pod = any("kubepods" in part for part in parts)
            return "/".join(parts) or "/", Cause.OTHER_CONTAINER if in_a_pod else Cause.HOST
        if parts[at : at + 2] == ours:
            return None
        is_sandbox = parts[at] == ours[0] and parts[at : at + 2] not in siblings
        return pods[parts[at]], Cause.SANDBOX if is_sandbox else Cause.OTHER_CONTAINER

    return {cgroup: owner(cgroup) for cgroup in cgroups}


def _intruders(
    subject: Subject, tasks: Iterable[Task], owner_of: Mapping[str, _Owner | None]
) -> Iterator[Source]:
    """Group threads by process and owner. Kernel threads are named only if they were seen."""

    def was_seen(task: Task) -> bool:
        return _has_run(task) and task.last_cpu in subject.cpus

    groups: defaultdict[tuple[str, Cause], list[Task]] = defaultdict(list)
    for task in tasks:
        if not task.is_kernel and (owner := owner_of[task.cgroup]):
            groups[f"{task.process} in {owner[0]}", owner[1]].append(task)
        else:
            cause = _of_kernel_thread(subject, task)
            groups[task.name if was_seen(task) else _SLEEPERS[cause], cause].append(task)
    for (name, cause), group in groups.items():
        seen = list(filter(was_seen, group))
        switches = sum(task.voluntary + task.involuntary for task in seen)
        yield Source(name, cause, switches, len(group), len(seen))


def _of_kernel_thread(subject: Subject, task: Task) -> Cause:
    if task.name.startswith("kworker/u"):
        return Cause.UNBOUND_WORK
    if task.name.startswith("kworker/R"):
        return Cause.RESCUER
    if task.name.startswith("irq/"):
        return Cause.HANDLER
    return Cause.PER_CPU if task.allowed <= subject.cpus else Cause.KERNEL_THREAD
