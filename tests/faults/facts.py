"""The machine of a fault run, and what its pods have asked for."""

from nri_plugin.allocation.workload import Qos
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import grid

MACHINE = grid(sockets=2, l3s=2, cores=4)
NODES = CpuSet.of(MACHINE.numa)
RESERVED = CpuSet.of([0])


def annotation(pod, name):
    return pod.manifest.annotations.get(f"nri-cpuset/{name}", "")


def is_pod_level(pod):
    return bool(pod.manifest.limits.millicpus)


def neighbours(pod, name):
    return [other for other in pod.containers if other != name and pod.is_running(other)]


def own_cpus(pod, size):
    """How many exclusive CPUs a container's own resources earn."""
    millicpus = size.requests.millicpus
    eligible = pod.manifest.qos is Qos.GUARANTEED and annotation(pod, "exclusive") != "false"
    earns = eligible and millicpus == size.limits.millicpus and not millicpus % 1000
    return millicpus // 1000 if earns else 0
