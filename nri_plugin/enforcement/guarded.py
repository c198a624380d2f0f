"""Keeps one actuator's failure from stopping the cpusets, or any other actuator."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Pod, Unmet
from nri_plugin.allocation.targets import Revision
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.errors import Trouble
from nri_plugin.host.store import Stored

log = logging.getLogger(__name__)


class Guarded(Actuator):
    """An actuator whose exceptions are logged instead of raised, except in `undo`."""

    def __init__(self, actuator: Actuator) -> None:
        self._actuator, self._trouble = actuator, Trouble()

    def configure(self, config: Config, rules: Rules) -> None:
        self._run(lambda: self._actuator.configure(config, rules))

    def start_over(self, books: Books) -> None:
        self._run(lambda: self._actuator.start_over(books))

    def follow(self, books: Books, outcome: Outcome) -> None:
        self._run(lambda: self._actuator.follow(books, outcome))

    def revise(self, books: Books, revision: Revision) -> None:
        self._run(lambda: self._actuator.revise(books, revision))

    def disconnected(self) -> None:
        self._run(self._actuator.disconnected)

    def release(self) -> None:
        self._run(self._actuator.release)

    def claim(self) -> None:
        self._run(self._actuator.claim)

    async def settled(self, pod: Pod, limit: float) -> None:
        await self._actuator.settled(pod, limit)

    def unmet(self, books: Books) -> Iterable[tuple[str, Unmet]]:
        found: list[tuple[str, Unmet]] = []
        self._run(lambda: found.extend(self._actuator.unmet(books)))
        return found

    async def close(self) -> None:
        await self._actuator.close()

    def audit(self, books: Books, pod: Pod | None) -> Iterable[Drift]:
        found: list[Drift] = []
        self._run(lambda: found.extend(self._actuator.audit(books, pod)))
        return found

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        return await self._actuator.undo(stored, for_good=for_good)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if self._trouble.begins(repr(error)):
                log.exception("%s failed", type(self._actuator).__name__)
