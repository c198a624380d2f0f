"""The name under which kubelet registers this node."""

from __future__ import annotations

import os
import socket

from nri_plugin.config.schema import Config
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import find_service, kubelet_arguments
from nri_plugin.host.discovery.programs import flag_value


def node_name(config: Config) -> str:
    """Return `NODE_NAME`, else kubelet's `--hostname-override`, else the host's name."""
    if name := os.environ.get("NODE_NAME", "").strip():
        return name
    host = HostFiles(config.host_root)
    service = find_service(host)
    override = flag_value(kubelet_arguments(host, service), "--hostname-override")
    return (override or service.rancher_node_name or socket.gethostname()).strip().lower()
