"""What the books need to know of a manifest."""

from __future__ import annotations

from dataclasses import replace

from nri_plugin.allocation.shape import ContainerShape, PodShape, Role
from nri_plugin.allocation.workload import Size
from nri_plugin.manifests.cri import container_resources, pod_sandbox
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.nri.messages import size_of
from nri_plugin.placement.resources import HUGEPAGES


def shape_of(pod: PodManifest) -> PodShape:
    containers = [_container(pod, each) for each in pod.containers]
    for name, amount in pod.limits.scalars.items():
        if name.startswith(HUGEPAGES):
            _add_pod_level_pages(containers, name, amount)
    total = pod.total_requests
    return PodShape(tuple(containers), total.millicpus, total.memory)


def total_of(pod: PodManifest) -> Size:
    """Return the pod's total as its sandbox will report it."""
    return size_of(pod_sandbox(replace(pod, annotations={})).linux.pod_resources)


def _add_pod_level_pages(containers: list[ContainerShape], name: str, total: int) -> None:
    """Give the pages that no container has as its own to the one that is likeliest to use them.

    kubelet lets each container without a limit of its own use them.
    """
    lasting = [each for each in containers if each.role is not Role.INIT]
    spare = total - sum(each.hugepages.get(name, 0) for each in lasting)
    if spare > 0 and (users := [each for each in lasting if name not in each.hugepages]):
        user = min(users, key=lambda c: (c.role is not Role.APP, c.inherits, -c.size.whole_cpus))
        pages = {**user.hugepages, name: spare}
        containers[containers.index(user)] = user._replace(hugepages=pages)


def _container(pod: PodManifest, container: ContainerManifest) -> ContainerShape:
    pages = {k: v for k, v in container.requests.scalars.items() if k.startswith(HUGEPAGES)}
    return ContainerShape(
        container.name,
        container.role,
        size_of(container_resources(pod, container)),  # Rounded exactly as the real one will be.
        not (container.requests.millicpus or container.limits.millicpus),
        pages,
        container.restarts_to_resize,
    )
