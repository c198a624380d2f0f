"""The extension point for whatever on the host has to follow the books."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Pod, Unmet
from nri_plugin.allocation.targets import Revision
from nri_plugin.config.schema import Config
from nri_plugin.host.store import Stored


class Drift(NamedTuple):
    """A setting that an audit has found wrong, and has put back."""

    where: str
    cause: Cause
    wrong: str


class Actuator:
    """Keeps one kind of host setting in line with the books. Override what that kind needs.

    After each step the enforcer calls `follow`. Then, whenever CPUs change hands, it calls every
    `release`, moves the cpusets, and calls every `claim`. A container starts only after all that.
    """

    def configure(self, config: Config, rules: Rules) -> None:
        """Take new settings. A step that covers every Guaranteed pod follows."""

    def start_over(self, books: Books) -> None:
        """Assume nothing, and learn what an earlier run has left on the host."""

    def follow(self, books: Books, outcome: Outcome) -> None:
        """Work out what is wanted for the pods in `outcome.records`. It precedes the reply."""

    def revise(self, books: Books, revision: Revision) -> None:
        """Add cgroups of its own to those whose settings are about to be written, or drop them."""

    def disconnected(self) -> None:
        """Note that the runtime has gone, until the next `start_over`."""

    def release(self) -> None:
        """Let go of CPUs that are no longer wanted, before anyone else is given them."""

    def claim(self) -> None:
        """Take the CPUs that are wanted, now that everyone else has left them."""

    async def settled(self, pod: Pod, limit: float) -> None:
        """Wait, for `limit` seconds at most, for background work on the pod's annotations."""

    def unmet(self, books: Books) -> Iterable[tuple[str, Unmet]]:
        """Return what could not be done for containers' annotations, with each one's id."""
        return ()

    async def close(self) -> None:
        """Finish what is under way, and leave every setting in force."""

    def audit(self, books: Books, pod: Pod | None) -> Iterable[Drift]:
        """Read back and repair a Guaranteed pod's settings, or for None those of the node."""
        return ()

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        """Give back what was changed, and return a sentence for each thing.

        It may run without a daemon, so `stored` is all that it knows. Unless it is `for_good`,
        kubelet's static policy takes over.
        """
        return []
