"""containerd's version, and its config with its imports."""

from __future__ import annotations

import os
from collections.abc import Mapping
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
_CRI_PLUGINS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")
"""The table that has the runtime handlers, in versions 1, 2 and 3 of the config's format."""


@dataclass(frozen=True, slots=True)
class Containerd:
    """containerd's config, as the installed version of containerd reads it."""

    files: Mapping[str, Mapping[str, Any]]
    """What each file says, in the order that they apply. The first may not exist."""
    process: Process | None
    before_2: bool

    @property
    def settings(self) -> dict[str, Any]:
        """All the files, merged."""
        settings: dict[str, Any] = {}
        for content in self.files.values():
            settings = merged(settings, content)
            if self.before_2 and (plugins := table(content, "plugins")):
                # containerd 1 replaces the whole table of each plugin that an import mentions.
                settings["plugins"] |= plugins
        return settings

    @property
    def has_short_names(self) -> bool:
        """Whether this is a version 1 config under containerd 1, which ignores the long names."""
        return self.before_2 and self.settings.get("version", 1) in (0, 1)

    @property
    def nri_plugin(self) -> str:
        return "nri" if self.has_short_names else NRI_PLUGIN

    @property
    def nri(self) -> Mapping[str, Any]:
        return table(self.settings, "plugins", self.nri_plugin)

    @property
    def cri_plugins(self) -> tuple[str, ...]:
        """The tables from which it takes runtime handlers. containerd 2 reads every format."""
        if self.before_2:
            return (_CRI_PLUGINS[0 if self.has_short_names else 1],)
        return _CRI_PLUGINS

    @property
    def default_handler(self) -> str:
        return str(self._cri().get("default_runtime_name", "runc"))

    def systemd_cgroups(self) -> dict[str, bool | None]:
        """Return each runtime handler's `SystemdCgroup`, or None where it is not set.

        Handlers inherit nothing from each other. Those with another shim than runc's, such as
        Kata and gVisor, have no such option, and are left out.
        """
        runtimes = table(self._cri(), "runtimes")
        handlers = {name: table(runtimes, name) for name in (self.default_handler, *runtimes)}
        return {
            name: table(handler, "options").get("SystemdCgroup")
            for name, handler in handlers.items()
            if "runc" in str(handler.get("runtime_type", "runc"))
        }

    def sources(self, *plugins: str) -> list[str]:
        """Return every file that has a table for one of `plugins`."""
        return [
            file
            for file, content in self.files.items()
            if not table(content, "plugins").keys().isdisjoint(plugins)
        ]

    def _cri(self) -> Mapping[str, Any]:
        settings, cri = self.settings, dict[str, Any]()
        for plugin in self.cri_plugins:
            cri = merged(cri, table(settings, "plugins", plugin, "containerd"))
        return cri


def rancher_programs(rancher_dir: str) -> list[str]:
    """List where RKE2 and k3s keep their own containerd and runc."""
    return [f"{rancher_dir}/bin", f"{rancher_dir}/data/current/bin"] if rancher_dir else []


def find_containerd(host: HostFiles, rancher_dir: str, version: Version | None) -> Containerd:
    process = find_process(host, "containerd")
    command = [] if rancher_dir else command_line(host, UNIT)
    default = f"{rancher_dir}/agent/etc" if rancher_dir else "/etc"
    file = flag_value(process.arguments if process else command, "--config", "-c")
    file = file or f"{default}/containerd/config.toml"

    contents = {}
    files = [file]
    for each in files:
        content = contents[each] = host.toml(each)
        for key in ("imports", "disabled_plugins"):
            if not isinstance(content.get(key, []), list):
                raise UserError(f'{each}: {key} must be a list, such as ["a", "b"]')
        for pattern in content.get("imports", []):
            found = host.glob(os.path.join(os.path.dirname(each), str(pattern)))
            files += [name for name in map(os.path.normpath, found) if name not in files]
    return Containerd(contents, process, before_2=version is not None and version < (2,))


def containerd_version(host: HostFiles, rancher_dir: str) -> Version | None:
    places = rancher_programs(rancher_dir) or [
        os.path.dirname(word) for word in command_line(host, UNIT)[:1]
    ]
    return version_of(host, "containerd", places)
