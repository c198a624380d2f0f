"""Watches what changes around the daemon: its config, the machine, and kubelet's policy.

A thread does the reading, since a disk can hang.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from nri_plugin.allocation.rules import Rules
from nri_plugin.config.kubelet_files import kubelet_is_static
from nri_plugin.config.schema import Config, load_config, with_fixed_keys
from nri_plugin.devices.locator import Locator
from nri_plugin.engine.engine import Engine
from nri_plugin.errors import UserError
from nri_plugin.host.node_rules import read_rules
from nri_plugin.host.sysfs import fingerprint
from nri_plugin.host.systemd import Unreachable

INTERVAL_S = 2.0

_UNDO_WITHIN_S = 10.0

log = logging.getLogger(__name__)


class Watcher:
    """Passes changes of the config, the machine and kubelet's policy on to the engine."""

    def __init__(
        self,
        engine: Engine,
        locator: Locator,
        config_path: Path | None,
        shape: object,
        reconnect: Callable[[str], None],
    ) -> None:
        """`shape` is the machine's fingerprint from before the engine's rules were read."""
        self._engine, self._locator, self._config_path = engine, locator, config_path
        self._shape, self._reconnect = shape, reconnect

    async def start(self) -> None:
        _describe(self._engine.books.rules)
        await self._follow_policy(kubelet_is_static(self._engine.config))

    async def check_kubelet(self) -> None:
        await self._follow_policy(await asyncio.to_thread(kubelet_is_static, self._engine.config))

    async def check_machine(self) -> None:
        config = self._engine.config
        shape = await asyncio.to_thread(fingerprint, config.host_root)
        if shape != self._shape:
            rules = await asyncio.to_thread(read_rules, config, starting=False)
            if config is self._engine.config:
                self._shape = shape
                self._change("the machine has changed", config, rules)

    async def reload(self) -> None:
        try:
            config, rules = await asyncio.to_thread(self._read_config)
        except UserError as error:
            log.error("the new config is rejected, and the old one stays: %s", error)
            self._engine.health.config_rejected = True
        else:
            self._engine.health.config_rejected = False
            self._change("reloaded the config", config, rules)

    def _read_config(self) -> tuple[Config, Rules]:
        config, postponed = with_fixed_keys(self._engine.config, load_config(self._config_path))
        for key in postponed:
            log.warning("a new %s takes effect only at a restart", key)
        return config, read_rules(config)

    def _change(self, why: str, config: Config, rules: Rules) -> None:
        log.info("%s", why)
        _describe(rules)
        self._locator.config = config
        self._engine.reconfigure(config, rules)

    async def _follow_policy(self, static: bool) -> None:
        engine = self._engine
        if static and not engine.mode.standby:
            log.warning(
                "standing by, because kubelet's CPU manager policy is static. To hand over, set "
                "cpuManagerPolicy: none, delete %s and restart kubelet",
                engine.config.kubelet_root / "cpu_manager_state",
            )
            try:
                await asyncio.wait_for(engine.stand_by(), _UNDO_WITHIN_S)
            except (Unreachable, TimeoutError) as error:
                log.error("cannot clear our unit properties: %r", error)
        elif engine.mode.standby and not static:
            engine.take_over()
            self._reconnect("taking over, now that kubelet's policy is no longer static")


def _describe(rules: Rules) -> None:
    machine, policy = rules.machine, rules.policy
    log.info(
        "CPUs %s on %d NUMA nodes; reserved %s; isolated %s; placement %s, topology policy %s%s",
        machine.online,
        len(machine.cpus_by_node),
        rules.reserved or "none",
        rules.isolated or "none",
        policy.strategy,
        policy.topology,
        "".join(f", {option}" for option in sorted(policy.options)),
    )
