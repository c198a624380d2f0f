"""The process: start-up, signals, the timed chores, and what it tells systemd."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path

from nri_plugin.config.schema import load_config
from nri_plugin.control.server import Control
from nri_plugin.daemon import footprint, selfcheck, supervisor, watch
from nri_plugin.daemon.boot_recorder import BootRecorder, expected_pods
from nri_plugin.daemon.cluster import Cluster
from nri_plugin.daemon.handlers import Handlers
from nri_plugin.daemon.own_devices import find_missing_devices
from nri_plugin.devices.locator import Locator
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.engine.engine import Engine
from nri_plugin.errors import Trouble, UserError
from nri_plugin.host.lock import try_lock
from nri_plugin.host.node_rules import read_rules, require_cgroup_v2
from nri_plugin.host.pod_roots import possible_roots
from nri_plugin.host.probe import HostProbe
from nri_plugin.host.store import FILE_NAME, IN_CHARGE, Store
from nri_plugin.host.sysfs import fingerprint
from nri_plugin.kube.pod_source import NO_PODS
from nri_plugin.kube.podresources_server import PodResourcesServer
from nri_plugin.monitoring.monitor import Monitor
from nri_plugin.nri.session import Session
from nri_plugin.pacing import REST_S

READY_WITHIN_S = 10.0
"""kubelet starts after us, so this is the longest that an absent runtime holds it up."""

_QUIET_S = 1.0

Companion = Callable[[Engine, Cluster | None], Coroutine[None, None, None]]
"""One more chore, from whoever runs the daemon."""

log = logging.getLogger(__name__)


def serve(config_path: Path | None, companion: Companion | None = None) -> None:
    # Its default action would kill us, should a reload come while we start.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    footprint.keep_small()
    config = load_config(config_path)
    require_cgroup_v2(config)
    shape = fingerprint(config.host_root)
    rules = read_rules(config)
    os.umask(0o077)
    if not try_lock(config.run_dir):  # Two instances would fail every creation.
        raise UserError(f"another nri-cpuset is already running: it has locked {config.run_dir}")
    first_since_boot = not any((config.run_dir / name).exists() for name in (FILE_NAME, IN_CHARGE))
    # A reply waits this long for the interpreter while a helper thread has it.
    sys.setswitchinterval(0.0001)
    probe, store, enforcer = (
        HostProbe(config.host, config.run_dir),
        Store(config.run_dir, lambda: possible_roots(config)),
        Enforcer.for_host(config),
    )
    # Not `asyncio.run`, which at the end waits for threads that a hung disk may have stuck.
    loop = asyncio.new_event_loop()
    if first_since_boot and (expected := loop.run_until_complete(expected_pods(config.state_dir))):
        store.save(expected, store.stored.roots)
    daemon = Daemon(config_path, Engine(config, rules, probe, store, enforcer), shape)
    loop.run_until_complete(daemon.run(companion))


class Daemon:
    """Wires the parts to the engine, and runs them until a signal says stop."""

    def __init__(self, config_path: Path | None, engine: Engine, shape: object) -> None:
        self._engine, config = engine, engine.config
        self._locator = Locator(config)
        self._monitor = Monitor(engine)
        self._boot_recorder = BootRecorder(config.state_dir)
        engine.subscribe(self._boot_recorder.note)
        self._control = Control(engine, self._locator, self._monitor)
        self._cluster = Cluster(engine, self._locator.slices) if config.kubeconfig else None
        pods = self._cluster.pods if self._cluster else NO_PODS
        handlers = Handlers(engine, self._locator, self._synchronized, pods)
        self._session = Session(config.nri_socket, handlers, self._monitor.observe)
        self._check = selfcheck.SelfCheck(engine, self._resynchronize)
        self._watcher = watch.Watcher(
            engine, self._locator, config_path, shape, self._session.reconnect
        )
        self._pod_resources = PodResourcesServer(config, engine.snapshot)
        self._ready, self._stopping, self._reloading = (asyncio.Event() for _ in range(3))

    async def run(self, companion: Companion | None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reloading.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stopping.set)
        await self._watcher.start()
        await self._monitor.start()
        gc.collect()
        gc.freeze()  # Spares the collector, and so the replies, a walk over every module.
        chores = [
            self._control.run(),
            self._session.run(),
            self._boot_recorder.run(),
            self._finish_starting(),
            supervisor.feed_watchdog(),
            self._reload_on_request(),
            every(selfcheck.INTERVAL_S, self._check_self),
            every(watch.INTERVAL_S, self._watcher.check_machine, self._watcher.check_kubelet),
        ]
        if companion:
            chores.append(companion(self._engine, self._cluster))
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(chore) for chore in chores]
                await self._stopping.wait()
                supervisor.notify("STOPPING=1")
                log.info("stopping; running containers keep their CPUs")
                for task in tasks:
                    task.cancel()
        finally:
            self._pod_resources.close()
            self._locator.close()
            await self._engine.close()
            await asyncio.gather(self._boot_recorder.close(), self._monitor.close())
        if self._cluster:
            await self._cluster.leave()

    def _synchronized(self) -> None:
        engine, books = self._engine, self._engine.books
        status = f"registered with {engine.health.runtime!r}"
        if engine.mode.standby:
            status += ", standing by"
        else:
            exclusive = sum(bool(container.grant.cpus) for container in books.containers.values())
            counts = len(books.containers), exclusive, books.pool
            log.info("synchronized: %d containers, %d exclusive; the shared pool is %s", *counts)
        log.info("%s", status)
        supervisor.notify(f"STATUS={status}")
        self._ready.set()
        footprint.collect_garbage()

    def _resynchronize(self, why: str) -> bool:
        """Reconnect if the runtime is quiet, since a container made in the gap starts unpinned."""
        quiet = self._session.idle_for(_QUIET_S)
        if quiet:
            self._session.reconnect(why)
        return quiet

    async def _finish_starting(self) -> None:
        try:
            await asyncio.wait_for(self._ready.wait(), READY_WITHIN_S)
        except TimeoutError:
            log.warning("no runtime after %gs; not holding kubelet up any longer", READY_WITHIN_S)
            supervisor.notify("STATUS=waiting for the runtime")
        supervisor.notify("READY=1")
        # These load gRPC and lightkube, which would have slowed the reply to the first Synchronize.
        self._locator.start()
        self._pod_resources.start()
        if self._cluster:
            await self._cluster.run()

    async def _check_self(self) -> None:
        # Rests let the runtime have our CPU, but each costs a wake-up.
        await self._check.run_round(rest=0 if self._session.idle_for(_QUIET_S) else REST_S)
        await find_missing_devices(self._engine, self._locator)
        if self._session.idle_for(_QUIET_S):
            footprint.return_free_memory()

    async def _reload_on_request(self) -> None:
        while await self._reloading.wait():
            self._reloading.clear()
            supervisor.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            await self._watcher.reload()
            supervisor.notify("READY=1")


async def every(seconds: float, *chores: Callable[[], Awaitable[None]]) -> None:
    """Repeat the chores for good. One that fails stops no other, and is logged once."""
    troubles = {chore: Trouble() for chore in chores}
    while True:
        await asyncio.sleep(seconds)
        for chore, trouble in troubles.items():
            try:
                await chore()
            except Exception as error:
                if trouble.begins(repr(error)):
                    log.error("%s", error, exc_info=not isinstance(error, UserError))
            else:
                trouble.ends()
