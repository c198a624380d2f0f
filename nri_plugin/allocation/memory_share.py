"""Says how much static memory each container is charged, so that no pod is charged over its total.

With pod-level resources, a container without a memory limit shows its pod's, and containers' own
limits may add up to more than that.
"""

from __future__ import annotations

from nri_plugin.allocation.books import Books, booked
from nri_plugin.allocation.eligibility import why_shared
from nri_plugin.allocation.pod_level import memory_limit
from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.state import REST_OF_POD, Container, Sizing
from nri_plugin.allocation.workload import Size


def memory_to_book(books: Books, container: Container, size: Size) -> int:
    """Return the container's limit, as far as its neighbours' bookings leave it of the pod's.

    A shared container that is known to have inherited the pod's limit is charged nothing.
    """
    if not books.rules.policy.static_memory:
        return size.memory
    if _shares_and_inherits(books, container, size):
        return 0
    others = _of_neighbours(container)
    total = others and memory_limit(books, container.pod)
    return min(size.memory, max(total - others, 0)) if total else size.memory


def beyond_pod_limit(books: Books, newcomer: Container) -> int:
    """Return by how much the pod's bookings would exceed its limit, with all of the newcomer's."""
    size, total = newcomer.spec.size, memory_limit(books, newcomer.pod)
    if not total or _shares_and_inherits(books, newcomer, size):
        return 0
    return max(_of_neighbours(newcomer) + size.memory - total, 0)


def _shares_and_inherits(books: Books, container: Container, size: Size) -> bool:
    pod, claim, name = container.pod, container.claim, container.spec.name
    # In a shrink kubelet lowers the pod's limit last, and it never resizes a debug container.
    most = max(size.memory, container.spec.size.memory)
    if claim and claim.sizing is not Sizing.OWN:
        return 0 < (memory_limit(books, pod) or pod.spec.total.memory) <= most
    if pod.shape is None or name in pod.inits or container.grant.booking:
        return False
    # Only with pod-level resources can one of several lasting containers show the whole limit.
    others = (each.role is not Role.INIT and each.name != name for each in pod.shape.containers)
    return most == pod.shape.memory and bool(why_shared(container, size)) and any(others)


def _of_neighbours(container: Container) -> int:
    """Return the memory that is booked for the pod's other containers, stopped ones included."""
    pod, name = container.pod, container.spec.name
    if name not in pod.claims or name in pod.inits:
        # It may be an init container or follow one, and so take its turn in the holds' room.
        live = (claim for claim in pod.claims.values() if claim.container and claim.name != name)
        return sum(booked(claim).memory for claim in live)
    apart = (pod.claims[each] for each in (name, REST_OF_POD) if each in pod.claims)
    return pod.booked_memory - sum(booked(claim).memory for claim in apart)
