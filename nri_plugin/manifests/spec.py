"""Reading one pod's metadata and spec, with the API server's defaults and its checks of sizes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from nri_plugin.allocation.shape import Role
from nri_plugin.config import values
from nri_plugin.errors import suggest
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.pod import ContainerManifest, PodManifest
from nri_plugin.manifests.templates import Template
from nri_plugin.placement.quantity import format_bytes
from nri_plugin.placement.resources import CPU, HUGEPAGES, MEMORY, Resources

MAX_CONTAINERS = 200
MAX_ANNOTATION_BYTES = 256 << 10
MAX_NAME = 253
MAX_RESOURCE_NAMES = 100
# A whole pod's memory, and its CPU quota in microseconds, must fit NRI's 64 bits.
MAX_CPUS = 1_000_000
MAX_AMOUNT = 16 << 50

_STORAGE = "ephemeral-storage"
# Unlike other extended resources, these may be fractions and may be overcommitted.
_NATIVE = "kubernetes.io/"
_SECTIONS = ("requests", "limits", "claims")
_EXTENDED = re.compile(r"[\w.-]{1,253}/[\w.-]{1,63}", re.ASCII)


def read_name(field: Field) -> str:
    if not field.text:
        raise field.error("is missing")
    if len(field.text) > MAX_NAME:
        raise field.error(f"is longer than {MAX_NAME} characters")
    return field.text


def read_pod(template: Template, name: str, namespace: str, custom: bool = False) -> PodManifest:
    """Read one pod. In a `custom` resource, such as Knative's, a sole container needs no name."""
    spec = template.spec
    init, apps = spec["initContainers"].elements(), spec["containers"].elements()
    if not apps:
        raise spec["containers"].error("is missing")
    if len(init) + len(apps) > MAX_CONTAINERS:
        raise spec.error(f"has more than {MAX_CONTAINERS} containers")
    unnamed = "app" if custom and len(apps) == 1 else ""
    containers = [_container(each, _init_role(each)) for each in init]
    containers += [_container(each, Role.APP, unnamed) for each in apps]
    if len({container.name for container in containers}) < len(containers):
        raise spec.error("has two containers of one name")
    pod = PodManifest(
        name,
        tuple(containers),
        namespace,
        _annotations(template.metadata["annotations"]),
        overhead=resources_of(_amounts(spec["overhead"])),
        written=spec,
    )
    requests, limits = _sections(spec["resources"])
    amounts = [pod.overhead, *(part for c in containers for part in (c.requests, c.limits))]
    if len(set(requests).union(limits, *(each.scalars for each in amounts))) > MAX_RESOURCE_NAMES:
        raise spec.error(f"names more than {MAX_RESOURCE_NAMES} resources")
    if limits:
        # A missing pod-level request is what the containers request, or else the limit.
        summed = {k: v for k, v in pod.total_requests.amounts().items() if k in (CPU, MEMORY)}
        requests = limits | summed | requests
    _check_within_limits(spec["resources"], requests, limits)
    return replace(pod, requests=resources_of(requests), limits=resources_of(limits))


def read_amount(name: str, quantity: str) -> tuple[str, int]:
    """Return a resource's usual name and its amount (millicpus for CPUs), or raise ValueError."""
    folded = name.casefold()
    if folded in (CPU, MEMORY, _STORAGE):
        name = folded
    elif folded.startswith(HUGEPAGES):
        name = values.hugepages(name)
    elif not _EXTENDED.fullmatch(name):
        known = (CPU, MEMORY, _STORAGE, "hugepages-2Mi", "hugepages-1Gi", "nvidia.com/gpu")
        raise ValueError(f"there is no such resource{suggest(name, known)}")
    amount = values.amount(quantity)
    if amount > (MAX_CPUS if name == CPU else MAX_AMOUNT):
        limit = f"{MAX_CPUS:,}" if name == CPU else format_bytes(MAX_AMOUNT)
        raise ValueError(f"{quantity!r} is above the limit of {limit}")
    if "/" in name and _NATIVE not in name and amount.denominator != 1:
        raise ValueError(f"{quantity!r} is not a whole number")
    return name, math.ceil(amount * 1000 if name == CPU else amount)


def resources_of(amounts: Mapping[str, int]) -> Resources:
    scalars = {k: v for k, v in amounts.items() if v and k not in (CPU, MEMORY, _STORAGE)}
    return Resources(amounts.get(CPU, 0), amounts.get(MEMORY, 0), scalars)


def annotation_bytes(annotations: Mapping[str, str]) -> int:
    return sum(len(f"{key}{value}".encode()) for key, value in annotations.items())


def _init_role(container: Field) -> Role:
    return Role.SIDECAR if container["restartPolicy"].text.casefold() == "always" else Role.INIT


def _container(field: Field, role: Role, unnamed: str = "") -> ContainerManifest:
    # Skipping these, as other unknown keys are skipped, would make the pod BestEffort in silence.
    for stray in ("resource", *_SECTIONS):
        if field[stray]:
            raise field[stray].error("is misplaced: requests and limits go under `resources`")
    requests, limits = _sections(field["resources"])
    requests = limits | requests
    _check_within_limits(field["resources"], requests, limits)
    for name, amount in resources_of(requests).scalars.items():
        if _NATIVE not in name and limits.get(name) != amount:
            raise field["resources"].error(f"needs a limit for {name} that equals its request")
    name = unnamed if unnamed and not field["name"] else read_name(field["name"])
    policies = field["resizePolicy"].elements()
    restarts = any(each["restartPolicy"].text.casefold() == "restartcontainer" for each in policies)
    return ContainerManifest(name, resources_of(requests), resources_of(limits), role, restarts)


def _sections(resources: Field) -> tuple[dict[str, int], dict[str, int]]:
    for key, field in resources.items():
        if key.casefold() not in _SECTIONS:
            raise field.error(f"is unknown{suggest(key, _SECTIONS)}")
    return _amounts(resources["requests"]), _amounts(resources["limits"])


def _amounts(section: Field) -> dict[str, int]:
    amounts = {}
    for key, field in section.items():
        try:
            name, amount = read_amount(key, field.text)
        except ValueError as error:
            raise field.error(f"is not valid: {error}") from error
        if name in amounts:
            raise section.error(f"has {name} twice")
        amounts[name] = amount
    return amounts


def _check_within_limits(field: Field, requests: dict[str, int], limits: dict[str, int]) -> None:
    for name, limit in limits.items():
        if requests[name] > limit:
            raise field.error(f"requests more {name} than its limit")


def _annotations(field: Field) -> dict[str, str]:
    annotations = {key: value.text for key, value in field.items()}
    if annotation_bytes(annotations) > MAX_ANNOTATION_BYTES:
        raise field.error(f"is larger than the limit of {MAX_ANNOTATION_BYTES >> 10} KiB")
    return annotations
