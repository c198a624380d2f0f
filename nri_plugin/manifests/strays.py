"""Annotations of ours that are written where they have no effect."""

from __future__ import annotations

from collections.abc import Iterator

from nri_plugin.allocation.annotation_index import is_ours
from nri_plugin.allocation.annotations import split_key
from nri_plugin.errors import suggest
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.pod import PodManifest


def stray_annotations(workload: Field, pod: PodManifest, built_in: bool) -> Iterator[str]:
    """Yield a warning for each stray annotation of `pod`, and of the object that it comes from."""
    names = dict.fromkeys(container.name for container in pod.containers)
    for key in filter(is_ours, pod.annotations):
        _, target = split_key(key)
        if target and target not in names:
            yield (
                f"{workload.source}: {key!r:.130} has no effect: "
                f"{pod.key} has no such container{suggest(target, names)}"
            )
    # The controller of a custom resource may well copy its annotations to the pods.
    for owner in (workload, workload["spec"]["jobTemplate"]) if built_in else ():
        for key, field in owner["metadata"]["annotations"].items():
            # Charts often put the same annotations on a workload and on its pods.
            if is_ours(key) and key not in pod.annotations:
                yield f"{field.source}: {field.path} has no effect: move it to the pod template"
