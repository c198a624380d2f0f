"""Whether a node is the pod's to act on, or the service's."""

from __future__ import annotations

from nri_plugin.config.schema import Config
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.systemd import UNIT

LEFT_TO_SERVICE = (
    f"this node has {UNIT} enabled, and is left to it. To hand it to the pod, with no container "
    "moved, run there: systemctl disable --now nri-cpuset"
)


def has_service(config: Config) -> bool:
    """Whether the service is enabled. The lock alone would let a pod in while that restarts."""
    return bool(HostFiles(config.host_root).glob(f"/etc/systemd/system/*.wants/{UNIT}"))
