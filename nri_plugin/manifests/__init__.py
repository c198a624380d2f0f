"""Pods as people write them."""

from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.manifests.reader import read_pods

__all__ = ["ContainerManifest", "PodManifest", "read_pods"]
