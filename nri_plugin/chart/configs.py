"""The chart's named configs, and the one that a node makes of them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nri_plugin.config.schema import Config, HostIsolation, config_from, read_settings
from nri_plugin.errors import UserError, suggest
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import (
    KubeletService,
    find_service,
    kubelet_arguments,
    kubelet_beside,
)
from nri_plugin.host.discovery.programs import flag_value
from nri_plugin.host.sysfs import read_machine
from nri_plugin.setup.first_config import carried_over, first_isolation

LABEL = "nri-cpuset/config"
DEFAULT = "default"

_HAD_SLICES = "slices-chosen"
"""A file in `stateDir`. It keeps an update from letting host daemons back onto exclusive CPUs."""


def pod_config(fixed: Mapping[str, Any]) -> Config:
    """Return the paths and credentials that the keys in the pod's spec give."""
    return config_from(fixed, Path("NRI_CPUSET_FIXED_KEYS"))


@dataclass(frozen=True, slots=True)
class Configs:
    """The mounted ConfigMap, which has a config in each NAME.yaml."""

    directory: Path
    fixed: Mapping[str, Any]
    """The keys that every config gets from the pod's spec, so that they never change under it."""

    def names(self) -> list[str]:
        return sorted(file.stem for file in self.directory.glob("[!.]*.yaml"))

    def settings(self, name: str) -> dict[str, Any]:
        if name not in (names := self.names()):
            raise UserError(
                f"this node's label {LABEL} is {name!r}, but the chart has no such config"
                f"{suggest(name, names)}"
            )
        return {**read_settings(self._file(name)), **self.fixed}

    def write_fixed(self, target: Path) -> None:
        """Write a config that is enough for `doctor` to find the node."""
        _write(target, "No config of the chart is in force yet.", dict(self.fixed))

    def write_for_node(self, name: str, target: Path) -> None:
        """Write the named config, with what it leaves to the node filled in."""
        own = self.settings(name)
        settings = _of_node(config_from(own, self._file(name))) | own
        _write(target, f"The chart's config {name!r} on this node.", settings)

    def _file(self, name: str) -> Path:
        return self.directory / f"{name}.yaml"


def _write(target: Path, heading: str, settings: dict[str, Any]) -> None:
    draft = target.with_suffix(".new")
    draft.write_text(f"# {heading}\n{yaml.safe_dump(settings)}", encoding="utf-8")
    draft.replace(target)


def _of_node(config: Config) -> dict[str, Any]:
    """Return the settings that a node gets unless the values have them.

    They are those of a first config, with two kinds left out. The daemon follows kubelet's
    reservation by itself. And kubelet has to lose its CPU options and memory policy before we can
    act, so a config that copied them would change at the pod's next start.
    """
    host = HostFiles(config.host_root)
    _require_visible(host, find_service(host))
    kubelet = kubelet_beside(config)
    if kubelet and kubelet.root and host.ours(kubelet.root) != config.kubelet_root:
        raise UserError(f"kubelet's directory is {kubelet.root}; set the chart's kubeletRoot to it")
    theirs = carried_over(kubelet, read_machine(host.root), was_static=False)
    settings = {key: value for key, value in theirs.items() if key.startswith("topologyManager")}
    mark = config.state_dir / _HAD_SLICES
    if first_isolation(host, config.policy, had_slices=mark.exists()) is HostIsolation.SLICES:
        settings["hostIsolation"] = HostIsolation.SLICES.value
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return settings


def _require_visible(host: HostFiles, service: KubeletService) -> None:
    """Raise UserError if kubelet has settings in a place that the pod does not mount."""
    arguments = kubelet_arguments(host, service)
    named = (flag_value(arguments, flag) for flag in ("--config", "--config-dir"))
    for place in filter(None, (service.rancher_dir, *named)):
        if not host.has(place):
            raise UserError(
                f"kubelet has settings in {place}, which this pod cannot see; add that directory "
                "to the chart's extraHostPaths, or set kubeletRoot"
            )
