"""Which of the two forms a node has. Where it has both, the service acts and the pod waits."""

from __future__ import annotations

from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import Config
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.lock import is_locked
from nri_plugin.host.systemd import UNIT


def has_service(host: HostPaths) -> bool:
    """Whether the service is enabled. The lock alone would let a pod in while that restarts."""
    return bool(HostFiles(host.root).glob(f"/etc/systemd/system/*.wants/{UNIT}"))


def has_pod(host: HostPaths) -> bool:
    """Whether the chart's pod is on the node, acting or not. It locks the default `stateDir`."""
    return is_locked(host.ours(Config().state_dir))
