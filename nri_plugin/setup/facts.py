"""Everything that `doctor`, `install` and `uninstall` know about a node, read when first needed."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from nri_plugin.allocation.cgroup_paths import roots_below
from nri_plugin.allocation.rules import Rules
from nri_plugin.config.kubelet_files import kubelet_is_static
from nri_plugin.config.schema import (
    DEFAULT_PATH,
    KEYS,
    Config,
    HostIsolation,
    config_from,
    paths_from,
    read_settings,
)
from nri_plugin.config.userfile import is_absent
from nri_plugin.config.values import in_file, keyed
from nri_plugin.control.client import ask
from nri_plugin.daemon.supervisor import readiness_file
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.containerd import Containerd, containerd_version, find_containerd
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import Kubelet, KubeletService, find_kubelet, find_service
from nri_plugin.host.discovery.programs import Version, find_process, flag_value
from nri_plugin.host.discovery.systemd import command_line
from nri_plugin.host.node_rules import read_rules
from nri_plugin.host.sysfs import read_machine
from nri_plugin.host.systemd import UNIT
from nri_plugin.setup.first_config import carried_over, first_isolation, kubelets_credentials

UNIT_FILE = f"/etc/systemd/system/{UNIT}"


class NodeFacts:
    """The facts about one node. Each is read at its first use, and may raise UserError."""

    def __init__(self, named: Path | None, *, installing: bool = False) -> None:
        """Read the paths from the config that is `named`, or else from the installed service's."""
        self.host = HostFiles(Path("/"))
        path = Path(os.path.abspath(named)) if named else self.installed_config
        # Without its config, the chart's pod would take its own container for the node.
        optional = (installing or not named) and not readiness_file()
        self._content = {} if optional and is_absent(path) else read_settings(path)
        self.paths = paths_from(self._content, path)
        """The config's paths, read apart so that a bad value elsewhere stops no check."""
        self.host = HostFiles(self.paths.host_root)
        # A service cannot use a config that lies outside its `hostRoot`, so that one is copied in.
        copied = named and installing and not path.is_relative_to(self.host.root)
        self.config_path = self.installed_config if copied else path
        self.needs_config = is_absent(self.config_path) and (installing or not self.is_installed)

    @property
    def is_installed(self) -> bool:
        return self.host.has(UNIT_FILE)

    @property
    def installed_config(self) -> Path:
        named = flag_value(command_line(self.host, UNIT), "--config")
        return self.host.entry(named or str(DEFAULT_PATH))

    @cached_property
    def first_settings(self) -> dict[str, Any]:
        """The settings of a first config: kubelet's, overridden by those of a config to copy in."""
        machine = read_machine(self.host.root)
        with in_file(self.config_path):
            own = keyed(self._content.items(), KEYS)
            own.pop("hostRoot", None)
            theirs = carried_over(self.kubelet, machine, was_static=self.has_static_policy)
            settings = theirs | kubelets_credentials(self.host, self.kubelet) | own
        policy = config_from(settings, self.config_path, self.host.root).policy
        # A service that has run without a config is being upgraded, which moves no host daemon.
        if not self.is_installed and first_isolation(self.host, policy) is HostIsolation.SLICES:
            settings.setdefault("hostIsolation", HostIsolation.SLICES.value)
        return settings

    @cached_property
    def config(self) -> Config:
        """The config that the daemon has, or would have after `install`."""
        if self.needs_config:
            settings = self.first_settings
        else:
            settings = {} if is_absent(self.config_path) else read_settings(self.config_path)
        return config_from(settings, self.config_path, self.host.root)

    @cached_property
    def rules(self) -> Rules:
        return read_rules(self.config)

    @cached_property
    def kubelet(self) -> Kubelet | None:
        default_file = str(self.host.theirs(self.paths.kubelet_config))
        return find_kubelet(self.host, self.kubelet_service, default_file)

    @property
    def has_static_policy(self) -> bool:
        """Whether kubelet's settings or its state file have the static CPU policy."""
        configured = self.kubelet and self.kubelet.settings.get("cpuManagerPolicy") == "static"
        return bool(configured) or kubelet_is_static(self.paths)

    @cached_property
    def pod_roots(self) -> dict[str, PurePosixPath]:
        """The cgroup above all pods, under each cgroup driver for which it exists."""
        above = self.kubelet.settings.get("cgroupRoot") if self.kubelet else None
        roots = {
            driver: PurePosixPath("/sys/fs/cgroup", root)
            for driver, root in roots_below(str(above or "")).items()
        }
        return {driver: root for driver, root in roots.items() if self.host.has(str(root))}

    @cached_property
    def kubelet_service(self) -> KubeletService:
        return find_service(self.host)

    @property
    def rancher_dir(self) -> str:
        return self.kubelet_service.rancher_dir

    @cached_property
    def runs_cri_o(self) -> bool:
        """Whether CRI-O runs here, and containerd does not."""
        return bool(find_process(self.host, "crio")) and not find_process(self.host, "containerd")

    @cached_property
    def containerd_version(self) -> Version | None:
        return containerd_version(self.host, self.rancher_dir)

    @cached_property
    def containerd(self) -> Containerd:
        return find_containerd(self.host, self.rancher_dir, self.containerd_version)

    @cached_property
    def status(self) -> dict[str, Any]:
        """What the daemon says of itself, or under "error" why it says nothing."""
        try:
            return ask(self.paths.run_dir, "status")
        except UserError as error:
            return {"error": error}
