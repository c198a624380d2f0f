"""Clears our cpusets and puts back kubelet's quotas, from the cgroup tree and the store alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from nri_plugin.allocation.cgroup_paths import (
    ids_in,
    is_monitor,
    parent,
    pod_cgroup,
    qos_cgroups,
    sandbox_cgroup,
)
from nri_plugin.allocation.records import ClaimRecord, PodRecord
from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.allocation.workload import DEFAULT_PERIOD_US, Qos
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.store import Stored
from nri_plugin.host.sysfs import present_cpus
from nri_plugin.host.systemd import Systemd, allowed_cpus, properties
from nri_plugin.host.unit_records import UnitRecords
from nri_plugin.topology.cpuset import EMPTY


async def clear_cpusets(
    cgroups: Cgroups, systemd: Systemd, stored: Stored, *, for_good: bool
) -> list[str]:
    """Clear the cpusets, and return a sentence for each thing given back. Raises Unreachable."""
    paths = [path for root in sorted(stored.roots) for path in _ours_below(cgroups, root)]
    paths += [
        path
        for _, _, claim, path in running_containers(cgroups, stored)
        if claim.confined and not claim.grant.order and stored.roots
    ]
    pods = stored.pods.values() if stored.roots else ()
    paths += filter(None, (sandbox_cgroup(pod.cgroup, pod.sandbox) for pod in pods))
    # Some kernels cannot empty the cpuset of a populated cgroup, so widen each first.
    everything = Setting(present_cpus(cgroups.host.root))
    settings = {path: everything for path in paths if cgroups[path].cpus}
    done = [f"cleared the cpuset of {path}" for path in settings]
    # kubelet's static policy wants these quotas lifted too.
    for pod in stored.pods.values() if for_good else ():
        if pod.quota and (found := cgroups[pod.cgroup].quota) and found[0] == UNLIMITED:
            setting = settings.get(pod.cgroup, Setting())
            period = pod.period or _find_period(cgroups, pod)
            settings[pod.cgroup] = setting._replace(quota=pod.quota, period=period)
            done.append(f"put back the CPU quota of {pod.cgroup}")

    for path, setting in settings.items():
        with suppress(OSError):
            cgroups.write(path, setting)
            for each in cgroups.with_sub_cgroup(path) if setting.cpus else ():
                cgroups[each].cpus = EMPTY
    units, records = [], UnitRecords(cgroups.host)
    # A scope that has a property has no hook's devices left to lose.
    for path in (each for each in settings if systemd.manages(each) or records.has_cpuset(each)):
        cleared = [allowed_cpus(EMPTY)] if settings[path].cpus else []
        units.append((path, [*cleared, *properties(settings[path]._replace(cpus=EMPTY))]))
    await systemd.set(units)
    if for_good:
        # Those cleared at an earlier standby too: the daemon's sandbox could not remove them.
        records.remove_cleared_cpusets()
    return done


def running_containers(
    cgroups: Cgroups, stored: Stored
) -> Iterator[tuple[PodRecord, str, ClaimRecord, str]]:
    """Yield the pod, name, claim and cgroup of each stored container that is still there."""
    for pod in stored.pods.values():
        paths = [path for path in cgroups.children(pod.cgroup) if not is_monitor(path)]
        by_id = {each: path for path in paths for each in ids_in(path)}
        for name, claim in pod.claims.items():
            if claim.container in by_id:
                yield pod, name, claim, by_id[claim.container]


def _find_period(cgroups: Cgroups, pod: PodRecord) -> int:
    """Return kubelet's CFS period, for a record without one.

    systemd writes its default period along with no quota, so look for a cgroup that has a quota.
    """
    root = parent(pod.cgroup)
    for above in (pod.cgroup, root, *qos_cgroups(root)):
        for path in cgroups.children(above):
            quota, period = cgroups[path].quota or (UNLIMITED, DEFAULT_PERIOD_US)
            if quota != UNLIMITED or period != DEFAULT_PERIOD_US:
                return period
    # Its containers are all exclusive, so its quota is about one period for each of their CPUs.
    count = sum(len(claim.grant.restore().cpus) for claim in pod.claims.values() if claim.container)
    is_default = not count or pod.quota // DEFAULT_PERIOD_US == count
    return DEFAULT_PERIOD_US if is_default else pod.quota // count


def _ours_below(cgroups: Cgroups, root: str) -> list[str]:
    """List the QoS cgroups and the Guaranteed pods. Any other child of the root is not ours."""
    pods = [path for path in cgroups.children(root) if pod_cgroup(path)[0] is Qos.GUARANTEED]
    return [*qos_cgroups(root), *pods]
