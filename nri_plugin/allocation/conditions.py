"""The ways in which a running container falls short of the promises.

Conditions are derived from the books whenever someone asks, so each is reported for exactly as
long as it is true. Its onset is also an event, `degraded`.
"""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from nri_plugin.allocation.annotations import PREFIX
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause, Kind
from nri_plugin.allocation.state import Container, Sizing, Unmet
from nri_plugin.placement.request import Reason


class ConditionType(StrEnum):
    WRONG_SIZE = "WrongSize"
    RESERVED_CPU = "ReservedCPU"
    NO_SHARED_POOL = "NoSharedPool"
    POD_LEVEL = "PodLevelResources"
    IGNORED_ANNOTATION = "IgnoredAnnotation"
    UNMET_ANNOTATION = "UnmetAnnotation"
    MANAGED_INTERRUPTS = "ManagedInterrupts"
    FAULT = "InternalError"


class Condition(NamedTuple):
    type: ConditionType
    reason: str
    """The reason of its event."""
    message: str
    """A sentence without its subject, such as `stays on reserved CPUs 0`."""
    annotation: str = ""
    """The annotation that the host does not meet, if it is about one."""


def conditions(books: Books, container: Container) -> tuple[Condition, ...]:
    found = []
    if obstacle := books.waiting.get(container):
        has, asks = len(container.grant.cpus), container.spec.size.millicpus / 1000
        runs = f"on {has} CPUs" if has else "in the shared pool"
        message = f"asks for {asks:g} CPUs but runs {runs}: {obstacle.problem}"
        found.append(Condition(ConditionType.WRONG_SIZE, obstacle.reason, message))
    if claim := container.claim:
        if reserved := claim.grant.cpus & books.rules.reserved:
            message = f"stays on reserved CPUs {reserved}"
            found.append(Condition(ConditionType.RESERVED_CPU, Cause.RESERVED, message))
        if claim.grant.cpus and claim.grant.cpus & books.pool:
            message = "shares its CPUs, because no other CPU is left for the shared pool"
            found.append(Condition(ConditionType.NO_SHARED_POOL, Cause.OFFLINE, message))
        if claim.sizing is Sizing.YIELDED:
            message = "runs shared: with pod-level resources, a neighbour has the pod's CPUs"
            found.append(Condition(ConditionType.POD_LEVEL, Cause.POD_LEVEL, message))
    if container.ignored:
        message = f"runs without some of its annotations: {'; '.join(container.ignored)}"
        found.append(Condition(ConditionType.IGNORED_ANNOTATION, Reason.ANNOTATION, message))
    if container.pod.spec.annotations:
        found += map(_of_unmet, _unmet(books, container))
    if container.fault:
        message = f"could not be taken on: {container.fault}"
        found.append(Condition(ConditionType.FAULT, Reason.INTERNAL, message))
    return tuple(found)


def _unmet(books: Books, container: Container) -> list[Unmet]:
    """List the ways in which its annotations that change the host are not in force."""
    options, claim = container.pod_options, container.claim
    if not (asked := options.of_host):
        return []
    if not (claim and claim.cpus):
        # Beside another container, a shared one is not who the pod's annotation is for.
        alone = not claim or container.spec.size.millicpus >= container.pod.millicpus
        return [Unmet(name, "it has no exclusive CPUs") for name in asked if alone]
    found = list(books.unmet.get(container.spec.id, ()))
    if options.own_interrupts and (unknown := container.devices_unknown) is not None:
        if unknown:
            found.append(Unmet("own-interrupts", f"some of its devices may be missed: {unknown}"))
        elif not container.own_devices:
            found.append(Unmet("own-interrupts", "it has no PCI device, and names none in near"))
    return found


def _of_unmet(unmet: Unmet) -> Condition:
    message = f"falls short of {PREFIX}{unmet.annotation}: {unmet.why}"
    if unmet.managed:
        return Condition(ConditionType.MANAGED_INTERRUPTS, Cause.MANAGED, message)
    return Condition(ConditionType.UNMET_ANNOTATION, Cause.UNMET, message, unmet.annotation)


def report_conditions(books: Books, container: Container) -> None:
    """Give an event for each of the container's conditions that has not had one."""
    present = conditions(books, container)
    for condition in present:
        if condition.type not in container.reported:
            cpus = container.grant.active
            books.report(Kind.DEGRADED, condition.reason, container.ref, condition.message, cpus)
    container.reported = tuple(condition.type for condition in present)
