"""The cgroups in which the host's own processes run, under systemd."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from nri_plugin.allocation.cgroup_paths import lineage
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.kernelfile import read_text
from nri_plugin.host.probe import allowed_cpus_of
from nri_plugin.topology.cpuset import CpuSet

USERS = "user.slice"

_ALWAYS = ("system.slice", USERS, "init.scope")
_NODE_SERVICE = re.compile(r"(^|/)(kubelet|containerd|crio|k3s(-agent)?|rke2-\w+)\.service$")


def daemon_cgroups(
    cgroups: Cgroups, roots: Collection[str], earlier: Iterable[str] = ()
) -> list[str]:
    """List systemd's usual three, and those of kubelet and the runtime. None has pods below it.

    Those found `earlier` stay listed, since a service has no cgroup while it is down.
    """
    with_pods = {each for root in roots for each in lineage(root)}
    known = (*_ALWAYS, *earlier)
    found = [path for path in known if path not in with_pods and cgroups.exists(path)]
    for service in filter(_NODE_SERVICE.search, _units(cgroups, "", {*found, *roots})):
        found += [each for each in lineage(service) if each not in with_pods][:1]
    return list(dict.fromkeys(found))


def pinned_services(cgroups: Cgroups, roots: Collection[str], isolated: CpuSet) -> list[str]:
    """Name the host's services that run on fewer CPUs than their slice allows them."""
    proc, pinned = str(cgroups.host.ours("/proc")), []
    for top in daemon_cgroups(cgroups, roots):
        for unit in _units(cgroups, top, ()) if top.endswith(".slice") else [top]:
            if unit.endswith(".service") and top != USERS:
                before = cgroups.effective_cpus(top)
                masks = [allowed_cpus_of(proc, thread) for thread in _threads(cgroups, unit)]
                # A running daemon may have moved the slice meanwhile.
                usual = (before & cgroups.effective_cpus(top)) - isolated
                if any(mask and not usual <= CpuSet.parse_or_empty(mask) for mask in masks):
                    pinned.append(unit.rpartition("/")[2])
    return sorted(pinned)


def _units(cgroups: Cgroups, above: str, left_out: Collection[str]) -> Iterator[str]:
    """Yield what lies in a slice, and in the slices below it."""
    for path in (child.lstrip("/") for child in cgroups.each_child(above)):
        if not path.endswith(".slice"):
            yield path
        elif path not in left_out:
            yield from _units(cgroups, path, left_out)


def _threads(cgroups: Cgroups, unit: str) -> Iterable[str]:
    return (read_text(f"{cgroups.mount}/{unit}/cgroup.threads") or "").split()
