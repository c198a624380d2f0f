"""The process: start-up, signals, the timed chores, and what it tells systemd."""

from __future__ import annotations

import asyncio
import fcntl
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from nri_plugin.config.schema import load_config
from nri_plugin.daemon import selfcheck, watch
from nri_plugin.daemon.footprint import return_free_memory
from nri_plugin.daemon.handlers import Plugin
from nri_plugin.engine.engine import Node
from nri_plugin.errors import UserError
from nri_plugin.host import systemd
from nri_plugin.host.node_rules import read_rules, require_cgroup_v2
from nri_plugin.host.sysfs import fingerprint
from nri_plugin.kube.podresources_server import Allocations, PodResourcesServer
from nri_plugin.monitoring.monitor import Monitor
from nri_plugin.nri.session import Session
from nri_plugin.pacing import REST_S

READY_WITHIN_S = 10.0
"""kubelet starts after us, so this is the longest that an absent runtime holds it up."""

_QUIET_S = 1.0

log = logging.getLogger(__name__)


def serve(config_path: Path | None) -> None:
    # Its default action would kill us, should a reload come while we start.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = load_config(config_path)
    require_cgroup_v2(config)
    shape = fingerprint(config.host_root)
    rules = read_rules(config)
    os.umask(0o077)
    _lock(config.run_dir)
    # A reply waits this long for the interpreter while a helper thread has it.
    sys.setswitchinterval(0.0001)
    # Not `asyncio.run`, which at the end waits for threads that a hung disk may have stuck.
    daemon = Daemon(config_path, Node(config, rules), shape)
    asyncio.new_event_loop().run_until_complete(daemon.run())


def _lock(run_dir: Path) -> None:
    """Held until the process ends. Two instances would fail every creation between them."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(run_dir, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another nri-cpuset is already running: it has locked {run_dir}") from None
    except OSError as error:
        raise UserError(f"cannot use runDir {run_dir}: {error.strerror}; run as root") from error


class Daemon:
    def __init__(self, config_path: Path | None, node: Node, shape: object) -> None:
        self._node = node
        self._monitor = Monitor(node)
        node.on_events = self._monitor.record
        plugin = Plugin(node, self._synchronized)
        self._session = Session(node.config.nri_socket, plugin, self._monitor.observe)
        self._check = selfcheck.SelfCheck(node, self._resynchronize)
        self._watcher = watch.Watcher(node, config_path, shape, self._session.reconnect)
        self._pod_resources = PodResourcesServer(node.config, lambda: Allocations.of(node.books))
        self._ready, self._stopping, self._reloading = (asyncio.Event() for _ in range(3))

    async def run(self) -> None:
        loop, node = asyncio.get_running_loop(), self._node
        loop.add_signal_handler(signal.SIGHUP, self._reloading.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stopping.set)
        await self._watcher.start()
        await self._monitor.start()
        gc.freeze()  # Spares the collector, and so the replies, a walk over every module.
        chores = [
            self._session.run(),
            self._finish_starting(),
            self._feed_watchdog(),
            self._reload_on_request(),
            _every(selfcheck.INTERVAL_S, self._check_self),
            _every(watch.INTERVAL_S, self._watcher.look),
        ]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(chore) for chore in chores]
                await self._stopping.wait()
                systemd.notify("STOPPING=1")
                log.info("stopping; running containers keep their CPUs")
                for task in tasks:
                    task.cancel()
        finally:
            self._pod_resources.close()
            node.locator.close()
            await node.close()
            await self._monitor.close()

    def _synchronized(self) -> None:
        books, health = self._node.books, self._node.health
        status = f"registered with {health.runtime!r}"
        if health.standby:
            status += ", standing by"
        else:
            exclusive = sum(bool(container.grant.cpus) for container in books.containers.values())
            counts = len(books.containers), exclusive, books.pool
            log.info("synchronized: %d containers, %d exclusive; the shared pool is %s", *counts)
        log.info("%s", status)
        systemd.notify(f"STATUS={status}")
        self._ready.set()
        return_free_memory()

    def _resynchronize(self, why: str) -> bool:
        """A container created in the gap would start unpinned, so pick a quiet moment."""
        quiet = self._session.idle_for(_QUIET_S)
        if quiet:
            self._session.reconnect(why)
        return quiet

    async def _finish_starting(self) -> None:
        try:
            await asyncio.wait_for(self._ready.wait(), READY_WITHIN_S)
        except TimeoutError:
            log.warning("no runtime after %gs; not holding kubelet up any longer", READY_WITHIN_S)
            systemd.notify("STATUS=waiting for the runtime")
        systemd.notify("READY=1")
        # These load gRPC, which would have slowed the reply to the first Synchronize.
        self._node.locator.start()
        self._pod_resources.start()

    async def _feed_watchdog(self) -> None:
        while limit := systemd.watchdog_seconds():
            systemd.notify("WATCHDOG=1")
            await asyncio.sleep(limit / 4)

    async def _check_self(self) -> None:
        if self._node.in_charge:
            # Rests let the runtime have our CPU, but each costs a wake-up.
            await self._check.run_round(rest=0 if self._session.idle_for(_QUIET_S) else REST_S)

    async def _reload_on_request(self) -> None:
        while await self._reloading.wait():
            self._reloading.clear()
            systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            await self._watcher.reload()
            systemd.notify("READY=1")


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    complaint = ""
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except Exception as error:
            if complaint != (complaint := repr(error)):
                log.error("%s", error, exc_info=not isinstance(error, UserError))
