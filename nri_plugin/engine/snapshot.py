"""The containers at one moment, for `status` and the metrics, whose work is done in slices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.state import Container, Grant, Pod
from nri_plugin.allocation.state import StandingRefusal as Refused
from nri_plugin.pacing import paced


class StandingRefusal(NamedTuple):
    """A refusal that has not been overcome."""

    pod: Pod
    container: str
    refused: Refused

    @property
    def operation(self) -> str:
        return "resize" if self.refused.resize else "create"


class Census(NamedTuple):
    containers: list[Container]
    grants: dict[Container, Grant]
    """Of those that have a claim."""
    shared: int
    shared_millicpus: int
    degraded: int
    refusals: list[StandingRefusal]


async def take_census(books: Books) -> Census:
    containers = list(books.containers.values())
    # In one go, or a CPU that changes hands meanwhile could show as held twice.
    grants = {each: each.claim.grant for each in containers if each.claim}
    shared = millicpus = degraded = 0
    async for each in paced(containers):
        degraded += bool(each.problem)
        if each not in grants or not grants[each].cpus:
            shared += 1
            millicpus += each.spec.size.millicpus
    refusals = standing_refusals(books.pods.values())
    return Census(containers, grants, shared, millicpus, degraded, refusals)


def standing_refusals(pods: Iterable[Pod]) -> list[StandingRefusal]:
    return [StandingRefusal(p, *each) for p in pods if p.refused for each in p.refused.items()]
