"""kube-scheduler's messages to an extender and back, and the config that makes it send them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

SCHEDULER_NAME = "nri-cpuset"


class FilterArgs(msgspec.Struct, rename="pascal"):
    pod: msgspec.Raw
    node_names: list[str] | None = None
    """Absent unless the config has `nodeCacheCapable`."""


class FilterResult(msgspec.Struct, rename="pascal"):
    node_names: list[str] = []
    failed_nodes: dict[str, str] = {}
    """Why the pod does not fit, by node. kube-scheduler counts the nodes with equal reasons."""
    failed_and_unresolvable_nodes: dict[str, str] = {}
    """Likewise, where no preemption would help."""
    error: str = ""


class Victim(msgspec.Struct):
    uid: str = msgspec.field(name="UID")


class Victims(msgspec.Struct, rename="pascal"):
    pods: list[Victim]
    broken_budgets: int = msgspec.field(name="NumPDBViolations", default=0)


class PreemptArgs(msgspec.Struct):
    pod: msgspec.Raw = msgspec.field(name="Pod")
    victims: dict[str, Victims] = msgspec.field(name="NodeNameToMetaVictims")


class PreemptResult(msgspec.Struct):
    victims: dict[str, Victims] = msgspec.field(name="NodeNameToMetaVictims")


class BindArgs(msgspec.Struct):
    namespace: str = msgspec.field(name="PodNamespace")
    name: str = msgspec.field(name="PodName")
    uid: str = msgspec.field(name="PodUID")
    node: str = msgspec.field(name="Node")


class BindResult(msgspec.Struct, rename="pascal"):
    error: str = ""


def scheduler_config(url: str, kubeconfig: Path | None) -> dict[str, Any]:
    """Return a whole KubeSchedulerConfiguration for a second scheduler that asks us at `url`."""
    extender = {
        "urlPrefix": url,
        "filterVerb": "filter",
        "preemptVerb": "preempt",
        "bindVerb": "bind",
        "nodeCacheCapable": True,
        # A pod that waits is bound later. One that went unchecked could be stranded for good.
        "ignorable": False,
        "httpTimeout": "30s",
    }
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        # Under the default name, it would take turns with the cluster's own scheduler.
        "leaderElection": {
            "leaderElect": True,
            "resourceName": f"{SCHEDULER_NAME}-scheduler",
            "resourceNamespace": "kube-system",
        },
        # Totals decide who is in a sample, so one could lack the only node that has room.
        "percentageOfNodesToScore": 100,
        "podMaxBackoffSeconds": 5,
        "profiles": [{"schedulerName": SCHEDULER_NAME}],
        "extenders": [extender],
    }
    return config | ({"clientConnection": {"kubeconfig": str(kubeconfig)}} if kubeconfig else {})
