"""What the scheduler keeps of a Pod and of a NodeResourceTopology, and how they are read."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from nri_plugin.allocation.annotation_index import MAX_KEYS, MAX_TOTAL, is_ours
from nri_plugin.allocation.choice import CHOICE_ANNOTATION, MAX_CHOICE_LENGTH
from nri_plugin.allocation.published import PublishedNode, Unreadable, read_node
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.kube.api import Resource
from nri_plugin.kube.known_pod import MAX_SPEC_BYTES, PodCondition, SpecFields, manifest_of
from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.scheduler.constraints import PREFERRED
from nri_plugin.scheduler.demand import Demand, Misfit, demand_of

MARK = "nri-cpuset: "
"""Begins each of our reasons in kube-scheduler's message."""
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
PAGE = 250

_MIRROR = "kubernetes.io/config.mirror"


class ClusterPod(NamedTuple):
    uid: str
    namespace: str
    name: str
    demand: Demand | Misfit | None
    """A Misfit if no node can plan it, and None if no node has reason to."""
    node: str = ""
    choice: str = ""
    """The annotation as it is written, which its author may have forged."""
    deleting: bool = False
    priority: int = 0
    nominated: str = ""
    """The node on which others were preempted for it."""
    has_preferences: bool = False
    """Whether it has a soft affinity or spreading rule, which only kube-scheduler can weigh."""
    turned_away: bool = False
    """Whether kube-scheduler's last attempt failed, with one of our reasons."""


class Topology(NamedTuple):
    name: str
    published: PublishedNode | Misfit


def read_cluster_pod(data: msgspec.Raw) -> ClusterPod:
    """Read a Pod's JSON, or raise DecodeError."""
    pod = msgspec.json.decode(data, type=_Pod)
    metadata, spec, status = pod.metadata, msgspec.json.decode(pod.spec, type=_Spec), pod.status
    return ClusterPod(
        metadata.uid,
        sys.intern(metadata.namespace),
        metadata.name,
        _demand_of(pod),
        sys.intern(spec.node_name),
        metadata.annotations.get(CHOICE_ANNOTATION, "")[: MAX_CHOICE_LENGTH + 1],
        metadata.deletion_timestamp is not None,
        spec.priority,
        status.nominated_node_name,
        any(each.get(PREFERRED) for each in spec.affinity.values())
        or any(each.when_unsatisfiable == "ScheduleAnyway" for each in spec.spreading),
        any(each.type == "PodScheduled" and MARK in each.message for each in status.conditions),
    )


def read_manifest(data: msgspec.Raw) -> PodManifest:
    """Read the sizes in a Pod's JSON. Raises DecodeError, or UserError past a limit."""
    return _manifest(_sizes(msgspec.json.decode(data, type=_Pod)))


def read_topology(data: msgspec.Raw) -> Topology:
    """Read a NodeResourceTopology's JSON, or raise DecodeError."""
    written = msgspec.json.decode(data, type=_Topology)
    name = sys.intern(written.metadata.name)
    try:
        return Topology(name, read_node({each.name: each.value for each in written.attributes}))
    except Unreadable as error:
        return Topology(name, Misfit("Unreadable", str(error), lasting=True))


def _read_if_demanding(data: msgspec.Raw) -> ClusterPod | None:
    pod = read_cluster_pod(data)
    return pod if isinstance(pod.demand, Demand) else None


DEMANDING_PODS = Resource("/api/v1/pods", _read_if_demanding, page=PAGE)
NODE_TOPOLOGIES = Resource(TOPOLOGIES, read_topology, optional=True, page=PAGE)


def _demand_of(pod: _Pod) -> Demand | Misfit | None:
    written, namespace = pod.metadata.annotations, pod.metadata.namespace
    annotations = tuple(pair for pair in written.items() if is_ours(pair[0]))
    # A static pod is in its node's room under another uid.
    if _MIRROR in written or (pod.status.qos_class not in ("", Qos.GUARANTEED) and not annotations):
        return None
    if len(sizes := _sizes(pod)) > MAX_SPEC_BYTES:
        why = f"its containers' names and resources have more than {MAX_SPEC_BYTES >> 10} KiB"
        return _past_limits(why)
    small = (
        len(annotations) <= MAX_KEYS and sum(len(k) + len(v) for k, v in annotations) <= MAX_TOTAL
    )
    return (_shared_demand if small else _demand)(namespace, sizes, annotations)


def _demand(
    namespace: str, sizes: bytes, annotations: tuple[tuple[str, str], ...]
) -> Demand | Misfit | None:
    try:
        manifest = _manifest(sizes)
    except UserError as error:
        return _past_limits(str(error).removeprefix(": "))
    return demand_of(replace(manifest, namespace=namespace, annotations=dict(annotations)))


_shared_demand = lru_cache(1024)(_demand)
_manifest = lru_cache(256)(manifest_of)


def _past_limits(why: str) -> Misfit:
    return Misfit("PastLimits", f"no node can plan this pod as a whole: {why}", lasting=True)


def _sizes(pod: _Pod) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(pod.spec, type=SpecFields))


class _Spreading(msgspec.Struct, rename="camel"):
    when_unsatisfiable: str = ""


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""
    priority: int = 0
    affinity: dict[str, dict[str, msgspec.Raw]] = {}
    spreading: list[_Spreading] = msgspec.field(name="topologySpreadConstraints", default=[])


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    uid: str = ""
    namespace: str = "default"
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class _Status(msgspec.Struct, frozen=True, rename="camel"):
    qos_class: str = ""
    nominated_node_name: str = ""
    conditions: tuple[PodCondition, ...] = ()


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: msgspec.Raw
    status: _Status = _Status()


class _Attribute(msgspec.Struct):
    name: str
    value: str


class _Topology(msgspec.Struct):
    metadata: _Metadata
    attributes: list[_Attribute] = []
