"""Judges the refusals of a fault run by a brute-force search for room."""

import re
from collections import Counter
from contextlib import contextmanager

from nri_plugin.allocation.workload import Qos
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.request import Locality, Reason, Request, Room
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.faults.facts import (
    MACHINE,
    NODES,
    RESERVED,
    annotation,
    is_pod_level,
    neighbours,
    own_cpus,
)
from tests.placement.brute_force import has_room


class Refusals:
    def __init__(self, node, pods, counts, static_memory):
        self.node, self.pods, self.counts, self.static_memory = node, pods, counts, static_memory
        self.gpus = {}
        self.latest = {}
        """By pod and name, the last container, even if removed: its memory may be held."""
        self.failed_memory = Counter()
        """By container id, the most that a failed update asked for, even if it was reverted."""
        self.unmourned = []
        """Deleted pods of whose end the daemon may not have heard."""

    @contextmanager
    def judged(self, pod):
        """Check that what is refused inside has no room, or is refused as its pod asked."""
        old, pool = dict(pod.refusals), self.node.shared_cpus()
        yield
        for name, message in pod.refusals.items():
            if message is old.get(name) or message == "runc update failed":
                continue
            reason = Reason(re.search("|".join(Reason), message)[0])
            self.counts[reason.value] += 1
            if reason is Reason.NOT_EXCLUSIVE:
                assert annotation(pod, "exclusive") == "required", message
            elif reason is Reason.ANNOTATION:
                assert {"align-by-socket", "single-numa-node"} <= {
                    *pod.manifest.annotations.values()
                }, message
            elif reason is Reason.NOTICE:
                assert annotation(pod, "scale-down-delay"), message
            else:
                asked = self._request(pod, name)
                room = self._room(pod, name, pool & self.node.shared_cpus())
                owned = pod.cpus(name) - pool if pod.is_running(name) else EMPTY
                if "idle-siblings" in annotation(pod, "cpu-options"):
                    owned = CpuSet.union(MACHINE.cores[MACHINE.cpus[cpu].core] for cpu in owned)
                if len(owned) > asked.cpus:  # A shrink chooses among its own.
                    room.available, owned = owned, EMPTY
                found = has_room(MACHINE, asked, room, self._policy(pod), owned)
                assert not found, (name, message, pod.manifest, asked, room, owned)

    def _policy(self, pod):
        options = frozenset(map(CpuOption, annotation(pod, "cpu-options").split()))
        topology = TopologyPolicy(annotation(pod, "topology-policy") or "best-effort")
        return Policy(options, topology, static_memory=self.static_memory)

    def _request(self, pod, name):
        if name == "debugger":  # It may be taken for a container with the pod's memory as its own.
            return Request(0, pod.manifest.limits.memory)
        manifest, container = pod.manifest, pod.manifest.container(name)
        cpus, limits = own_cpus(pod, container), manifest.enforced(container)[1]
        if not container.limits.millicpus and annotation(pod, "exclusive") != "false":
            # Until a neighbour shows otherwise, the pod's total looks like its own.
            shows_total = container.requests.millicpus in (0, limits.millicpus)
            if (
                shows_total
                and not limits.millicpus % 1000
                and (pod.is_running(name) or not neighbours(pod, name))
            ):
                cpus = limits.millicpus // 1000
        places = []
        if near := annotation(pod, "near"):
            places.append(Locality(near, CpuSet.of([int(near[-1])])))
        if name == "app" and (gpus := self.gpus[manifest.name]):
            places.append(Locality("GPUs", CpuSet.of(gpus), inferred=True))
        bound = pod.is_running(name) and pod.containers[name].spec.cpu.mems
        mems = pod.mems(name) if bound else EMPTY
        return Request(cpus, limits.memory, {}, tuple(places), mems)

    def _room(self, pod, name, pool):
        """The least that is free: a container is charged in full on each node that it may use."""
        used = dict.fromkeys(NODES, NOTHING)
        for other in (*self.pods, *self.unmourned):
            if other.manifest.qos is Qos.GUARANTEED:
                for numa in NODES:
                    memory = self._charged(other, numa, but=name if other is pod else None)
                    used[numa] += Resources(memory=memory)
        capacity = {numa.id: Resources(memory=numa.memory_bytes) for numa in MACHINE.numa.values()}
        return Room(pool - RESERVED, RESERVED, EMPTY, pool, capacity, used)

    def _charged(self, pod, numa, but):
        """The most memory that a pod may have on a node. Its own limit counts only once."""
        own, inherited = 0, 0
        for name, container in (self.latest.get(pod, {}) | pod.containers).items():
            memory, wanted = pod.applied(name).limits.memory, self.failed_memory[container.id]
            # A growth that failed stays booked until the daemon gives up on it.
            mems = CpuSet.parse(container.spec.cpu.mems) if wanted <= memory else NODES
            if name == but or numa not in (mems or NODES):
                continue
            if is_pod_level(pod) and memory == pod.manifest.limits.memory:
                inherited = memory
            else:
                own += max(memory, wanted)
        return own + inherited
