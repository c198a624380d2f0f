"""The daemon's own condition, as opposed to the containers'."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Health:
    connected: bool = False
    """Registered with the runtime, and synchronized."""
    standby: bool = False
    """kubelet's static policy is in charge, so we change nothing."""
    runtime: str = ""
    """Its name and version."""
    connections: int = 0
    isolation: str = "none"
    """What keeps host processes off exclusive CPUs: `none`, `partition` or `isolated`."""
    overlapping_cpus: int = 0
    """Exclusive CPUs on which, at the last self-check, the kernel allowed another container."""
    last_check: float = 0.0
    """When the last self-check ended, in seconds since the epoch."""
    store_failing: bool = False
    config_rejected: bool = False
    """The last reload failed, and the config before it is in force."""
