"""What the daemon reports about itself. Nothing decides by it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Health:
    runtime: str = ""
    """The runtime's name and version."""
    connections: int = 0
    overlapping_cpus: int = 0
    """Exclusive CPUs on which, at the last self-check, the kernel allowed another container."""
    last_check: float = 0.0
    """When the last self-check ended, in seconds since the epoch."""
    config_rejected: bool = False
    """The last reload failed, and the config before it is in force."""
