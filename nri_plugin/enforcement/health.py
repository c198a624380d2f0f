"""What the actuators report about the host."""

from __future__ import annotations

from dataclasses import dataclass

UNPROTECTED = "none"


@dataclass(slots=True)
class HostHealth:
    while_away: str = UNPROTECTED
    """What a new Guaranteed pod would do without the daemon: a value of `whileAway`, or none."""
    unprotected_because: str = ""
    lent_cpus: str = ""
    """The exclusive CPUs on which host daemons stay, so as not to starve."""
