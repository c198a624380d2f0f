"""What the books need to know of a manifest."""

from __future__ import annotations

from nri_plugin.allocation.shape import ContainerShape, PodShape
from nri_plugin.manifests.cri import container_resources
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.nri.messages import size_of
from nri_plugin.placement.resources import HUGEPAGES


def shape_of(pod: PodManifest) -> PodShape:
    containers = tuple(_container(pod, each) for each in pod.containers)
    total = pod.total_requests
    return PodShape(containers, total.millicpus, total.memory)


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
