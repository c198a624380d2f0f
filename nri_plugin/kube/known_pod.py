"""What we keep of a Pod object, and how it is read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypedDict

import msgspec

from nri_plugin.allocation.choice import CHOICE_ANNOTATION, MAX_CHOICE_LENGTH
from nri_plugin.allocation.shape import PodShape
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.manifests.shape import shape_of
from nri_plugin.manifests.spec import read_pod
from nri_plugin.manifests.templates import Template

CONDITION = "nri-cpuset/Exclusive"
CPUS_ANNOTATION = "status.nri-cpuset/cpus"
MAX_SPEC_BYTES = 32 << 10
"""Of the fields that we read. Replies wait while a spec is read, and its author sets its size."""


class PodCondition(msgspec.Struct, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True)
class KnownPod:
    """A pod as the API server has it."""

    api_uid: str
    """For a static pod this is its mirror's, and not the one that NRI shows."""
    namespace: str
    name: str
    shape: PodShape
    qos: Qos
    finished: bool
    deleting: bool
    condition: PodCondition | None
    """Our own, CONDITION."""
    cpus_annotation: str | None
    gated: bool
    """Whether CONDITION is one of its readiness gates."""
    choice: str = ""
    """CHOICE_ANNOTATION, while the pod is pending."""


class Sighting(NamedTuple):
    uid: str
    """The one that NRI shows."""
    pod: KnownPod | None
    """None if its spec cannot be read."""
    past_pending: tuple[str, str] | None = None
    """Its namespace and name, once it has left the phase Pending."""


def is_static(uid: str) -> bool:
    """Say whether a uid is kubelet's hash of a file. The API server's own have dashes."""
    return "-" not in uid


def read_sighting(data: msgspec.Raw) -> Sighting:
    """Read a Pod's JSON. Fields that are not declared below are skipped without being decoded."""
    pod = msgspec.json.decode(data, type=_Pod)
    metadata, notes = pod.metadata, pod.metadata.annotations
    # Any author can write these annotations, so they must not lead to an ordinary pod's uid.
    is_mirror = notes.mirror is not None and notes.hash and is_static(notes.hash)
    uid = notes.hash if is_mirror else metadata.uid
    spec = msgspec.json.encode(pod.spec)
    read = _read_spec(spec) if len(spec) <= MAX_SPEC_BYTES else None
    past_pending = None if pod.status.phase == "Pending" else (metadata.namespace, metadata.name)
    if not read:
        return Sighting(uid, None, past_pending)
    shape, qos = read
    known = KnownPod(
        metadata.uid,
        metadata.namespace,
        metadata.name,
        shape._replace(granted=True) if _is_granted(pod) else shape,
        qos,
        finished=pod.status.phase in ("Succeeded", "Failed"),
        deleting=metadata.deletion_timestamp is not None,
        condition=next((each for each in pod.status.conditions if each.type == CONDITION), None),
        cpus_annotation=notes.cpus,
        gated={"conditionType": CONDITION} in pod.spec.get("readinessGates", ()),
        choice="" if past_pending or len(notes.choice) > MAX_CHOICE_LENGTH else notes.choice,
    )
    return Sighting(uid, known, past_pending)


def _is_granted(pod: _Pod) -> bool:
    """Whether kubelet has seen the latest change to the pod's spec, and holds no resize back."""
    seen = 1 < pod.metadata.generation == pod.status.observed_generation
    return seen and not any(each.type == "PodResizePending" for each in pod.status.conditions)


@lru_cache(maxsize=64)  # Most changes to a pod leave its spec alone, and replicas share theirs.
def _read_spec(spec: bytes) -> tuple[PodShape, Qos] | None:
    try:
        manifest = manifest_of(spec)
    except UserError:
        return None
    return shape_of(manifest), manifest.qos


def manifest_of(spec: bytes) -> PodManifest:
    """Read the JSON of `SpecFields` as a nameless pod, or raise UserError."""
    return read_pod(Template(Field(None, ""), Field(msgspec.json.decode(spec), ""), 1), "", "")


class _Resources(TypedDict, total=False):
    requests: dict[str, str]
    limits: dict[str, str]


class _Container(TypedDict, total=False):
    name: str
    resources: _Resources
    restartPolicy: str
    resizePolicy: list[dict[str, str]]


class SpecFields(TypedDict, total=False):
    initContainers: list[_Container]
    containers: list[_Container]
    resources: _Resources
    overhead: dict[str, str]
    readinessGates: list[dict[str, str]]


class _Annotations(msgspec.Struct, frozen=True):
    hash: str = msgspec.field(name="kubernetes.io/config.hash", default="")
    mirror: str | None = msgspec.field(name="kubernetes.io/config.mirror", default=None)
    cpus: str | None = msgspec.field(name=CPUS_ANNOTATION, default=None)
    choice: str = msgspec.field(name=CHOICE_ANNOTATION, default="")


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str
    namespace: str
    name: str
    annotations: _Annotations = _Annotations()
    deletion_timestamp: str | None = None
    generation: int = 0


class _Status(msgspec.Struct, frozen=True, rename="camel"):
    phase: str = ""
    observed_generation: int = 0
    conditions: tuple[PodCondition, ...] = ()


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: SpecFields
    status: _Status = _Status()
