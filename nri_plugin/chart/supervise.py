"""The pod's first process, which does for the daemon what systemd does for the service.

kubelet waits up to five minutes before it restarts a container, and nothing can be run in one that
has exited. So the container stays, and this restarts the daemon. It imports little, to stay small.
"""

from __future__ import annotations

import logging
import os
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nri_plugin.chart.readiness import READY, STARTING, write_readiness

SILENT_S = 30.0
"""The daemon reports every second. After this long without a word, it is killed."""
STEADY_S = 60.0
"""A daemon that has run for this long is restarted after the shortest pause."""
LONGEST_PAUSE_S = 15.0

_START_WITHIN_S = 60.0
_STOP_WITHIN_S = 15.0
_LABEL_WITHIN_S = 12.0

log = logging.getLogger(__name__)


class Supervisor:
    """Restarts the daemon and writes the readiness file, until a signal says stop."""

    def __init__(self, serve: Sequence[str], mark_inactive: Sequence[str], file: Path) -> None:
        """`serve` is the daemon's command. It prints a line for `file` to say that it is alive."""
        self._serve, self._mark_inactive, self._file = serve, mark_inactive, file
        self._line = STARTING
        self._marked = False
        self._stop, self._ask_to_stop = os.pipe()

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os.write(self._ask_to_stop, b"."))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._report(STARTING)
        pause = 0.0
        while not self._is_stopped_within(pause):
            began = time.monotonic()
            status = self._run_daemon()
            if status == 0 and self._is_stopped_within(0):
                return  # It has labelled the node itself.
            pause = 0.0 if status == 0 or time.monotonic() - began > STEADY_S else pause
            if pause:
                self._label_node()
            pause = min(2 * pause or 0.5, LONGEST_PAUSE_S)
        self._label_node()

    def _run_daemon(self) -> int:
        with subprocess.Popen(self._serve, stdout=subprocess.PIPE) as daemon:
            assert daemon.stdout
            explained = self._relay(daemon, daemon.stdout.fileno())
            status = daemon.wait()
        if self._is_stopped_within(0):
            self._report("stopping")
        elif status == 0:
            self._report(STARTING)  # It has made way for the service.
        elif not (explained and status == 1):
            how = f"signal {-status}" if status < 0 else f"status {status}"
            log.error("the daemon has ended with %s; starting it again", how)
            self._report(f"the daemon has ended with {how}; see the pod's log")
        return status

    def _relay(self, daemon: subprocess.Popen[bytes], pipe: int) -> bool:
        """Pass on the daemon's reports until it ends. Return whether the last was a complaint."""
        awaited, patience, complained = [pipe, self._stop], _START_WITHIN_S, False
        while readable := select.select(awaited, [], [], patience)[0]:
            if self._stop in readable:
                daemon.terminate()
                awaited, patience = [pipe], _STOP_WITHIN_S
            elif lines := os.read(pipe, 1 << 16).decode(errors="replace").splitlines():
                self._report(lines[-1])
                patience, complained = min(patience, SILENT_S), lines[-1] not in (READY, STARTING)
            else:
                return complained
        log.error("the daemon has been silent for %g s; killing it", patience)
        daemon.kill()
        return False

    def _report(self, line: str) -> None:
        if line != self._line and line not in (READY, STARTING):
            log.warning("not ready: %s", line)
        self._line = line
        self._marked &= line != READY
        write_readiness(self._file, line)

    def _label_node(self) -> None:
        """Label the node as inactive, once for each time that the daemon stays away."""
        if not self._marked:
            with suppress(subprocess.TimeoutExpired):
                done = subprocess.run(self._mark_inactive, timeout=_LABEL_WITHIN_S)
                self._marked = done.returncode == 0

    def _is_stopped_within(self, seconds: float) -> bool:
        return bool(select.select([self._stop], [], [], seconds)[0])
