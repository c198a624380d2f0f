"""The config that `install` writes: kubelet's own settings, with comments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from nri_plugin.config.kubelet_files import kubelet_reservation
from nri_plugin.config.values import pairs
from nri_plugin.host.discovery.kubelet import Kubelet

HEADER = "# nri-cpuset's settings, first written by `nri-cpuset install` from kubelet's own."
"""`uninstall` knows our file by this line, whichever version wrote it, so it must not change."""
_INTRODUCTION = """\
# After a change: nri-cpuset doctor && systemctl reload nri-cpuset
# docs/configuration.md describes every key."""

# A comment, and the example to show where kubelet has no such setting.
_NOTES: Mapping[str, tuple[str, object]] = {
    "reservedSystemCPUs": ("Never given exclusively. Keep this the same as kubelet's.", None),
    "kubeReserved": ("CPUs are reserved by amount, as in kubelet. Keep this the same.", None),
    "systemReserved": ("CPUs are reserved by amount, as in kubelet. Keep this the same.", None),
    "cpuManagerPolicyOptions": (
        "kubelet's CPU options, and prefer-isolated-cpus and idle-siblings.",
        {"full-pcpus-only": True},
    ),
    "topologyManagerPolicy": ("none, best-effort, restricted or single-numa-node.", "best-effort"),
    "topologyManagerScope": ("container or pod.", "container"),
    "topologyManagerPolicyOptions": ("kubelet's topology options.", None),
    "memoryManagerPolicy": ("Static also binds memory to the CPUs' NUMA nodes.", "None"),
    "reservedMemory": ("Memory of each NUMA node that is not for pods.", None),
    "placement": ("aligned gives the tightest fit; kubelet gives kubelet's cpusets.", "aligned"),
    "hostIsolation": (
        "Keeps host daemons off exclusive CPUs: auto, partition, isolated or none.",
        "auto",
    ),
    "kubeletRoot": ("kubelet's --root-dir.", None),
    "metricsAddress": ("Serves /metrics and /healthz. Empty turns them off.", "127.0.0.1:9437"),
}


def carried_over(kubelet: Kubelet | None, lowest_cpu: int) -> dict[str, Any]:
    """kubelet's settings that mean the same in our config."""
    theirs = kubelet.settings if kubelet else {}
    ours: dict[str, Any] = {}
    listed, amount = kubelet_reservation(theirs)
    if listed:
        ours["reservedSystemCPUs"] = theirs["reservedSystemCPUs"]
    elif amount:
        for key in ("kubeReserved", "systemReserved"):
            if cpu := dict(pairs(theirs.get(key) or {})).get("cpu"):
                ours[key] = {"cpu": cpu}
    ours = ours or {"reservedSystemCPUs": str(lowest_cpu)}

    copied = ["cpuManagerPolicyOptions"]
    # kubelet's `none` is its default, not a wish for scattered CPUs.
    if theirs.get("topologyManagerPolicy", "none") != "none":
        copied += ["topologyManagerPolicy", "topologyManagerScope", "topologyManagerPolicyOptions"]
    if theirs.get("memoryManagerPolicy") == "Static":
        copied += ["memoryManagerPolicy", "reservedMemory"]
    ours |= {key: theirs[key] for key in copied if theirs.get(key)}
    if kubelet and kubelet.root:
        ours["kubeletRoot"] = kubelet.root
    return ours


def config_text(settings: Mapping[str, Any]) -> str:
    blocks = [f"{HEADER}\n{_INTRODUCTION}\n"]
    for key, (note, example) in _NOTES.items():
        if key in settings:
            blocks.append(f"# {note}\n{_dumped(key, settings[key])}")
        elif example is not None:
            lines = _dumped(key, example).splitlines(keepends=True)
            blocks.append(f"# {note}\n" + "".join(f"#{line}" for line in lines))
    blocks += [_dumped(key, value) for key, value in settings.items() if key not in _NOTES]
    return "\n".join(blocks)


def _dumped(key: str, value: object) -> str:
    return yaml.safe_dump({key: value}, sort_keys=False)
