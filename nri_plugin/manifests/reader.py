"""Finding the pods in files of Kubernetes objects."""

from __future__ import annotations

import difflib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nri_plugin.errors import UserError, suggest
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.objects import kind_of, read_objects, source_name
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.manifests.spec import annotation_bytes, read_name, read_pod
from nri_plugin.manifests.strays import stray_annotations
from nri_plugin.manifests.templates import BUILT_IN, Template, built_in_template, custom_templates

MAX_PODS = 5000
MAX_CONTAINERS_IN_ALL = 10_000
MAX_ANNOTATION_BYTES_IN_ALL = 16 << 20
MAX_WARNINGS = 20

# `Pods` and `Deploymnet` are this near to a built-in kind. `JobSet` and `DeploymentConfig` are not.
_MISSPELT = 0.85


class _Identity(NamedTuple):
    kind: str
    namespace: str
    name: str


class _Workload(NamedTuple):
    identity: _Identity
    field: Field
    custom: list[Template] | None
    """The templates of a kind that is not built in."""


def read_pods(
    sources: Sequence[str | Path], warn: Callable[[str], None] = lambda _: None
) -> list[PodManifest]:
    """Read the pods of these files (`-` is standard input), in order. A pod may appear again.

    Replicas are named `NAME-0`, `NAME-1` and so on. When a workload appears again with fewer, the
    rest follow it as `deleted`.
    """
    reading = _Reading(warn)
    objects = (each for source in sources for each in read_objects(source, reading.warn))
    for workload in _counted_once(list(_workloads(objects))):
        reading.add(workload)
    if not reading.pods:
        raise UserError(
            f"found no pods in {', '.join(map(source_name, sources))}: it takes a Pod, or any "
            "object with a pod template and at least one replica"
        )
    return reading.pods


def _workloads(objects: Iterable[Field]) -> Iterator[_Workload]:
    for field in objects:
        if _is_built_in(field):
            yield _Workload(_identity(field), field, None)
        elif (templates := custom_templates(field)) or _is_being_deleted(field):
            yield _Workload(_identity(field), field, templates)


def _is_built_in(field: Field) -> bool:
    kind = kind_of(field)
    if kind == "kustomization" and not field["spec"]:  # Flux's kind of that name has a spec.
        raise field.error("is a kustomization: render it first, with `kubectl kustomize`")
    # A custom resource, whose group has a dot, may be called anything.
    if "." in field["apiVersion"].text.rpartition("/")[0]:
        return False
    # Skipping a misspelt kind with the other kinds would lose its pods in silence.
    if kind not in BUILT_IN and _looks_misspelt(kind):
        raise field["kind"].error(
            f"{field['kind'].text!r:.100} is unknown{suggest(kind, BUILT_IN.values())}"
        )
    return kind in BUILT_IN


@lru_cache
def _looks_misspelt(kind: str) -> bool:
    near = difflib.get_close_matches(kind, BUILT_IN, n=1, cutoff=_MISSPELT)
    return bool(near) or not (kind.isascii() and kind.isalnum())


def _is_being_deleted(field: Field) -> bool:
    return bool(field["metadata"]["deletionTimestamp"])


def _identity(field: Field) -> _Identity:
    metadata = field["metadata"]
    prefix = metadata["generateName"]
    if prefix and not metadata["name"].text:
        # Each such object is a new one, so its place in the input stands in for the random part.
        name = f"{read_name(prefix)}{zlib.crc32(f'{field.source}{field.path}'.encode()):08x}"
    else:
        name = read_name(metadata["name"])
    namespace = read_name(metadata["namespace"]) if metadata["namespace"].text else "default"
    return _Identity(kind_of(field), namespace, name)


def _counted_once(workloads: list[_Workload]) -> Iterator[_Workload]:
    """Drop the objects that repeat another's pods, as in a dump of a cluster.

    A Deployment stands for its ReplicaSets and their pods. A custom resource gives way to the
    objects that it owns, since they say exactly what its controller made of it.
    """
    owners = [_owners(each) for each in workloads]
    owning: set[_Identity] = set().union(*owners)
    standing_for_others = {
        each.identity for each in workloads if each.custom is None and each.identity.kind != "pod"
    }
    for workload, own in zip(workloads, owners, strict=True):
        gives_way = workload.custom is not None and workload.identity in owning
        if not gives_way and own.isdisjoint(standing_for_others):
            yield workload


def _owners(workload: _Workload) -> set[_Identity]:
    references = workload.field["metadata"]["ownerReferences"].elements()
    namespace = workload.identity.namespace
    owners = {_Identity(kind_of(each), namespace, each["name"].text) for each in references}
    return owners - {workload.identity}


class _Reading:
    """Turns workloads into pods, in order, and keeps their totals within the limits."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.pods: list[PodManifest] = []
        self._latest: dict[_Identity, list[PodManifest]] = {}
        self._first_kinds: dict[tuple[str, str], str] = {}
        self._warn, self._warnings = warn, 0
        self._containers = self._annotation_bytes = 0

    def warn(self, warning: str) -> None:
        self._warnings += 1
        if self._warnings <= MAX_WARNINGS:
            self._warn(warning)
        elif self._warnings == MAX_WARNINGS + 1:
            self._warn(f"only the first {MAX_WARNINGS} warnings are shown")

    def add(self, workload: _Workload) -> None:
        field, custom = workload.field, workload.custom
        identity = kind, namespace, name = self._told_apart(workload.identity)
        phase = field["status"]["phase"].text.casefold() if kind == "pod" else ""
        before = self._latest.get(identity, [])
        now: list[PodManifest] = []
        if not (_is_being_deleted(field) or phase in ("succeeded", "failed")):
            for template in [built_in_template(field, kind)] if custom is None else custom:
                now += self._replicas(workload, name, template, len(now))
        elif kind == "pod":
            before = before or [PodManifest(name, (), namespace)]
        names = {pod.name for pod in now}
        self.pods += [replace(old, deleted=True) for old in before if old.name not in names] + now
        self._latest[identity] = now

    def _told_apart(self, identity: _Identity) -> _Identity:
        """Add its kind to a workload's name if a workload of another kind had that name first."""
        kind, namespace, name = identity
        while kind != "pod" and self._first_kinds.setdefault((namespace, name), kind) != kind:
            name = f"{name}.{kind}"
        return _Identity(kind, namespace, name)

    def _replicas(
        self, workload: _Workload, name: str, template: Template, siblings: int
    ) -> list[PodManifest]:
        field, built_in = workload.field, workload.custom is None
        name = f"{name}.{template.role}" if template.role else name
        try:
            pod = read_pod(template, name, workload.identity.namespace, not built_in)
        except UserError as error:
            if built_in:
                raise
            # Its controller may fill in what is missing, so the cluster could accept it.
            self.warn(f"{error}; its pods are skipped")
            return []
        self._charge(field, pod, template.pods, siblings)
        room = max(MAX_WARNINGS + 1 - self._warnings, 0)
        for warning in islice(stray_annotations(field, pod, built_in), room):
            self.warn(warning)
        if built_in and workload.identity.kind == "pod":
            return [pod]
        first = field["spec"]["ordinals"]["start"].count(0) if built_in else 0
        return [replace(pod, name=f"{name}-{first + i}") for i in range(template.pods)]

    def _charge(self, field: Field, pod: PodManifest, replicas: int, siblings: int) -> None:
        self._containers += replicas * len(pod.containers)
        self._annotation_bytes += replicas * annotation_bytes(pod.annotations)
        for what, total, limit in (
            ("pods", len(self.pods) + siblings + replicas, MAX_PODS),
            ("containers", self._containers, MAX_CONTAINERS_IN_ALL),
            ("bytes of annotations", self._annotation_bytes, MAX_ANNOTATION_BYTES_IN_ALL),
        ):
            if total > limit:
                raise field.error(f"brings the number of {what} over the limit of {limit}")
