"""NRI's messages to our types, and our decisions to its replies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nri_plugin.allocation.cgroup_paths import container_cgroup, pod_cgroup
from nri_plugin.allocation.settings import Setting, Update
from nri_plugin.allocation.workload import (
    DEFAULT_PERIOD_US,
    LEAST_QUOTA_US,
    MOST_BY_SHARES,
    ContainerSpec,
    Device,
    Phase,
    PodSpec,
    Qos,
    ResizeRequest,
    Size,
)
from nri_plugin.nri.annotations import decode_ours
from nri_plugin.placement.resources import hugepage_name
from nri_plugin.protos import nri_pb2
from nri_plugin.topology.cpuset import CpuSet

EVENTS = {
    1: "RunPodSandbox",
    2: "StopPodSandbox",
    3: "RemovePodSandbox",
    4: "CreateContainer",
    6: "StartContainer",
    7: "PostStartContainer",
    8: "UpdateContainer",
    9: "PostUpdateContainer",
    10: "StopContainer",
    11: "RemoveContainer",
}
"""What we subscribe to. Numbers above 11 would make older runtimes hang up."""

SUBSCRIPTION = nri_pb2.ConfigureResponse(
    events=sum(1 << (number - 1) for number in EVENTS)
).SerializeToString()
MORE = nri_pb2.SynchronizeResponse(more=True).SerializeToString()

NOTICE_MOUNT = "/run/nri-cpuset"

_NO_SETTING = Setting()
_FEWEST_SHARES, _MOST_SHARES = 2, 262144
RESTARTS = "io.kubernetes.container.restartCount"
_ASKS_FOR_HOOK = b"_VISIBLE_DEVICES="
"""As in NVIDIA_VISIBLE_DEVICES."""
_PAGE_SIZE = re.compile(r"([0-9]{1,6})([KMG])B")


def pod_uid(pod: nri_pb2.PodSandbox) -> str:
    return pod.uid or pod.id


def pod_spec(pod: nri_pb2.PodSandbox) -> PodSpec:
    linux, annotations = pod.linux, decode_ours(pod.annotations)
    qos, cgroup = pod_cgroup(linux.cgroup_parent)
    overhead = size_of(linux.pod_overhead)
    total = size_of(linux.pod_resources)
    spec = PodSpec(pod_uid(pod), pod.namespace, pod.name, pod.id, qos, cgroup, annotations, total)
    spec.overhead_quota, spec.overhead_millicpus = overhead.quota, overhead.millicpus
    spec.overhead_memory = overhead.memory
    return spec


def container_spec(container: nri_pb2.Container, pod: PodSpec, phase: Phase) -> ContainerSpec:
    linux, container_id = container.linux, container.id
    resources = linux.resources
    cpu = resources.cpu
    cgroup = container_cgroup(pod.cgroup, linux.cgroups_path, container_id)
    spec = ContainerSpec(
        container_id, container.name, size_of(resources), pod.sandbox, cgroup, phase
    )
    if cpu.cpus:
        spec.cpus = CpuSet.parse_or_empty(cpu.cpus)
    if pod.qos is Qos.GUARANTEED:
        if phase is not Phase.CREATED and _is_bare(spec.size):
            spec.bare, spec.size = True, _sized_by_limit(spec.size)
        restarts = container.annotations.get(RESTARTS, "")
        spec.restarts = int(restarts[:9]) if restarts.isdecimal() else 0
        spec.hooked = is_hooked(container)
        if cpu.mems:
            spec.mems = CpuSet.parse_or_empty(cpu.mems)
        if resources.hugepage_limits:
            # kubelet sends limits of 0 with every resize, whatever the container has.
            pages = _hugepages(resources.hugepage_limits)
            spec.hugepages = pages if pages or phase is Phase.CREATED else None
        if linux.devices:
            spec.devices = tuple(Device(d.type, d.major, d.minor, d.path) for d in linux.devices)
    return spec


def is_hooked(container: nri_pb2.Container) -> bool:
    """Whether its spec has OCI hooks, or its environment asks a wrapper of runc to add one.

    The environment can have any number of entries, so it is searched without being decoded.
    """
    return bool(container.hooks) or _ASKS_FOR_HOOK in container.SerializeToString()


def phase_of(container: nri_pb2.Container) -> Phase:
    return Phase.CREATED if container.state == nri_pb2.CONTAINER_CREATED else Phase.RUNNING


def size_of(resources: nri_pb2.LinuxResources) -> Size:
    cpu = resources.cpu
    shares, quota = cpu.shares.value, max(cpu.quota.value, 0)
    period = cpu.period.value or DEFAULT_PERIOD_US
    millicpus = -(-shares * 1000 // 1024) if shares > _FEWEST_SHARES else 0
    if shares >= _MOST_SHARES:
        millicpus = max(MOST_BY_SHARES, quota * 1000 // period)
    return Size(millicpus, max(resources.memory.limit.value, 0), quota, period)


def resize_request(event: nri_pb2.Event, qos: Qos) -> ResizeRequest:
    """Decode an UpdateContainer, in which 0 means unchanged."""
    size, cpu = size_of(event.linux_resources), event.linux_resources.cpu
    sets_cpu = bool(cpu.shares.value) and not (qos is Qos.GUARANTEED and _is_blank(cpu))
    bare = qos is Qos.GUARANTEED and sets_cpu and _is_bare(size)
    return ResizeRequest(
        (_sized_by_limit(size) if bare else size).millicpus if sets_cpu else None,
        size.memory or None,
        size.quota if cpu.quota.value else None,
        cpu.period.value or None,
        CpuSet.parse_or_empty(cpu.cpus),
        size_of(event.container.linux.resources),
        bare,
    )


def _is_blank(cpu: nri_pb2.LinuxCPU) -> bool:
    """Whether an update has neither a request nor a limit, from a kubelet that sends limits.

    A kubelet that has lost its record of a container resizes it as if from nothing: first its
    memory, with these values, and then its CPU. No Guaranteed container can ask for them.
    """
    return cpu.shares.value == _FEWEST_SHARES and bool(cpu.period.value) and not cpu.quota.value


def _is_bare(size: Size) -> bool:
    """Whether a size has limits but no shares. A tiny request has none either, but a tiny limit."""
    return not size.millicpus and (
        size.quota > LEAST_QUOTA_US or bool(size.memory and not size.quota)
    )


def _sized_by_limit(size: Size) -> Size:
    return size._replace(millicpus=size.quota * 1000 // size.period)


def _hugepages(limits: Iterable[nri_pb2.HugepageLimit]) -> dict[str, int]:
    return {
        hugepage_name(int(size[1]) << 10 * " KMG".index(size[2])): each.limit
        for each in limits
        if each.limit and (size := _PAGE_SIZE.fullmatch(each.page_size))
    }


def creation_reply(setting: Setting, notices: Path | None, updates: Sequence[Update]) -> bytes:
    if setting == _NO_SETTING and not (notices or updates):
        return b""
    reply = nri_pb2.CreateContainerResponse()
    _fill(reply.adjust.linux.resources.cpu, setting)
    if notices:
        options = ["rbind", "ro", "nosuid", "nodev", "noexec"]
        reply.adjust.mounts.add(
            destination=NOTICE_MOUNT, type="bind", source=str(notices), options=options
        )
    _add_updates(reply, updates)
    return reply.SerializeToString()


def updates_reply(updates: Iterable[Update], own: Update | None = None) -> bytes:
    """Encode updates. `own` is for the container being resized, and must not fail quietly."""
    reply = nri_pb2.UpdatesResponse()
    _add_updates(reply, updates)
    if own and (own.setting.cpus or own.setting.mems):
        _fill(reply.update.add(container_id=own.container_id).linux.resources.cpu, own.setting)
    return reply.SerializeToString()


def _add_updates(
    reply: nri_pb2.CreateContainerResponse | nri_pb2.UpdatesResponse, updates: Iterable[Update]
) -> None:
    for container_id, setting in updates:
        # Without the flag, CRI-O fails the request that merely carries them.
        entry = reply.update.add(container_id=container_id, ignore_failure=True)
        _fill(entry.linux.resources.cpu, setting)


def _fill(cpu: nri_pb2.LinuxCPU, setting: Setting) -> None:
    if setting.cpus:
        cpu.cpus = str(setting.cpus)
    if setting.mems:
        cpu.mems = str(setting.mems)
    if setting.quota:
        cpu.quota.value = setting.quota
