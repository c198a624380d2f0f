"""irqbalance, as far as its socket and its bans go, with the limits of its older versions."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nri_plugin.host.kernelfile import format_mask
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_LONGEST_COMMAND = 500
_HEAP = "1"
"""What lies behind a command. Older versions read on until they come to a NUL."""


class StandInIrqbalance:
    """Answers from a thread. Its rounds come only when `run_round` is called.

    `cpus` and `interrupts` are the bans in its own config, to which each start returns.
    """

    def __init__(
        self, root: Path, cpus: CpuSet = EMPTY, interrupts: Iterable[int] = (), interval: int = 10
    ) -> None:
        self.commands: list[str] = []
        """Every setting that it has been sent."""
        self.answering = threading.Event()
        """Clear this to make it hang."""
        self.answering.set()
        self._directory, self._interval = root / "run/irqbalance", interval
        self._configured = cpus, frozenset(interrupts)
        self._pid = 700

    def start(self) -> None:
        self._pid += 1
        self.banned_cpus, self.banned_interrupts = self._configured
        self._shown = self.banned_cpus
        self._directory.mkdir(parents=True, exist_ok=True)
        self._path = self._directory / f"irqbalance{self._pid}.sock"
        self._server = socket.create_server(str(self._path), family=socket.AF_UNIX, backlog=1)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def kill(self) -> None:
        """End it, and leave its socket's file behind."""
        self.answering.set()
        self._server.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._server.close()

    def run_round(self) -> None:
        """Read the ban of CPUs, which `setup` shows only from then on."""
        self._shown = self.banned_cpus

    def __enter__(self) -> StandInIrqbalance:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _serve(self) -> None:
        with suppress(OSError):
            while self.answering.wait():
                connection, _ = self._server.accept()
                with connection, suppress(ConnectionError):
                    self.answering.wait()
                    received = connection.recv(_LONGEST_COMMAND).decode()
                    if reply := self._answer((received + _HEAP).partition("\0")[0]):
                        connection.sendall(reply.encode())

    def _answer(self, command: str) -> str:
        if command.startswith("setup"):
            listed = "".join(f"IRQ {n} LOAD 0 DIFF 0 CLASS 0 " for n in self.banned_interrupts)
            return f"SLEEP {self._interval} {listed}BANNED {format_mask(self._shown, '0' * 8)}"
        self.commands.append(command)
        if command.startswith("settings cpus "):
            word = command.split()[2]  # An empty list ends the real one too.
            self.banned_cpus = self._configured[0] if word == "NULL" else CpuSet.parse(word)
        elif command.startswith("settings ban irqs "):
            words = command.split()[3:]
            self.banned_interrupts = frozenset(() if words == ["NONE"] else map(int, words))
        return ""
