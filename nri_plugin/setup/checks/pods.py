"""Checks of the cgroups and the CPUs that kubelet gives to pods."""

from __future__ import annotations

import math
from pathlib import PurePosixPath

from nri_plugin.config.kubelet_files import kubelet_reservation
from nri_plugin.placement.policy import CpuOption
from nri_plugin.setup.checks.finding import Finding, fail, ok, warn
from nri_plugin.setup.checks.kubelet import NOT_FOUND, edit_kubelet
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.wording import counted


def pod_cgroups(node: NodeFacts) -> Finding:
    if node.kubelet and node.kubelet.is_off("cgroupsPerQOS"):
        return fail(
            "kubelet has cgroupsPerQOS off, so pods have no cgroups and none is ever pinned",
            "Drain the node, since its pods have to start anew.\n"
            + edit_kubelet(node, {"cgroupsPerQOS": "true"}),
        )
    for root in node.pod_roots.values():
        name = root.name.removesuffix(".slice")
        if any(node.host.has(str(root / each)) for each in ("system", f"{name}-system.slice")):
            return warn(
                f"kubelet has a system partition in {root}, whose pods nri-cpuset does not support",
                "Turn kubelet's system partition off on this node.",
            )
    if not node.pod_roots:
        return ok("none yet, since kubelet has not started")
    return ok(", ".join(map(str, node.pod_roots.values())))


def cpu_quota(node: NodeFacts) -> Finding:
    if node.kubelet is None:
        return NOT_FOUND
    if node.kubelet.is_off("cpuCFSQuota"):
        return warn(
            "kubelet has cpuCFSQuota off, so the runtime shows no CPU limits: a container gets at "
            "most 256 CPUs, and under pod-level resources one that may burst is pinned",
            "Exclusive containers have no quota in any case.\n"
            + edit_kubelet(node, {"cpuCFSQuota": "true"}),
        )
    return ok("the runtime shows containers' CPU limits")


def usable_cpus(node: NodeFacts) -> Finding:
    """Check that a pod without annotations can have the CPUs that the scheduler counts."""
    rules = node.rules
    unreserved = rules.machine.online - rules.reserved
    lost, causes, fixes = EMPTY, [], []
    for cgroup, allowed in _cpusets_above_pods(node).items():
        if outside := unreserved - allowed:
            lost |= outside
            causes.append(f"{cgroup} confines all pods to {allowed}")
            fixes.append(f"Widen the cpuset of {cgroup}.")
    isolated = unreserved & rules.isolated
    if isolated and CpuOption.PREFER_ISOLATED not in rules.policy.options:
        lost |= isolated
        causes.append(f"{isolated} are isolated")
        fixes.append(
            f"In {node.config_path}, add to cpuManagerPolicyOptions:\n"
            f"    {CpuOption.PREFER_ISOLATED}: true"
        )
    if not lost:
        return ok("any pod can have any CPU that is not reserved")

    listed, amount = kubelet_reservation(node.kubelet.settings if node.kubelet else {})
    uncounted = len(listed) or math.ceil(amount)
    if uncounted >= len(rules.reserved | lost):
        return ok(f"{' and '.join(causes)}, but kubelet reserves enough to cover that")
    fixes.append(
        "Or keep them from the scheduler, in kubelet's config and in ours:\n"
        f'    reservedSystemCPUs: "{rules.reserved | lost}"'
    )
    return fail(
        f"the scheduler counts {counted(len(lost), 'CPU')} that no plain pod can have: "
        + " and ".join(causes),
        "\n".join(fixes),
    )


def _cpusets_above_pods(node: NodeFacts) -> dict[PurePosixPath, CpuSet]:
    """Read the cpusets that are set on the ancestors of the pods' root."""
    # Not the effective sets, which also lack the CPUs of our own partitions.
    return {
        cgroup: allowed
        for root in node.pod_roots.values()
        for cgroup in root.parents
        if (allowed := CpuSet.parse_or_empty(node.host.text(f"{cgroup}/cpuset.cpus").strip()))
    }
