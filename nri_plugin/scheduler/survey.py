"""Reads a whole cluster once, for the commands that run on anyone's machine."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from nri_plugin.config.kubeconfig import Login
from nri_plugin.errors import UserError
from nri_plugin.kube.api import Resource, list_objects
from nri_plugin.kube.connection import FAILURES, Connection, explain
from nri_plugin.manifests.spec import read_amount, resources_of
from nri_plugin.placement.quantity import parse_quantity
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.scheduler.constraints import CORDON, Taint
from nri_plugin.scheduler.demand import Demand
from nri_plugin.scheduler.node import Arrival, Node
from nri_plugin.scheduler.objects import (
    NODE_TOPOLOGIES,
    PAGE,
    UNFINISHED,
    ClusterPod,
    read_cluster_pod,
    read_manifest,
)
from nri_plugin.scheduler.rehearsal import POD_SLOT, Site

_T = TypeVar("_T")


class Survey(NamedTuple):
    sites: list[Site]
    """By name."""
    waiting: list[ClusterPod]
    """The pods that the extender has found no node for."""


def survey(login: Login) -> Survey:
    """List the nodes, their topologies and all pods. Raises UserError."""
    return asyncio.run(_survey(login))


async def _survey(login: Login) -> Survey:
    connection = Connection(login)

    async def listed(resource: Resource[_T], selector: str = "") -> dict[str, _T]:
        try:
            return (await list_objects(connection, resource, selector))[1]
        # The last two are for a credential plugin, which can print anything.
        except (*FAILURES, KeyError, ValueError) as error:
            status, why = explain(error)
            if status == 404 and resource.optional:
                return {}
            what = resource.path.rpartition("/")[2]
            raise UserError(f"cannot list {what} at {login.cluster['server']}: {why}") from error

    try:
        sites = {site.node.name: site for site in (await listed(_NODES)).values()}
        pods = await listed(_PODS, UNFINISHED)
        topologies = await listed(NODE_TOPOLOGIES)
    finally:
        await connection.close()
    for name, published in topologies.values():
        if name in sites:
            sites[name].node.publish(published)
    for pod, need in pods.values():
        if site := sites.get(pod.node):
            site.left -= need + POD_SLOT
            if isinstance(pod.demand, Demand):
                site.node.arrive(pod.uid, Arrival(pod.demand, pod.choice, pod.deleting))
    waiting = [pod for pod, _ in pods.values() if pod.turned_away and not pod.node]
    return Survey([sites[name] for name in sorted(sites)], waiting)


def _read_pod(data: msgspec.Raw) -> tuple[ClusterPod, Resources]:
    need = NOTHING
    with suppress(UserError):
        need = read_manifest(data).need
    return read_cluster_pod(data), need


def _read_node(data: msgspec.Raw) -> Site:
    node, amounts = msgspec.json.decode(data, type=_Node), dict[str, int]()
    for name, quantity in node.status.allocatable.items():
        with suppress(ValueError):  # No pod can request it.
            amounts.update([_amount(name, quantity)])
    taints = [*node.spec.taints, *[CORDON] * node.spec.unschedulable]
    return Site(Node(node.metadata.name), resources_of(amounts), node.metadata.labels, taints)


def _amount(name: str, quantity: str) -> tuple[str, int]:
    return (name, int(parse_quantity(quantity))) if name == "pods" else read_amount(name, quantity)


class _Metadata(msgspec.Struct):
    name: str
    labels: dict[str, str] = {}


class _Spec(msgspec.Struct, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Status(msgspec.Struct):
    allocatable: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = msgspec.field(default_factory=_Status)


_NODES = Resource("/api/v1/nodes", _read_node, page=PAGE)
_PODS = Resource("/api/v1/pods", _read_pod, page=PAGE)
