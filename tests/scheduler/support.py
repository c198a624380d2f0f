from dataclasses import replace

import msgspec

from nri_plugin.allocation.choice import read_choice
from nri_plugin.allocation.forecast import empty_node
from nri_plugin.placement.policy import TopologyPolicy
from nri_plugin.scheduler.fleet import Fleet
from nri_plugin.scheduler.objects import Topology, read_cluster_pod
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import rules
from tests.kube.cluster import pod_object
from tests.placement.support import grid

TWO_BY_EIGHT = grid(sockets=2, cores=4)


def room(machine=TWO_BY_EIGHT, **policy):
    """Return an empty node, with CPU 0 reserved, under single-numa-node unless told otherwise."""
    base = rules(machine)
    policy = {"topology": TopologyPolicy.SINGLE_NODE} | policy
    return empty_node(replace(base, policy=replace(base.policy, **policy)))


def pod(name, *sizes, spec=None, status=None, **options):
    """Return a pod as the extender reads it. Its uid is its name."""
    manifest = make_pod(name, *sizes, **options)
    body = pod_object(manifest, "")
    body["metadata"]["uid"] = name
    body["spec"] |= spec or {}
    body["status"] = {"qosClass": manifest.qos, **(status or {})}
    return read_cluster_pod(msgspec.Raw(msgspec.json.encode(body)))


class Paper(Fleet):
    """A fleet that plays the API server and the nodes too."""

    def __init__(self, **rooms):
        self.now = 0.0
        super().__init__(lambda: self.now)
        self.names = list(rooms)
        for name, published in rooms.items():
            self.publish(name, published)

    def publish(self, name, published):
        self.set_topology(f"uid-of-{name}", published and Topology(name, published))

    def ask(self, wanted, names=None):
        self.set_pod(wanted.uid, wanted)
        return self.offer(wanted, names or self.names)

    def reasons(self, wanted):
        nodes, misfits = self.ask(wanted)
        assert not nodes
        return [each.reason for each in misfits.values()]

    def bind(self, wanted, names=None):
        (name,) = self.ask(wanted, names).nodes
        bound = wanted._replace(node=name, choice=self.confirm(wanted.uid, name))
        self.set_pod(bound.uid, bound)
        return bound

    def run(self, wanted, names=None):
        """Bind a pod, and have its node publish it."""
        bound = self.bind(wanted, names)
        share = read_choice(bound.choice, bound.uid, bound.demand.shape).share
        self.publish(bound.node, self.nodes[bound.node].published.with_pod(bound.uid, share))
        return bound

    def end(self, bound):
        """Have a node publish that a pod has gone."""
        self.publish(bound.node, self.nodes[bound.node].published.without_pods([bound.uid]))
