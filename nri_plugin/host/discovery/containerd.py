"""containerd's version, and its config with its imports."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nri_plugin.errors import UserError
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.nested import merged, table
from nri_plugin.host.discovery.programs import (
    Process,
    Version,
    find_process,
    flag_value,
    version_of,
)
from nri_plugin.host.discovery.systemd import command_line

NRI_PLUGIN = "io.containerd.nri.v1.nri"
UNIT = "containerd.service"


@dataclass(frozen=True, slots=True)
class Containerd:
    file: str
    settings: Mapping[str, Any]
    process: Process | None

    @property
    def nri(self) -> Mapping[str, Any]:
        return table(self.settings, "plugins", NRI_PLUGIN)

    @property
    def systemd_cgroup(self) -> bool | None:
        """The default runtime's `SystemdCgroup`, where the config sets it."""
        for runtime in self._default_runtime():
            if "SystemdCgroup" in (options := table(runtime, "options")):
                return bool(options["SystemdCgroup"])
        return None

    @property
    def has_runc_shim(self) -> bool:
        """Whether the default runtime takes runc's options, as Kata and gVisor do not."""
        return all("runc" in str(it.get("runtime_type", "runc")) for it in self._default_runtime())

    def _default_runtime(self) -> Iterator[Mapping[str, Any]]:
        """Its table in each version of the config's format, newest first."""
        for plugin in ("io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri", "cri"):
            cri = table(self.settings, "plugins", plugin, "containerd")
            yield table(cri, "runtimes", str(cri.get("default_runtime_name", "runc")))


def rancher_programs(rancher_dir: str) -> list[str]:
    """Where RKE2 and k3s keep their own containerd and runc."""
    return [f"{rancher_dir}/bin", f"{rancher_dir}/data/current/bin"] if rancher_dir else []


def find_containerd(host: HostFiles, rancher_dir: str) -> Containerd:
    process = find_process(host, "containerd")
    command = [] if rancher_dir else command_line(host, UNIT)
    default = f"{rancher_dir}/agent/etc" if rancher_dir else "/etc"
    file = flag_value(process.arguments if process else command, "--config", "-c")
    file = file or f"{default}/containerd/config.toml"

    settings: dict[str, Any] = {}
    files = [file]
    for each in files:
        content = host.toml(each)
        settings = merged(settings, content)
        for key in ("imports", "disabled_plugins"):
            if not isinstance(content.get(key, []), list):
                raise UserError(f'{each}: {key} must be a list, such as ["a", "b"]')
        for pattern in content.get("imports", []):
            found = host.glob(os.path.join(os.path.dirname(each), str(pattern)))
            files += [name for name in map(os.path.normpath, found) if name not in files]
    return Containerd(file, settings, process)


def containerd_version(host: HostFiles, rancher_dir: str) -> Version | None:
    places = rancher_programs(rancher_dir) or [
        os.path.dirname(word) for word in command_line(host, UNIT)[:1]
    ]
    return version_of(host, "containerd", places)
