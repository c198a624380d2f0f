"""The daemon's settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Any

from nri_plugin.config import values
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.userfile import is_absent, read_bounded
from nri_plugin.config.yamlfile import OnRepeat, read_mapping
from nri_plugin.placement.policy import Policy, Scope, Strategy, TopologyPolicy
from nri_plugin.placement.resources import Booking
from nri_plugin.topology.cpuset import CpuSet

DEFAULT_PATH = Path("/etc/nri-cpuset/config.yaml")
MAX_BYTES = 1 << 20
PATH_KEYS = ("nriSocket", "hostRoot", "kubeletRoot", "kubeletConfig", "stateDir", "runDir")


class HostIsolation(StrEnum):
    AUTO = "auto"
    PARTITION = "partition"
    ISOLATED = "isolated"
    NONE = "none"


@dataclass(frozen=True, slots=True)
class Config:
    """Paths are as this process opens them: `hostRoot` is already applied where it belongs."""

    reserved_cpus: CpuSet | None = None
    reserved_amount: Fraction = Fraction(0)
    """The CPUs of `kubeReserved` and `systemReserved` together."""
    isolated_cpus: CpuSet | None = None
    policy: Policy = field(default_factory=Policy)
    reserved_memory: Booking = field(default_factory=dict)
    host_isolation: HostIsolation = HostIsolation.AUTO
    nri_socket: Path = Path("/var/run/nri/nri.sock")
    host_root: Path = Path("/")
    kubelet_root: Path = Path("/var/lib/kubelet")
    kubelet_config: Path = Path("/var/lib/kubelet/config.yaml")
    state_dir: Path = Path("/var/lib/nri-cpuset")
    run_dir: Path = Path("/run/nri-cpuset")
    metrics_address: tuple[str, int] | None = ("127.0.0.1", 9437)
    source: str = field(default="the config", compare=False)
    """What errors call it."""

    @property
    def host(self) -> HostPaths:
        return HostPaths(self.host_root)


def on_host(host_root: Path, path: Path | str) -> Path:
    """Where this process finds a path of the host. `..` never leads out of `host_root`."""
    return host_root / os.path.normpath(f"/{path}").lstrip("/")


KEYS: Mapping[str, Callable[[object], object]] = {
    "reservedSystemCPUs": values.cpus,
    "kubeReserved": values.reserved_cpu_amount,
    "systemReserved": values.reserved_cpu_amount,
    "isolatedCPUs": values.cpus,
    "cpuManagerPolicyOptions": values.cpu_options,
    "topologyManagerPolicy": values.member(TopologyPolicy),
    "topologyManagerScope": values.member(Scope),
    "topologyManagerPolicyOptions": values.prefers_closest,
    "memoryManagerPolicy": lambda value: values.one_of(value, ("None", "Static")) == "Static",
    "reservedMemory": values.reserved_memory,
    "placement": values.member(Strategy),
    "hostIsolation": values.member(HostIsolation),
    **dict.fromkeys(PATH_KEYS, values.path),
    "metricsAddress": values.address,
    # These come along when kubelet's settings are pasted, and have no effect.
    "cpuManagerPolicy": lambda value: values.one_of(value, ("static", "none")),
    "cpuManagerReconcilePeriod": values.text,
    "featureGates": values.pairs,
    "apiVersion": values.text,
    "kind": values.text,
}


def load_config(path: Path | None) -> Config:
    """Read a file that must exist or, given None, the default one if there is one."""
    if path is None and is_absent(DEFAULT_PATH):
        return Config()
    path = path or DEFAULT_PATH
    return config_from(read_settings(path), path)


def read_settings(path: Path, on_repeat: OnRepeat | None = None) -> dict[str, Any]:
    """The keys of our config or of kubelet's, not yet judged."""
    return read_mapping(read_bounded(path, MAX_BYTES), str(path), on_repeat)


def paths_from(content: Mapping[str, object], path: Path) -> Config:
    """A config of which only the paths count, so that a mistake in another key does not matter."""
    wanted = {key.casefold() for key in PATH_KEYS}
    return config_from({k: v for k, v in content.items() if k.casefold() in wanted}, path)


def config_from(content: Mapping[str, object], path: Path, host_root: Path = Path("/")) -> Config:
    """`path` names the file in errors, and relative paths start beside it."""
    settings: dict[str, Any] = {"hostRoot": host_root}
    with values.in_file(path):
        for key, value in values.keyed(content.items(), KEYS).items():
            # A key without a value is as good as absent, but an empty address means off.
            if value is not None or key == "metricsAddress":
                with values.within(key):
                    settings[key] = KEYS[key](value)
    return _config(settings, path)


def _config(settings: Mapping[str, Any], path: Path) -> Config:
    default, directory = Config(), path.absolute().parent
    root = directory / settings["hostRoot"]
    kubelet_root = Path("/", settings.get("kubeletRoot", default.kubelet_root))

    def own(key: str, default: Path) -> Path:
        return directory / Path(settings[key]) if key in settings else on_host(root, default)

    return Config(
        # kubelet, too, takes an empty list for none given.
        reserved_cpus=settings.get("reservedSystemCPUs") or None,
        reserved_amount=settings.get("kubeReserved", default.reserved_amount)
        + settings.get("systemReserved", 0),
        isolated_cpus=settings.get("isolatedCPUs"),
        policy=Policy(
            options=settings.get("cpuManagerPolicyOptions", default.policy.options),
            topology=settings.get("topologyManagerPolicy", default.policy.topology),
            scope=settings.get("topologyManagerScope", default.policy.scope),
            prefer_closest=settings.get("topologyManagerPolicyOptions", False),
            strategy=settings.get("placement", default.policy.strategy),
            static_memory=settings.get("memoryManagerPolicy", False),
        ),
        reserved_memory=settings.get("reservedMemory", {}),
        host_isolation=settings.get("hostIsolation", default.host_isolation),
        nri_socket=own("nriSocket", default.nri_socket),
        host_root=root,
        kubelet_root=on_host(root, kubelet_root),
        kubelet_config=on_host(root, kubelet_root / settings.get("kubeletConfig", "config.yaml")),
        state_dir=own("stateDir", default.state_dir),
        run_dir=own("runDir", default.run_dir),
        metrics_address=settings.get("metricsAddress", default.metrics_address),
        source=str(path),
    )
