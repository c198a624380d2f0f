"""What the books have under a `namespace/pod/container` that someone has typed."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.state import Claim, Container
from nri_plugin.engine.engine import Node
from nri_plugin.engine.snapshot import StandingRefusal, standing_refusals
from nri_plugin.errors import UserError
from nri_plugin.pacing import paced
from nri_plugin.wording import printable

_SUGGESTED = 5


class Named(NamedTuple):
    """Of two namesakes, each is the newer pod's."""

    container: Container | None
    refusal: StandingRefusal | None
    hold: Claim | None
    not_found: UserError
    """To raise if these will not do."""


async def look_up(node: Node, subject: str) -> Named:
    everyone = paced(list(node.books.pods.values()))
    uids = [pod.spec.uid async for pod in everyone if f"/{pod.spec.name}/" in f"/{subject}/"]
    # The books may have changed between slices.
    pods = [node.books.pods[uid] for uid in uids if uid in node.books.pods]
    live = {each.subject: each for pod in pods for each in pod.containers.values()}
    refused = {each.pod.subject(each.container): each for each in standing_refusals(pods)}
    held = {
        pod.subject(name): claim
        for pod in pods
        for name, claim in pod.claims.items()
        if claim in node.books.holds
    }
    alike = " or ".join([each for each in live | refused if each != subject][:_SUGGESTED])
    hint = f"did you mean {alike}?" if alike else "`nri-cpuset status --all` lists them"
    error = UserError(printable(f"no container {subject[:300]} runs on this node; {hint}"))
    return Named(live.get(subject), refused.get(subject), held.get(subject), error)


def require_charge(node: Node) -> None:
    """Raise unless the books say what runs."""
    if node.health.standby:
        raise UserError("the daemon is standing by, while kubelet's static policy is in charge")
    if not node.health.connected:
        raise UserError("the daemon is not connected to the runtime, so it cannot tell what runs")
