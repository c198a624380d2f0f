"""The next step against each cause of noise, given what the pod and the node already have."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

from nri_plugin.allocation.annotations import PREFIX
from nri_plugin.noise.facts import Boot, Subject
from nri_plugin.noise.sources import Cause
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_BOOT_CPU = CpuSet.of([0])
"""It keeps the time, and so its tick."""


class Change(StrEnum):
    """What a remedy changes, the easiest first."""

    REPAIR = "repair"
    """Nothing: what is set should have removed it already."""
    POD = "pod"
    CONFIG = "config"
    BOOT = "boot"
    WORKLOAD = "workload"
    NOTHING = "nothing"


class Remedy(NamedTuple):
    id: str
    change: Change
    text: str


def remedy_for(cause: Cause, subject: Subject, boot: Boot) -> Remedy:
    return _FIXED.get(cause) or _DEPENDENT[cause](subject, boot)


def _annotate(subject: Subject, name: str, value: str, effect: str) -> Remedy:
    text = f'Annotate the pod with {PREFIX}{name}: "{value}". {effect}'
    if name not in subject.allowed:
        text += f" First add {subject.namespace} to allowAnnotations.{name} in the node's config."
    return Remedy(name, Change.POD, text)


def _boot_with(subject: Subject, boot: Boot, argument: str, effect: str) -> Remedy:
    # The kernel wants the same CPUs in nohz_full and isolcpus.
    cpus = subject.cpus | boot.isolcpus | (boot.nohz_full or EMPTY)
    if is_kept := subject.cpus <= subject.isolated:
        cpus |= subject.isolated
    if argument == "nohz_full":
        words = [f"nohz_full={cpus - _BOOT_CPU}"]
        words += [f"isolcpus={_listed(boot.flags, cpus)}"] if boot.flags else []
    else:
        words = [f"isolcpus={_listed(boot.flags | {argument}, cpus)}"]
        words += [f"nohz_full={cpus - _BOOT_CPU}"] if boot.nohz_full else []
    text = f"Boot with {' '.join(words)}. {effect}"
    if not is_kept:
        text += (
            " To get these CPUs again, the pod needs the option prefer-isolated-cpus, and the"
            " node needs them in isolatedCPUs."
        )
    return Remedy(argument, Change.BOOT, text)


def _listed(flags: frozenset[str], cpus: CpuSet) -> str:
    return ",".join([*sorted(flags), str(cpus - _BOOT_CPU)])


def _is_unbalanced(subject: Subject, boot: Boot) -> bool:
    in_a_partition = subject.isolation == "isolated" or not subject.load_balancing
    in_a_partition |= subject.isolation == "partition" and bool(subject.cpus & subject.isolated)
    return (in_a_partition and subject.partitions) or boot.isolates(subject.cpus, "domain")


def _stop_balancing(subject: Subject, boot: Boot) -> Remedy:
    effect = (
        "That ends load balancing on its CPUs, and keeps unbound kernel threads away. It then has"
        " to pin each of its threads."
    )
    if subject.partitions:
        return _annotate(subject, "load-balancing", "false", effect)
    return _boot_with(subject, boot, "domain", effect)


def _quiet(subject: Subject, boot: Boot) -> Remedy:
    if not subject.quiet:
        effect = "Movable interrupts, their softirqs, RPS and unbound work then leave its CPUs."
        return _annotate(subject, "quiet", "true", effect)
    return Remedy(
        "not-moved",
        Change.REPAIR,
        "The pod is quiet, so this should have left. What cannot be moved is among the container's"
        " problems, and what has only just appeared is moved at the next self-check.",
    )


def _device_work(subject: Subject, boot: Boot) -> Remedy:
    if not subject.quiet:
        return _quiet(subject, boot)
    return Remedy(
        "own-traffic",
        Change.WORKLOAD,
        "These follow the interrupts that remain, and its own network and disk calls. Make those"
        " calls from another container, or drive the device from user space.",
    )


def _unbound_work(subject: Subject, boot: Boot) -> Remedy:
    if not subject.quiet:
        return _quiet(subject, boot)
    return Remedy(
        "idle-workers",
        Change.NOTHING,
        "Workers from before the pod was quiet keep their old CPUs, but get no new work.",
    )


def _managed(subject: Subject, boot: Boot) -> Remedy:
    if boot.isolates(subject.cpus, "managed_irq"):
        return _FIXED[Cause.OWN_QUEUE]
    effect = "Only the kernel can move a managed interrupt, and then prefers the other CPUs."
    return _boot_with(subject, boot, "managed_irq", effect)


def _tick(subject: Subject, boot: Boot) -> Remedy:
    if boot.nohz_full is None:
        text = "Only nohz_full stops the tick, and this kernel is built without CONFIG_NO_HZ_FULL."
        return Remedy("other-kernel", Change.BOOT, text)
    if not subject.cpus - _BOOT_CPU <= boot.nohz_full:
        effect = (
            "The tick then stops on a CPU with one runnable thread, and RCU callbacks and other"
            " CPUs' timers leave. Each system call costs a little more."
        )
        return _boot_with(subject, boot, "nohz_full", effect)
    if subject.cpus & _BOOT_CPU:
        text = "CPU 0 always keeps its tick. Add it to reservedSystemCPUs, and make the pod again."
        return Remedy("boot-cpu", Change.CONFIG, text)
    return Remedy(
        "one-thread",
        Change.WORKLOAD,
        "nohz_full covers its CPUs. The tick still runs while one has two runnable threads, and"
        " each timer or sleep of its own ends in an interrupt.",
    )


def _balancing(subject: Subject, boot: Boot) -> Remedy:
    return (_tick if _is_unbalanced(subject, boot) else _stop_balancing)(subject, boot)


def _kernel_thread(subject: Subject, boot: Boot) -> Remedy:
    if not _is_unbalanced(subject, boot):
        return _stop_balancing(subject, boot)
    return Remedy(
        "not-balanced",
        Change.NOTHING,
        "These kernel threads keep their own masks, but the scheduler no longer moves any task to"
        " its CPUs.",
    )


def _host(subject: Subject, boot: Boot) -> Remedy:
    if subject.isolation in ("partition", "isolated") or (
        subject.partitions and not subject.load_balancing
    ):
        text = "A partition should keep these out. The daemon's log says why there is none."
        return Remedy("no-partition", Change.REPAIR, text)
    if subject.isolation == "none":
        text = (
            "Set hostIsolation: slices in the node's config. Host daemons then leave its CPUs."
            " `nri-cpuset doctor` says if that would harm any."
        )
        return Remedy("slices", Change.CONFIG, text)
    text = (
        "hostIsolation: slices covers only system.slice, user.slice, init.scope and the slices of"
        " kubelet and the runtime, and leaves them a minimum of CPUs. Reserve more CPUs, or set"
        " AllowedCPUs on any other unit."
    )
    if subject.partitions:
        text += " hostIsolation: partition covers every process."
    return Remedy("outside-slices", Change.CONFIG, text)


def _own_threads(subject: Subject, boot: Boot) -> Remedy:
    text = "Its own threads take turns on a CPU. Pin each busy one to a CPU of its own"
    text += ", since nothing spreads them here." if _is_unbalanced(subject, boot) else "."
    return Remedy("pin", Change.WORKLOAD, text)


_DEPENDENT: Mapping[Cause, Callable[[Subject, Boot], Remedy]] = {
    Cause.DEVICE: _quiet,
    Cause.DEVICE_WORK: _device_work,
    Cause.UNBOUND_WORK: _unbound_work,
    Cause.MANAGED: _managed,
    Cause.TICK: _tick,
    Cause.BALANCING: _balancing,
    Cause.KERNEL_THREAD: _kernel_thread,
    Cause.HOST: _host,
    Cause.OWN_THREADS: _own_threads,
}
_FIXED: Mapping[Cause, Remedy] = {
    Cause.OTHER_CONTAINER: Remedy(
        "other-container",
        Change.REPAIR,
        "No other container should be allowed on its CPUs. See `nri-cpuset status` and"
        " `nri-cpuset doctor`.",
    ),
    Cause.WATCHDOG: Remedy(
        "watchdog",
        Change.BOOT,
        "Boot with nmi_watchdog=0, or set the sysctl kernel.nmi_watchdog to 0. If it is 0, a"
        " profiler is sampling.",
    ),
    Cause.OWN_QUEUE: Remedy(
        "own-queue",
        Change.WORKLOAD,
        "A managed interrupt whose queue has no other CPU to go to stays. A disk's fires only for"
        " I/O that is started on those CPUs.",
    ),
    Cause.WAKE_UP: Remedy(
        "wake-ups",
        Change.WORKLOAD,
        "These wake a task on its CPUs, or carry a request from the kernel on another. There are"
        " fewer when its threads poll instead of sleeping, and once other tasks have left.",
    ),
    Cause.TLB: Remedy(
        "mappings",
        Change.WORKLOAD,
        "These mostly follow changes to its own memory map. Allocate at the start, use huge pages,"
        " and avoid munmap, mprotect and madvise.",
    ),
    Cause.PREEMPTED: Remedy(
        "preempted",
        Change.WORKLOAD,
        "It gave way to another task: one listed here, or a short-lived one such as an exec probe."
        " sched_yield counts too.",
    ),
    Cause.OWN_DEVICE: Remedy(
        "own-interrupts", Change.NOTHING, f"Its own device's, as {PREFIX}own-interrupts asks."
    ),
    Cause.MOVED: Remedy(
        "moved", Change.NOTHING, "It has been moved, and may fire once more on its old CPU."
    ),
    Cause.SANDBOX: Remedy(
        "sandbox",
        Change.NOTHING,
        "Its own pod's: the pause process, which sleeps, or a sandbox such as gVisor's or Kata's.",
    ),
    Cause.HANDLER: Remedy(
        "handler",
        Change.NOTHING,
        "An interrupt's thread follows its interrupt when that next fires.",
    ),
    Cause.RESCUER: Remedy("rescuer", Change.NOTHING, "Rescuers work only when memory is short."),
    Cause.PER_CPU: Remedy(
        "per-cpu",
        Change.NOTHING,
        "Every CPU has these kernel threads. They run less once interrupts and the tick have left.",
    ),
    Cause.PLATFORM: Remedy(
        "platform", Change.NOTHING, "These come from the processor, the firmware or the hypervisor."
    ),
}
