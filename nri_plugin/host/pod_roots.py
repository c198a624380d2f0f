"""Where kubelet puts the cgroup above all pods, when there is no pod to show it."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS, roots_below
from nri_plugin.config.schema import Config
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import find_kubelet, find_service


def possible_roots(config: Config) -> tuple[str, ...]:
    """Return the roots below kubelet's `cgroupRoot` under both drivers, or else the usual ones."""
    host = HostFiles(config.host_root)
    with suppress(UserError):
        kubelet = find_kubelet(host, find_service(host), str(host.theirs(config.kubelet_config)))
        if kubelet:
            return tuple(roots_below(str(kubelet.settings.get("cgroupRoot") or "")).values())
    return USUAL_ROOTS
