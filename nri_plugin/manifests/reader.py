"""Finding the pods in files of Kubernetes objects."""

from __future__ import annotations

import difflib
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nri_plugin.config.userfile import read_bounded
from nri_plugin.config.yamlfile import MAX_BYTES, read_documents
from nri_plugin.errors import UserError, suggest
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.manifests.spec import read_name, read_pod
from nri_plugin.manifests.strays import stray_annotations

MAX_PODS = 5000

_KINDS = {
    kind.casefold(): kind
    for kind in (
        "Pod Deployment ReplicaSet ReplicationController StatefulSet DaemonSet Job CronJob".split()
    )
}
# `Pods` and `Deploymnet` are this near to one of them. `JobSet` and `DeploymentConfig` are not.
_MISSPELT = 0.85


class _Identity(NamedTuple):
    kind: str
    namespace: str
    name: str


def read_pods(
    sources: Sequence[str | Path], warn: Callable[[str], None] = lambda _: None
) -> list[PodManifest]:
    """Read the pods of these files (`-` is standard input), in order. A pod may appear again.

    Replicas are named `NAME-0`, `NAME-1` and so on. When a workload appears again with fewer, the
    rest follow it as `deleted`.
    """
    objects = [(_identity(o), o) for source in sources for o in _objects(source) if _has_pods(o)]
    present = {identity for identity, _ in objects}
    latest: dict[_Identity, list[PodManifest]] = {}
    kinds: dict[tuple[str, str], str] = {}
    pods: list[PodManifest] = []
    for identity, each in objects:
        # A dump of a cluster lists a Deployment, its ReplicaSets and their pods. One is enough.
        if (_owners(each, identity.namespace) - {identity}) & present:
            continue
        identity = _told_apart(identity, kinds)
        replicas = _pods(each, identity, latest.get(identity, []), MAX_PODS - len(pods), warn)
        pods += replicas
        latest[identity] = [pod for pod in replicas if not pod.deleted]
    if not pods:
        raise UserError(
            f"found no pods in {', '.join(map(_source_name, sources))}: it takes a Pod, or a "
            "Deployment, StatefulSet, DaemonSet, Job or CronJob with at least one replica"
        )
    return pods


def _source_name(source: str | Path) -> str:
    return "standard input" if str(source) == "-" else str(source)


def _objects(source: str | Path) -> Iterator[Field]:
    if str(source) == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        data = read_bounded(Path(source), MAX_BYTES)
    name = _source_name(source)
    documents = read_documents(data, name)
    for number, document in enumerate(documents, start=1):
        where = f"{name}, document {number}" if len(documents) > 1 else name
        yield from _flattened(Field(document, where))


def _flattened(field: Field, item_kind: str = "") -> Iterator[Field]:
    if isinstance(field.value, list):
        for item in field.elements():
            yield from _flattened(item, item_kind)
    elif not isinstance(field.value, dict) or not (field["kind"].text or item_kind):
        raise field.error("is not a Kubernetes object: it has no `kind`")
    elif not field["kind"].text:
        # The API server leaves the kind out of the items of, say, a PodList.
        yield Field({**field.value, "kind": item_kind}, field.source, field.path)
    elif _kind(field).endswith("list"):
        for item in field["items"].elements():
            yield from _flattened(item, _kind(field).removesuffix("list"))
    else:
        yield field


def _kind(field: Field) -> str:
    return field["kind"].text.casefold()


def _has_pods(field: Field) -> bool:
    kind = _kind(field)[:100]
    if kind == "kustomization" and not field["spec"]:  # Flux's kind of that name has a spec.
        raise field.error("is a kustomization: render it first, with `kubectl kustomize`")
    if kind in _KINDS:
        return True
    # Skipping a misspelt kind with the other kinds would lose its pods in silence. A custom
    # resource, whose group has a dot, may be called anything.
    if _looks_misspelt(kind) and "." not in field["apiVersion"].text:
        raise field["kind"].error(
            f"{field['kind'].text!r:.100} is unknown{suggest(kind, _KINDS.values())}"
        )
    return False


@cache
def _looks_misspelt(kind: str) -> bool:
    near = difflib.get_close_matches(kind, _KINDS, n=1, cutoff=_MISSPELT)
    return bool(near) or not (kind.isascii() and kind.isalnum())


def _identity(field: Field) -> _Identity:
    metadata = field["metadata"]
    prefix = metadata["generateName"]
    if prefix and not metadata["name"]:
        # Each such object is a new one, so its place in the input stands in for the random part.
        name = f"{read_name(prefix)}{zlib.crc32(f'{field.source}{field.path}'.encode()):08x}"
    else:
        name = read_name(metadata["name"])
    namespace = read_name(metadata["namespace"]) if metadata["namespace"].text else "default"
    return _Identity(_kind(field), namespace, name)


def _owners(field: Field, namespace: str) -> set[_Identity]:
    references = field["metadata"]["ownerReferences"].elements()
    return {_Identity(_kind(owner), namespace, owner["name"].text) for owner in references}


def _told_apart(identity: _Identity, kinds: dict[tuple[str, str], str]) -> _Identity:
    """`kinds` notes which kind of workload had each name first. The others add theirs to it."""
    kind, namespace, name = identity
    while kind != "pod" and kinds.setdefault((namespace, name), kind) != kind:
        name = f"{name}.{kind}"
    return _Identity(kind, namespace, name)


def _pods(
    field: Field,
    identity: _Identity,
    before: list[PodManifest],
    room: int,
    warn: Callable[[str], None],
) -> list[PodManifest]:
    kind, namespace, name = identity
    ended = kind == "pod" and field["status"]["phase"].text.casefold() in ("succeeded", "failed")
    if ended or field["metadata"]["deletionTimestamp"]:
        unknown = [PodManifest(name, (), namespace)] if kind == "pod" else []
        return [replace(pod, deleted=True) for pod in before or unknown]
    template, count = _template(field, kind)
    if count > room:
        raise field.error(f"brings the number of pods over the limit of {MAX_PODS}")
    pod = read_pod(template, name, namespace)
    for warning in stray_annotations(field, pod):
        warn(warning)
    if kind == "pod":
        return [pod]
    first = field["spec"]["ordinals"]["start"].count(0)
    replicas = [replace(pod, name=f"{name}-{first + i}") for i in range(count)]
    names = {replica.name for replica in replicas}
    return [replace(old, deleted=True) for old in before if old.name not in names] + replicas


def _template(field: Field, kind: str) -> tuple[Field, int]:
    """What its pods are made from, and how many of them run at once."""
    spec = field["spec"]
    if kind == "pod":
        return field, 1
    if kind == "daemonset":
        return spec["template"], 1
    if kind not in ("job", "cronjob"):
        return spec["template"], spec["replicas"].count(1)
    job = spec["jobTemplate"]["spec"] if kind == "cronjob" else spec
    parallelism = 0 if spec["suspend"].flag else job["parallelism"].count(1)
    return job["template"], min(parallelism, job["completions"].count(parallelism))
