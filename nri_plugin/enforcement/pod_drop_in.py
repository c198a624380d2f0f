"""The drop-in that governs each new Guaranteed pod's slice, whether or not the daemon is there.

It gives the slice the shared pool, and makes it wait while our service is starting. Under
`whileAway: wait` it also asserts a path that exists only while the runtime is talking to us.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.state import Pod
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import Config, WhileAway
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.enforcement.health import UNPROTECTED, HostHealth
from nri_plugin.host.drop_ins import DIRECTORY, DropIns
from nri_plugin.host.life_sign import LifeSign
from nri_plugin.host.store import Stored
from nri_plugin.host.systemd import UNIT, Systemd, Unreachable

OLDEST_SYSTEMD = 252
"""An older one takes a slice with a drop-in for one that exists, and will not make it."""

_FILE = "10-nri-cpuset.conf"
"""It sorts before systemd's own `50-` files, so a property that we set on a pod wins."""
_LINK = "nri-cpuset.connected"
_ASSERTION = "AssertPathExists"
_OTHER_CLASSES = ("burstable", "besteffort", "system")

log = logging.getLogger(__name__)


def protection_in_force(host: HostPaths) -> WhileAway | None:
    """Read from the drop-in what happens to a Guaranteed pod that comes while we are away."""
    files = DropIns(host, _FILE)
    for text in filter(None, map(files.read, files.units())):
        return WhileAway.WAIT if _ASSERTION in text else WhileAway.CONFINE
    return None


class PodDropIn(Actuator):
    """The actuator that keeps the drop-in, and the path that it asserts, up to date."""

    def __init__(self, host: HostPaths, systemd: Systemd, health: HostHealth) -> None:
        self._host, self._systemd, self._health = host, systemd, health
        self._files = DropIns(host, _FILE)
        self._books: Books | None = None
        self._mode, self._connected = WhileAway.CONFINE, False
        self._version: int | None = None
        self._asking: asyncio.Task[None] | None = None
        self._derived_from: object = None
        self._written: dict[str, str] = {}
        self._signs: dict[str, LifeSign] = {}

    def configure(self, config: Config, rules: Rules) -> None:
        self._mode = config.while_away

    def start_over(self, books: Books) -> None:
        self._books, self._connected, self._derived_from = books, True, None
        if self._version is None and self._files.units():
            self._version = OLDEST_SYSTEMD  # An earlier run has asked, since this boot.
        self._ask_version()

    def disconnected(self) -> None:
        self._connected = False
        self.release()

    def release(self) -> None:
        """Rewrite the drop-in, which has to be done before the pool gives CPUs up."""
        if books := self._books:
            inputs = books.pool, books.roots, self._mode, self._connected, self._version
            if inputs != self._derived_from:
                self._derived_from = inputs
                self._apply(books)

    def audit(self, books: Books, pod: Pod | None) -> Iterator[Drift]:
        if pod or not self._books:
            return
        self._ask_version()
        wrong = [unit for unit, text in self._written.items() if self._files.read(unit) != text]
        for unit in wrong:
            del self._written[unit]
            self._sign(unit).withdraw()  # Its directory may be a new one.
        self._apply(books)
        for unit in wrong:
            yield Drift(unit, Cause.DROP_IN, f"{DIRECTORY}/{unit}.d/{_FILE} was changed or gone")

    async def undo(self, stored: Stored, *, for_good: bool) -> list[str]:
        self._books, self._written = None, {}
        self._report("")
        # The masks go last: without them the assertion would stop kubelet from starting.
        units = sorted(self._files.units(), key=lambda unit: not self._files.read(unit))
        try:
            for unit in units:
                self._sign(unit).withdraw()
                self._files.remove(unit)
        except OSError as error:
            log.error("cannot remove our drop-in for new pods: %s", error)
            return [f"could not remove the drop-in for new pods: {error}"]
        return ["removed the drop-in for new pods"] if units else []

    def _apply(self, books: Books) -> None:
        if problem := self._obstacle(books):
            self._report(problem)
        if not self._systemd.running or (self._version or 0) < OLDEST_SYSTEMD:
            return
        try:
            for root in sorted(books.roots):
                if root.endswith(".slice"):
                    self._write_for(root.rpartition("/")[2].removesuffix(".slice"), books)
        except OSError as error:
            self._report(f"cannot write in {DIRECTORY}: {error.strerror}")
        else:
            self._report(problem)

    def _obstacle(self, books: Books) -> str:
        if not self._systemd.running:
            return "systemd is not running here"
        if not all(root.endswith(".slice") for root in books.roots):
            return "kubelet uses the cgroupfs driver"
        if self._version is not None and self._version < OLDEST_SYSTEMD:
            return f"systemd {self._version} is older than {OLDEST_SYSTEMD}"
        return ""

    def _write_for(self, stem: str, books: Books) -> None:
        unit, waits = f"{stem}-.slice", self._mode is WhileAway.WAIT
        lines = ["[Unit]", f"After={UNIT}"]
        lines += [f"{_ASSERTION}={DIRECTORY}/{unit}.d/{_LINK}"] if waits else []
        lines += ["[Slice]", "AllowedCPUs=", f"AllowedCPUs={books.pool}"]
        try:
            # The prefix also matches the other classes' slices, where a file of this name masks it.
            for name in _OTHER_CLASSES:
                self._write(f"{stem}-{name}.slice", "")
                self._write(f"{stem}-{name}-.slice", "")
            self._write(unit, "\n".join(lines))
        finally:
            self._keep_sign(unit)

    def _keep_sign(self, unit: str) -> None:
        """Make the asserted path exist exactly while the runtime is connected.

        That holds under `confine` and after a failed write too: an older assertion may still stand.
        """
        sign = self._sign(unit)
        if not self._connected:
            sign.withdraw()
        elif not sign.is_shown and self._files.directory(unit).is_dir():
            sign.show()

    def _write(self, unit: str, text: str) -> None:
        if self._written.get(unit) != text:
            self._files.write(unit, text)
            self._written[unit] = text

    def _sign(self, unit: str) -> LifeSign:
        if unit not in self._signs:
            self._signs[unit] = LifeSign(self._host, self._files.directory(unit) / _LINK, _FILE)
        return self._signs[unit]

    def _report(self, problem: str) -> None:
        health = self._health
        if problem and problem != health.unprotected_because:
            level = logging.WARNING if self._mode is WhileAway.WAIT else logging.INFO
            log.log(
                level, "a pod that starts while the daemon is away is not confined: %s", problem
            )
        health.unprotected_because = problem
        health.while_away = self._mode if self._written and not problem else UNPROTECTED

    def _ask_version(self) -> None:
        if self._systemd.running and self._version is None and not self._asking:
            self._asking = asyncio.create_task(self._learn_version())

    async def _learn_version(self) -> None:
        with suppress(Unreachable):
            self._version = await self._systemd.version()
        self._asking = None
        if self._version is None:
            self._report("systemd does not answer")
        self.release()
