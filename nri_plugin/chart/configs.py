"""The chart's named configs, and the one that a node makes of them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nri_plugin.config.schema import PATH_KEYS, Config, HostIsolation, config_from, read_settings
from nri_plugin.errors import UserError, suggest
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import find_kubelet, find_service
from nri_plugin.host.sysfs import read_machine
from nri_plugin.setup.first_config import carried_over, first_isolation

LABEL = "nri-cpuset/config"
DEFAULT = "default"


@dataclass(frozen=True, slots=True)
class Configs:
    """The mounted ConfigMap, which has a complete config in each NAME.yaml."""

    directory: Path

    def names(self) -> list[str]:
        return sorted(file.stem for file in self.directory.glob("[!.]*.yaml"))

    def settings(self, name: str) -> dict[str, Any]:
        if name not in (names := self.names()):
            raise UserError(
                f"this node's label {LABEL} is {name!r}, but the chart has no such config"
                f"{suggest(name, names)}"
            )
        return read_settings(self._file(name))

    def access(self) -> Config:
        """Return the paths and credentials, which all configs share and no mistake in one hides."""
        return config_from(self._shared(), self._file(DEFAULT))

    def write_access(self, target: Path) -> None:
        """Write a config that is enough for `doctor` to find the node."""
        _write(target, "No config of the chart is in force yet.", self._shared())

    def write_for_node(self, name: str, target: Path) -> None:
        """Write the named config, with what it leaves to the node filled in."""
        own = self.settings(name)
        settings = _of_node(config_from(own, self._file(name))) | own
        _write(target, f"The chart's config {name!r} on this node.", settings)

    def _shared(self) -> dict[str, Any]:
        keys = (*PATH_KEYS, "kubeconfig", "nodeName")
        return {key: value for key, value in self.settings(DEFAULT).items() if key in keys}

    def _file(self, name: str) -> Path:
        return self.directory / f"{name}.yaml"


def _write(target: Path, heading: str, settings: dict[str, Any]) -> None:
    draft = target.with_suffix(".new")
    draft.write_text(f"# {heading}\n{yaml.safe_dump(settings)}", encoding="utf-8")
    draft.replace(target)


def _of_node(config: Config) -> dict[str, Any]:
    """Return the part of a first config that is still true when it is next derived.

    The daemon follows kubelet's reservation by itself. kubelet's CPU options and memory policy
    have to go before we can act, so a config that took them over would change at the next restart.
    """
    host = HostFiles(config.host_root)
    kubelet = find_kubelet(host, find_service(host), str(host.theirs(config.kubelet_config)))
    if kubelet and kubelet.root and host.ours(kubelet.root) != config.kubelet_root:
        raise UserError(f"kubelet's directory is {kubelet.root}; set the chart's kubeletRoot to it")
    if kubelet and kubelet.missing_file:
        raise UserError(
            f"kubelet's config is {kubelet.missing_file}, which this pod cannot see; "
            "add its directory to the chart's extraHostPaths"
        )
    theirs = carried_over(kubelet, read_machine(host.root), was_static=False)
    settings = {key: value for key, value in theirs.items() if key.startswith("topologyManager")}
    if first_isolation(host, config.policy) is HostIsolation.SLICES:
        settings["hostIsolation"] = HostIsolation.SLICES.value
    return settings
