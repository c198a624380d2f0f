"""Where kubelet and the runtime put cgroups, under the systemd and cgroupfs drivers.

Paths here are relative to the cgroup root, and never leave it.
"""

from __future__ import annotations

import re

from nri_plugin.allocation.runtimes import CONTAINERD, PROFILES
from nri_plugin.allocation.workload import Qos

USUAL_ROOTS = ("kubepods.slice", "kubepods")
MAX_PATH = 1024

_SEPARATOR = re.compile("[-_]")
_MONITORS = tuple(filter(None, (profile.monitor_prefix for profile in PROFILES)))
_CLASSES = {"kubepods": Qos.GUARANTEED, "burstable": Qos.BURSTABLE, "besteffort": Qos.BEST_EFFORT}


def pod_cgroup(cgroup_parent: str) -> tuple[Qos, str]:
    """Return a pod's QoS class, which the runtime tells in no other way, and its cgroup."""
    parts = _components(cgroup_parent)
    if parts and parts[-1].endswith(".slice"):
        words = parts[-1].removesuffix(".slice").split("-")
        # CRI-O gives only the last slice, whose name spells out its ancestors.
        parts = _slices(words)
    else:
        words = parts
    if len(words) < 2 or not words[-1].startswith("pod") or words[-2] not in _CLASSES:
        return Qos.NONE, ""
    qos = _CLASSES[words[-2]]
    if qos is not Qos.GUARANTEED and words[-3:-2] != ["kubepods"]:
        return Qos.NONE, ""  # A child such as `kubepods/system` has its own cpuset, and is no root.
    return qos, "/".join(parts)


def container_cgroup(pod: str, cgroups_path: str, container_id: str) -> str:
    """Return a container's cgroup, directly below its pod's, or nothing if that is unknown."""
    if pod.endswith(".slice"):
        fields = cgroups_path.split(":")
        name = "-".join(fields[1:]) if len(fields) == 3 else CONTAINERD.scope_prefix + container_id
        leaf = f"{name}.scope"
    else:
        leaf = cgroups_path.rpartition("/")[2] or container_id
    return f"{pod}/{leaf}" if pod and _components(leaf) == [leaf] else ""


def sandbox_cgroup(pod: str, sandbox_id: str) -> str:
    """Return the cgroup in which containerd runs a pod's pause process."""
    return container_cgroup(pod, "", sandbox_id)


def ids_in(cgroup: str) -> list[str]:
    """List the ids that a cgroup could be named after, behind a prefix such as `crio-conmon-`."""
    name = cgroup.rpartition("/")[2].removesuffix(".scope")
    return [name, *(name[separator.end() :] for separator in _SEPARATOR.finditer(name))]


def is_monitor(cgroup: str) -> bool:
    """Whether the cgroup is that of a process that watches a container, and is named after it."""
    return cgroup.rpartition("/")[2].startswith(_MONITORS)


def unit_of(cgroup: str) -> str:
    """Return a cgroup's last component, which under systemd is the name of its unit."""
    return cgroup.rpartition("/")[2]


def parent(cgroup: str) -> str:
    return cgroup.rpartition("/")[0]


def lineage(cgroup: str) -> list[str]:
    """List a cgroup's ancestors from the top down, and then the cgroup itself."""
    return [*lineage(parent(cgroup)), cgroup] if cgroup else []


def root_of(qos: Qos, pod: str) -> str:
    """Return the cgroup above all pods, given one pod's."""
    return parent(pod) if qos is Qos.GUARANTEED else parent(parent(pod))


def roots_below(cgroup_root: str) -> dict[str, str]:
    """Return the cgroup above all pods under each cgroup driver, given kubelet's `cgroupRoot`."""
    names = [*_components(cgroup_root), "kubepods"]
    words = [name.replace("-", "_") for name in names]
    return {"systemd": "/".join(_slices(words)), "cgroupfs": "/".join(names)}


def qos_cgroups(root: str) -> tuple[str, str]:
    """Return the Burstable and the BestEffort cgroup."""
    name = root.rpartition("/")[2]
    if name.endswith(".slice"):
        stem = f"{root}/{name.removesuffix('.slice')}"
        return f"{stem}-burstable.slice", f"{stem}-besteffort.slice"
    return f"{root}/burstable", f"{root}/besteffort"


def _slices(words: list[str]) -> list[str]:
    return ["-".join(words[: n + 1]) + ".slice" for n in range(len(words))]


def _components(path: str) -> list[str]:
    parts = [part for part in path.split("/") if part]
    unsafe = len(path) > MAX_PATH or "\0" in path or ".." in parts or "." in parts
    return [] if unsafe else parts
