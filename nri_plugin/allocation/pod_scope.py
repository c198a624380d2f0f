"""Under `topologyManagerScope: pod`, keeps room on a pod's nodes for its later containers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.room import room_for
from nri_plugin.allocation.state import NO_GRANT, REST_OF_POD, Claim, Container, Grant, Pod
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Refusal, Request

SET_ASIDE_S = 1800.0
"""How long the room is kept after the pod's latest new container. An init container can be slow."""


def set_aside_rest(books: Books, container: Container, finished: Sequence[Claim]) -> None:
    """Hold what the pod's total leaves, after the first run of one of its containers."""
    pod, policy = container.pod, container.policy
    if policy.scope is not Scope.POD:
        return
    asked = sum(claim.millicpus for claim in pod.claims.values())
    in_init = asked - container.spec.size.millicpus + sum(claim.millicpus for claim in finished)
    if in_init >= pod.millicpus:
        # The total was an init container's, so no more containers need come.
        pod.firm = False
    if not pod.within:
        return
    pod.holds_until = books.probe.now() + SET_ASIDE_S
    count = max(pod.millicpus - asked, 0) // 1000
    if policy.whole_cores:
        count -= count % books.rules.machine.threads_per_core
    live = {*pod.containers.values(), container}
    memory = max(pod.spec.total.memory - sum(each.spec.size.memory for each in live), 0)
    if count or (memory and policy.static_memory and pod.firm):
        room = room_for(books, (), NO_GRANT, {})
        room.available -= books.held
        with suppress(Refusal):  # Only a policy that is not strict admits a pod without room.
            rest = books.placer.place(Request(count, memory, within=pod.within), room, policy)
            grant = NO_GRANT.with_cpus(rest.cpus)
            if pod.firm:
                grant = Grant(grant.cpus, grant.order, mems=rest.mems, booking=rest.booking)
            books.assign(pod, Claim(REST_OF_POD), None, grant)


def release_rest(books: Books, pod: Pod) -> None:
    """Stop keeping room for containers that have not come."""
    if pod.holds_until:
        pod.holds_until = 0.0
        books.touch(pod)
        if rest := pod.claims.get(REST_OF_POD):
            books.drop(pod, rest)
