"""Clears our cpusets and puts back kubelet's quotas, from the cgroup tree and the store alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from nri_plugin.allocation.cgroup_paths import ids_in, pod_cgroup, qos_cgroups
from nri_plugin.allocation.records import ClaimRecord, PodRecord
from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.allocation.workload import Qos
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.store import Stored
from nri_plugin.host.sysfs import present_cpus
from nri_plugin.host.systemd import Systemd, allowed_cpus, properties
from nri_plugin.topology.cpuset import EMPTY


async def clear_cpusets(
    cgroups: Cgroups, systemd: Systemd, stored: Stored, *, for_good: bool
) -> list[str]:
    """Return a sentence for each thing given back. Raises Unreachable."""
    paths = [path for root in sorted(stored.roots) for path in _ours_below(cgroups, root)]
    paths += [
        path
        for _, _, claim, path in running_containers(cgroups, stored)
        if claim.confined and not claim.grant.order and stored.roots
    ]
    # Some kernels cannot empty the cpuset of a populated cgroup, so widen each first.
    everything = Setting(present_cpus(cgroups.host.root))
    settings = {path: everything for path in paths if cgroups[path].cpus}
    done = [f"cleared the cpuset of {path}" for path in settings]
    # kubelet's static policy wants these quotas lifted too.
    for pod in stored.pods.values() if for_good else ():
        if pod.quota and (found := cgroups[pod.cgroup].quota) and found[0] == UNLIMITED:
            setting = settings.get(pod.cgroup, Setting())
            settings[pod.cgroup] = setting._replace(quota=pod.quota, period=found[1])
            done.append(f"put back the CPU quota of {pod.cgroup}")

    for path, setting in settings.items():
        with suppress(OSError):
            cgroups.write(path, setting)
            if setting.cpus:
                cgroups[path].cpus = EMPTY
    units = []
    for path in filter(systemd.manages, settings):
        cleared = [allowed_cpus(EMPTY)] if settings[path].cpus else []
        units.append((path, [*cleared, *properties(settings[path]._replace(cpus=EMPTY))]))
    await systemd.set(units)
    if for_good:
        # Those cleared at an earlier standby too: the daemon's sandbox could not remove them.
        systemd.remove_cleared_cpusets()
    return done


def running_containers(
    cgroups: Cgroups, stored: Stored
) -> Iterator[tuple[PodRecord, str, ClaimRecord, str]]:
    """Yield the pod, name, claim and cgroup of each stored container that is still there."""
    for pod in stored.pods.values():
        by_id = {each: path for path in cgroups.children(pod.cgroup) for each in ids_in(path)}
        for name, claim in pod.claims.items():
            if claim.container in by_id:
                yield pod, name, claim, by_id[claim.container]


def _ours_below(cgroups: Cgroups, root: str) -> list[str]:
    """List the QoS cgroups and the Guaranteed pods. Any other child of the root is not ours."""
    pods = [path for path in cgroups.children(root) if pod_cgroup(path)[0] is Qos.GUARANTEED]
    return [*qos_cgroups(root), *pods]
