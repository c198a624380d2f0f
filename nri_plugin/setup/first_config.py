"""The config that `install` writes: kubelet's own settings, with comments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from nri_plugin.config.kubelet_files import kubelet_reservation
from nri_plugin.config.schema import KEYS
from nri_plugin.config.values import pairs
from nri_plugin.host.discovery.kubelet import Kubelet

HEADER = "# nri-cpuset's settings, first written by `nri-cpuset install` from kubelet's own."
"""`uninstall` knows our file by this line, whichever version wrote it, so it must not change."""
_INTRODUCTION = """\
# After a change: nri-cpuset doctor && systemctl reload nri-cpuset
# docs/configuration.md describes every key."""


def carried_over(kubelet: Kubelet | None, lowest_cpu: int) -> dict[str, Any]:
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
