"""What the books have under a `namespace/pod/container` that someone has typed."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.state import Claim, Container, StandingRefusal
from nri_plugin.engine.mode import Mode
from nri_plugin.errors import UserError
from nri_plugin.wording import printable

_SUGGESTED = 5


class Named(NamedTuple):
    """What goes by one name. Where two pods share it, each field is the newer pod's."""

    container: Container | None
    refusal: StandingRefusal | None
    hold: Claim | None
    not_found: UserError
    """To raise if these will not do."""


def look_up(books: Books, subject: str) -> Named:
    pods = [pod for pod in books.pods.values() if f"/{pod.spec.name}/" in f"/{subject}/"]
    live = {str(each.ref): each for pod in pods for each in pod.containers.values()}
    refused = {str(each.ref): each for pod in pods for each in pod.refused.values()}
    held = {str(pod.ref(claim.name)): claim for claim, pod in books.holds.items()}
    # An init container may have borrowed all of a hold's CPUs.
    held |= {str(pod.ref(c.name)): c for pod in pods for c in pod.claims.values() if c.whole}
    alike = " or ".join([each for each in live | refused if each != subject][:_SUGGESTED])
    hint = f"did you mean {alike}?" if alike else "`nri-cpuset status --all` lists them"
    error = UserError(printable(f"no container {subject[:300]} runs on this node; {hint}"))
    return Named(live.get(subject), refused.get(subject), held.get(subject), error)


def require_active(mode: Mode) -> None:
    """Raise unless the books say what runs."""
    if mode.standby:
        raise UserError("the daemon is standing by, while kubelet's static policy is in charge")
    if not mode.connected:
        raise UserError("the daemon is not connected to the runtime, so it cannot tell what runs")
