"""Where kubelet puts the cgroup above all pods, when there is no pod to show it."""

from __future__ import annotations

from contextlib import suppress

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS, roots_below
from nri_plugin.config.schema import Config
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.kubelet import kubelet_beside


def possible_roots(config: Config) -> tuple[str, ...]:
    """Return the roots below kubelet's `cgroupRoot` under both drivers, or else the usual ones."""
    with suppress(UserError):
        if kubelet := kubelet_beside(config):
            return tuple(roots_below(str(kubelet.settings.get("cgroupRoot") or "")).values())
    return USUAL_ROOTS
