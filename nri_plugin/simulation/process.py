"""A plugin as a child process."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nri_plugin.errors import UserError
from nri_plugin.simulation.plugin_port import PluginPort
from nri_plugin.simulation.waiting import wait_until

_START_TIMEOUT_S = 30.0
_STOP_TIMEOUT_S = 10.0
# These would let the child speak for the service or the pod that we run in.
_NOT_INHERITED = (
    *("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"),
    *("KUBERNETES_SERVICE_HOST", "NODE_NAME", "NRI_CPUSET_READINESS"),
)


class PluginProcess:
    """Starts, signals and kills a plugin, and keeps its log."""

    def __init__(self, command: Sequence[str], log_path: Path, port: PluginPort) -> None:
        self.command = list(command)
        self.environment = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        self._log_path = log_path
        self._port = port
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def log(self) -> str:
        """The plugin's standard output and error, over all its runs."""
        return self._log_path.read_text(errors="replace")

    def start(self, wait: bool = True) -> None:
        """With `wait`, return once it is synchronized, and raise UserError if it exits instead."""
        if self.running:
            raise RuntimeError("the plugin is already running")
        sessions = self._port.sessions
        with self._log_path.open("ab") as log:
            logged = log.tell()
            self._process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.environment
            )
        if not wait:
            return
        with suppress(TimeoutError):
            wait_until(lambda: self._port.sessions > sessions or not self.running, _START_TIMEOUT_S)
        if self._port.sessions == sessions:
            said = self._log_path.read_bytes()[logged:].decode(errors="replace").strip()
            raise UserError("\n".join(["the plugin did not start:", said, *self._port.drops]))

    def signal(self, number: int) -> None:
        self._started().send_signal(number)

    def wait(self, timeout: float = _STOP_TIMEOUT_S) -> int:
        """Wait for it to exit, and return its status."""
        return self._started().wait(timeout)

    def stop(self) -> int:
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self) -> None:
        """Send SIGKILL, but not between the emptying of a cgroup's file and the write to it.

        The kernel's files have no such moment: they keep their value until the write.
        """
        if self.running:
            with suppress(TimeoutError):
                wait_until(self._freeze_between_writes, _STOP_TIMEOUT_S)
            self.signal(signal.SIGKILL)
            self.wait()

    def restart(self) -> None:
        """Kill the plugin, and start it again."""
        self.kill()
        self.start()

    def _freeze_between_writes(self) -> bool:
        """Stop the process. If it has emptied a cgroup's file, let it go on and return False."""
        self.signal(signal.SIGSTOP)
        with suppress(OSError):  # It has exited.
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            for file in Path(f"/proc/{self.pid}/fd").iterdir():
                if re.search("/sys/|/proc/irq/", os.readlink(file)) and not file.stat().st_size:
                    self.signal(signal.SIGCONT)
                    return False
        return True

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise RuntimeError("the plugin has not been started")
        return self._process
