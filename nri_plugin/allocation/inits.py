"""Tells init containers from others, which the runtime does not mark.

A pod that creates a container for the first time has finished with those that have stopped. It
remembers their names, because `RestartAllContainers` and a reboot run them again.
"""

from __future__ import annotations

from collections.abc import Sequence

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.state import REST_OF_POD, Claim, Container, Pod, Sizing
from nri_plugin.allocation.workload import ContainerSpec, Phase


def is_first_run(pod: Pod, spec: ContainerSpec) -> bool:
    """Whether this container shows that the pod has moved on. A debug container has no size."""
    known = pod.shape or spec.name in pod.claims or spec.name in pod.inits
    return (
        bool(spec.size.millicpus) and not known and not any(c.planned for c in pod.claims.values())
    )


def note_unseen_init(pod: Pod, spec: ContainerSpec) -> None:
    """Take for an init container one that is new, yet precedes those that ran before a reboot.

    It had finished by the time that we first saw its pod.
    """
    awaited = next((claim.name for claim in pod.claims.values() if claim.from_last_boot), None)
    if awaited and is_first_run(pod, spec):
        pod.inits[spec.name] = awaited


def proves_end(pod: Pod, newcomer: str, other: str) -> bool:
    """Whether a shape has named `other` an init container, and `newcomer` cannot run beside it.

    A debug container can, and so can a sidecar that came before it and has crashed.
    """
    if pod.inits.get(other) != "":
        return False
    if not pod.shape:
        claim = pod.claims.get(newcomer)
        return newcomer in pod.inits or bool(claim and claim.planned)
    names = [each.name for each in pod.shape.containers]
    own = pod.shape.container(newcomer)
    return own is not None and (
        own.role is not Role.SIDECAR or other in names[: names.index(newcomer)]
    )


def stopped_claims(pod: Pod) -> list[Claim]:
    return [claim for claim in pod.claims.values() if not claim.container]


def finish_inits(books: Books, pod: Pod, claims: Sequence[Claim], follower: str) -> None:
    """End these holds, which the first run of `follower` shows to have been init containers'."""
    for claim in claims:
        books.drop(pod, claim)
        if claim.name != REST_OF_POD:
            pod.inits[claim.name] = follower


def correct_inits(pod: Pod, name: str) -> None:
    """Forget supposed init containers that run beside their follower, now that `name` comes."""
    if pod.inits:
        live = {name, *pod.containers}
        pod.inits = {init: after for init, after in pod.inits.items() if not {init, after} <= live}


def end_known_inits(books: Books, pod: Pod) -> None:
    """End the holds of known init containers, and give the pod's others what those borrowed."""
    ended = [claim for name in pod.inits if (claim := pod.claims.get(name)) and not claim.container]
    if not ended:
        return
    for claim in ended:
        books.drop(pod, claim)
    for hold in stopped_claims(pod):
        if not hold.whole:
            continue
        grant, keep = hold.whole
        cpus = hold.grant.cpus | (grant.cpus & books.free - books.held)
        books.assign(pod, hold, None, grant.with_cpus(cpus))
        hold.keep, hold.broken = keep & cpus, cpus != grant.cpus
        hold.whole = hold.whole if hold.broken else None


def moved_on_to(books: Books, container: Container) -> list[Container]:
    """Return the containers that show a stopping one to have been an init container.

    They are there already if its stop is late.
    """
    if container.pod.shape:
        return []
    live = list(container.pod.containers.values())
    unseen = not books.probe.has_seen_running(container)

    def gave_way(other: Container, claim: Claim) -> bool:
        same_size = other.spec.size.millicpus == container.spec.size.millicpus
        return unseen and same_size and claim.sizing is not Sizing.OWN

    return [
        other
        for other in live[live.index(container) + 1 :]
        if other.claim and other.spec.size.millicpus and not other.successor
        if other.spec.phase is Phase.CREATED or gave_way(other, other.claim)
    ]
