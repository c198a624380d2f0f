"""Judges the cgroups after each step of a fault run."""

from collections import Counter

from nri_plugin.control.client import ask
from nri_plugin.topology.cpuset import CpuSet
from tests.daemon.support import wait_until
from tests.faults.facts import MACHINE, annotation, is_pod_level, neighbours, own_cpus

WEIGHT_STEP = 26
"""The millicpus by which a total can be off, if the daemon has to read it from `cpu.weight`."""


class Promises:
    def __init__(self, node, pods):
        self.node, self.pods = node, pods
        self.failed = set()
        """The pods that have had an update fail."""
        self.placed = {}
        """By container id, where it ran when last seen with exactly the CPUs it asks for."""

    def _running(self):
        return [
            (pod, name, container)
            for pod in self.pods
            for name, container in pod.containers.items()
            if pod.is_running(name)
        ]

    def check(self, settled=False):
        """No overlap, no needless move and no excess; once `settled`, no leak either."""
        # A pod's total can fall with no update of a container that shows it: one that kubelet
        # never resizes, or has recreated at that size already. Only the self-check sees that.
        for pod in filter(is_pod_level, self.pods):
            if pod.is_running("debugger") or (pod in self.failed and pod.is_running()):
                wait_until(lambda pod=pod: self._is_within_total(pod))
            elif pod.refusals and not pod.is_running() and pod.is_running("side"):
                # A refusal can show up a wrong guess, and its reply does not wait for systemd.
                wait_until(lambda pod=pod: self._has_quotas(pod))
        self._check_books(settled)

    def _is_within_total(self, pod):
        listed = ask(self.node.run_dir, "status")["containers"]
        own = [each for each in listed if each["pod"] == pod.manifest.name]
        settled = [e for e in own if e["exclusive"] and not e.keys() & {"notice", "resizing_to"}]
        pinned = sum(len(CpuSet.parse(e["cpus"]) | CpuSet.parse(e["idle"])) for e in settled)
        quota, total = self.node.cgroups.quota(pod.cgroup) or 0, self._total(pod)
        within = 1000 * pinned <= total and quota <= (total + WEIGHT_STEP) * 100
        pool = self.node.shared_cpus()
        shared = (e["container"] for e in own if not e["exclusive"])
        return within and all(pool <= pod.cpus(name) for name in shared if pod.is_running(name))

    def _has_quotas(self, pod):
        listed = ask(self.node.run_dir, "status")["containers"]
        (side,) = (each for each in listed if each["subject"] == f"{pod.manifest.key}/side")
        return side["exclusive"] or pod.quota("side")

    def _check_books(self, settled):
        status = ask(self.node.run_dir, "status")
        books = {each["subject"]: each for each in status["containers"]}
        running = [(c, books[f"{p.manifest.key}/{n}"], p, n) for p, n, c in self._running()]
        where = {container.id: pod.cpus(name) for container, _, pod, name in running}
        taken, by_pod = CpuSet(), Counter()
        for container, entry, pod, name in running:
            cpus, size = where[container.id], pod.applied(name)
            if not entry["exclusive"]:
                assert not (own_cpus(pod, size) and settled) or entry["problem"], entry
                if is_pod_level(pod):  # It may have been pinned on a guess.
                    self.placed.pop(container.id, None)
                self._check_shared(pod, name, entry)
                continue
            if "idle-siblings" in annotation(pod, "cpu-options"):
                cpus = CpuSet.union(MACHINE.cores[MACHINE.cpus[cpu].core] for cpu in cpus)
            taken |= cpus
            for other, others_entry, *_ in running:
                assert other is container or not cpus & where[other.id], (entry, others_entry)
            if "notice" not in entry:
                # A growth withdraws the notice of a shrink, even if the runtime then fails it.
                growing = "resizing_to" in entry and annotation(pod, "scale-down-delay")
                most = max(size.limits.millicpus, self._total(pod) if growing else 0)
                assert 1000 * len(cpus) <= most, (entry, size)
            # Any other pod asks for just what its containers do, and each is bounded above.
            if is_pod_level(pod) and not entry.keys() & {"notice", "resizing_to"}:
                by_pod[pod] += 1000 * len(cpus)
            if 1000 * len(cpus) == size.limits.millicpus:
                before = self.placed.get(container.id, cpus)
                may_move = annotation(pod, "retain") and len(cpus) != len(before)
                assert before <= cpus or cpus <= before or may_move, (entry, before)
                self.placed[container.id] = cpus
                assert not settled or is_pod_level(pod) or pod.quota(name) is None, entry
            else:
                self.placed.pop(container.id, None)
                assert not settled or entry["problem"], entry
        for pod, millicpus in by_pod.items():
            assert millicpus <= self._total(pod), pod.manifest
        self.placed = {each: cpus for each, cpus in self.placed.items() if each in where}
        if settled:
            assert self.node.shared_cpus() == self.node.machine.online - taken

    def _total(self, pod):
        """In millicpus. kubelet lowers the cgroup's weight only once a shrink has been applied."""
        halves = round(int(self.node.cgroups.read(pod.cgroup, "cpu.weight")) / 19.5)
        return max(500 * halves, pod.manifest.need.millicpus)

    def _check_shared(self, pod, name, entry):
        """It has its quota. One that shows the pod's total shares that with its neighbours."""
        size = pod.applied(name)
        if limit := size.limits.millicpus:
            assert 0 < (pod.quota(name) or 0) <= limit * 100, (entry, size, pod.quota(name))
        if is_pod_level(pod) and size.requests.millicpus != limit and neighbours(pod, name):
            # Without a quota of its own, a pod can use what its containers' limits add up to.
            limits = (pod.applied(each).limits.millicpus for each in (name, *neighbours(pod, name)))
            quota = self.node.cgroups.quota(pod.cgroup) or 100 * sum(limits)
            assert 0 < quota <= (self._total(pod) + WEIGHT_STEP) * 100, (entry, pod.manifest, quota)
