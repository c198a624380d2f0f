"""What kubelet tells the runtime about a pod and its containers, in NRI's messages."""

from __future__ import annotations

from dataclasses import dataclass

from nri_plugin.allocation.workload import DEFAULT_PERIOD_US
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.nri.annotations import encode_all
from nri_plugin.placement.resources import Resources
from nri_plugin.protos import nri_pb2 as nri

MIN_SHARES, MAX_SHARES = 2, 262144
_MIN_QUOTA_US = 1000


@dataclass(frozen=True, slots=True)
class Cfs:
    """kubelet's `cpuCFSQuota` and `cpuCFSQuotaPeriod`."""

    enabled: bool = True
    period_us: int = DEFAULT_PERIOD_US

    def quota(self, millicpus: int) -> int:
        """Return the microseconds a period for a CPU limit, or 0 for no quota."""
        if not (self.enabled and millicpus):
            return 0
        return max(_MIN_QUOTA_US, millicpus * self.period_us // 1000)


DEFAULT_CFS = Cfs()


def cpu_shares(millicpus: int) -> int:
    return min(max(millicpus * 1024 // 1000, MIN_SHARES), MAX_SHARES)


def linux_resources(requests: Resources, limits: Resources, cfs: Cfs) -> nri.LinuxResources:
    """Convert requests and limits to shares, a quota and bytes. A missing limit is sent as 0."""
    resources = nri.LinuxResources()
    resources.cpu.shares.value = cpu_shares(requests.millicpus)
    resources.cpu.quota.value = cfs.quota(limits.millicpus)
    resources.cpu.period.value = cfs.period_us if cfs.enabled else 0
    resources.memory.limit.value = limits.memory
    return resources


def container_resources(
    pod: PodManifest, container: ContainerManifest, cfs: Cfs = DEFAULT_CFS
) -> nri.LinuxResources:
    """Return the resources with which kubelet creates `container`."""
    return linux_resources(*pod.enforced(container), cfs)


def pod_sandbox(pod: PodManifest, cfs: Cfs = DEFAULT_CFS) -> nri.PodSandbox:
    """Return the part of a sandbox that its manifest decides: names, annotations and totals."""
    sandbox = nri.PodSandbox(name=pod.name, namespace=pod.namespace)
    sandbox.annotations.extend(encode_all(pod.annotations))
    sandbox.linux.pod_resources.CopyFrom(linux_resources(pod.total_requests, pod.total_limits, cfs))
    sandbox.linux.pod_overhead.SetInParent()
    if pod.overhead:
        sandbox.linux.pod_overhead.CopyFrom(linux_resources(pod.overhead, pod.overhead, cfs))
    return sandbox
