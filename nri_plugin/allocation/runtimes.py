"""What differs between container runtimes.

A node can have handlers for several OCI runtimes, and NRI does not say which a handler runs. So
what those do is read from each container's cgroup: crun adds `SUB_CGROUP` to it, gVisor leaves it
empty, and Kata makes none.
"""

from __future__ import annotations

from typing import NamedTuple

SUB_CGROUP = "container"
"""Under the systemd driver, crun runs a container in this child of its scope.

It repeats the cpuset and the quota there, so whatever we set on the scope has to be set there too.
"""


class RuntimeProfile(NamedTuple):
    """How one runtime behaves behind NRI."""

    name: str
    """As it calls itself when a plugin connects."""
    scope_prefix: str
    """What precedes a container's id in its cgroup's name, under the systemd driver."""
    cgroupfs_prefix: str = ""
    monitor_prefix: str = ""
    """The same for the process that watches a container, if that can be in the pod's cgroup."""
    whole_parent: bool = True
    """Whether it names a pod's slice with all of its ancestors."""
    whole_updates: bool = True
    """Whether an update writes the whole spec to the cgroup, rather than the values given."""
    keeps_updates: bool = True
    """Whether it still knows a container's present size after its own restart."""
    reports_refused: bool = True
    """Whether a creation that a plugin refuses is followed by a stop and a removal."""
    shows_hugepages: bool = False
    """Whether, by default, a container's spec has its limits on huge pages."""


CONTAINERD = RuntimeProfile("containerd", "cri-containerd-")
CRI_O = RuntimeProfile(
    "cri-o",
    "crio-",
    cgroupfs_prefix="crio-",
    monitor_prefix="crio-conmon-",
    whole_parent=False,
    whole_updates=False,
    keeps_updates=False,
    reports_refused=False,
    shows_hugepages=True,
)
"""From CRI-O's source. It has run only against the stand-in."""

PROFILES = (CONTAINERD, CRI_O)
