"""What the daemon reports about itself. Nothing decides by it."""

from __future__ import annotations

from dataclasses import dataclass, field

from nri_plugin.enforcement.health import HostHealth


@dataclass(slots=True)
class ApiHealth:
    troubles: dict[str, str] = field(default_factory=dict)
    """What fails at present, such as `watching pods`, and why."""
    failures: int = 0
    late_pods: int = 0
    """Pods whose spec was not there in time for a reply."""
    recently_late_pods: int = 0
    """Those of the last 15 minutes."""
    topology_published: bool = False
    """The node's NodeResourceTopology is ours, and its latest write did not fail."""
    topology_writes: int = 0
    evicted_pods: int = 0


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
    host: HostHealth = field(default_factory=HostHealth)
    api: ApiHealth | None = None
    """None without a `kubeconfig`."""
