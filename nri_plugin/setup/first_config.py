"""The config that `install` writes: kubelet's own settings, with comments."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS
from nri_plugin.config.kubeconfig import read_login
from nri_plugin.config.kubelet_files import kubelet_reservation
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import KEYS, HostIsolation
from nri_plugin.config.values import CLOSEST, NODE_LIMIT, pairs
from nri_plugin.enforcement.partitions import partitions_supported, wanted_isolation
from nri_plugin.errors import UserError
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.daemon_cgroups import pinned_services
from nri_plugin.host.discovery.kubelet import Kubelet
from nri_plugin.host.kernel import erases_thread_masks, kernel_version
from nri_plugin.host.sysfs import read_machine
from nri_plugin.placement.policy import CpuOption, Policy
from nri_plugin.topology.machine import Machine
from nri_plugin.wording import printable, some

HEADER = "# nri-cpuset's settings, first written by `nri-cpuset install` from kubelet's own."
"""The line by which `uninstall` knows our file, whichever version wrote it. It must not change."""
_INTRODUCTION = """\
# After a change: nri-cpuset doctor && systemctl reload nri-cpuset
# docs/configuration.md describes every key."""
_KNOWN_OPTIONS = {
    "cpuManagerPolicyOptions": tuple(CpuOption),
    "topologyManagerPolicyOptions": (CLOSEST, NODE_LIMIT),
}


def carried_over(kubelet: Kubelet | None, machine: Machine, *, was_static: bool) -> dict[str, Any]:
    """Return those of kubelet's settings that mean the same in our config."""
    theirs = kubelet.settings if kubelet else {}
    ours: dict[str, Any] = {}
    listed, amount = kubelet_reservation(theirs)
    if listed:
        ours["reservedSystemCPUs"] = theirs["reservedSystemCPUs"]
    elif amount:
        for key in ("kubeReserved", "systemReserved"):
            if cpu := dict(pairs(theirs.get(key) or {})).get("cpu"):
                ours[key] = {"cpu": cpu}
    lowest_cpu = (machine.online - machine.isolated or machine.online).lowest
    ours = ours or {"reservedSystemCPUs": str(lowest_cpu)}

    copied = ["cpuManagerPolicyOptions"]
    # kubelet's `none` is its default, not a wish for scattered CPUs.
    if theirs.get("topologyManagerPolicy", "none") != "none":
        copied += ["topologyManagerPolicy", "topologyManagerScope", "topologyManagerPolicyOptions"]
    if theirs.get("memoryManagerPolicy") == "Static":
        copied += ["memoryManagerPolicy", "reservedMemory"]
    ours |= {key: theirs[key] for key in copied if theirs.get(key)}
    for key, known in _KNOWN_OPTIONS.items():
        options = {name: value for name, value in pairs(ours.pop(key, {})) if name in known}
        ours |= {key: options} if options else {}
    if was_static and machine.isolated - listed:
        # kubelet's static policy hands out isolated CPUs like any others.
        ours.setdefault("cpuManagerPolicyOptions", {})[CpuOption.PREFER_ISOLATED.value] = True
    if kubelet and kubelet.root:
        ours["kubeletRoot"] = kubelet.root
    return ours


def kubelets_credentials(host: HostPaths, kubelet: Kubelet | None) -> dict[str, str]:
    """Return the `kubeconfig` setting for kubelet's own, or nothing if we should not use that."""
    if not (kubelet and (path := Path(kubelet.kubeconfig)).is_absolute()):
        return {}
    # A file that cannot be read yet is what TLS bootstrap will write.
    with suppress(UserError):
        # The program would run inside our sandbox and our memory limit.
        if read_login(host, path).runs_program:
            return {}
    return {"kubeconfig": str(path)}


def first_isolation(host: HostPaths, policy: Policy, *, had_slices: bool = False) -> HostIsolation:
    """Choose `slices` where `auto` would make no partitions, unless it is new and may do harm."""
    auto = wanted_isolation(HostIsolation.AUTO, policy)
    if auto.makes_partitions and partitions_supported(host.root):
        return HostIsolation.AUTO
    return HostIsolation.SLICES if had_slices or not against_slices(host) else HostIsolation.AUTO


def against_slices(host: HostPaths) -> str:
    """Say what `hostIsolation: slices` could break on this node, if anything."""
    if not kernel_version(host) or erases_thread_masks(host):
        return "before Linux 6.2, a change of their CPUs erases host threads' own pinning"
    if pinned := pinned_services(Cgroups(host), USUAL_ROOTS, read_machine(host.root).isolated):
        names = some(map(printable, pinned))
        return f"these services pin themselves, and would lose CPUs that pods get: {names}"
    return ""


def unknown_options(kubelet: Kubelet) -> list[str]:
    """List kubelet's policy options that we do not have, such as those of a newer kubelet."""
    return [
        str(name)
        for key, known in _KNOWN_OPTIONS.items()
        for name, _ in pairs(kubelet.settings.get(key) or {})
        if name not in known
    ]


def config_text(settings: Mapping[str, Any]) -> str:
    """Write `settings` as a config file, with a comment on each and examples of the rest."""
    blocks = [f"{HEADER}\n{_INTRODUCTION}\n"]
    for name, key in KEYS.items():
        note = f"# {key.note}\n" if key.note else ""
        if name in settings:
            blocks.append(note + _dumped(name, settings[name]))
        elif key.example is not None:
            lines = _dumped(name, key.example).splitlines(keepends=True)
            blocks.append(note + "".join(f"#{line}" for line in lines))
    return "\n".join(blocks)


def _dumped(key: str, value: object) -> str:
    return yaml.safe_dump({key: value}, sort_keys=False)
