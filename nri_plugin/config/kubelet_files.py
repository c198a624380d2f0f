"""What kubelet's config and its state file say."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import msgspec

from nri_plugin.config import values
from nri_plugin.config.schema import Config, read_settings
from nri_plugin.topology.cpuset import EMPTY, CpuSet

# kubelet's --root-dir does not move this directory.
DEVICE_MANAGER = "var/lib/kubelet/device-plugins"
RESERVING_KEYS = ("reservedSystemCPUs", "kubeReserved", "systemReserved")


def read_kubelet_config(path: Path) -> dict[str, Any]:
    """Read one of kubelet's config files. As in kubelet, a repeated key has its last value."""
    return read_settings(path, on_repeat=lambda _key, _earlier, later: later)


def kubelet_reservation(settings: Mapping[str, object]) -> tuple[CpuSet, Fraction]:
    """Return the list and the amount of CPUs in kubelet's settings. Raises ValueError."""
    with values.within("reservedSystemCPUs"):
        written = settings.get("reservedSystemCPUs")
        listed = EMPTY if written is None else values.cpus(written)
    amount = Fraction(0)
    for key in ("kubeReserved", "systemReserved"):
        with values.within(key):
            amount += values.amount(dict(values.pairs(settings.get(key) or {})).get("cpu") or 0)
    return listed, amount


def kubelet_is_static(config: Config) -> bool:
    """Whether kubelet's own CPU manager is pinning containers."""
    try:
        data = (config.kubelet_root / "cpu_manager_state").read_bytes()
        return msgspec.json.decode(data, type=dict[str, object]).get("policyName") == "static"
    except (OSError, ValueError, msgspec.DecodeError):
        return False
