"""Follows what changes around the daemon: its config, the machine, and kubelet's policy.

A thread does the reading, since a disk can hang.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nri_plugin.allocation.rules import Rules
from nri_plugin.config.kubelet_files import kubelet_is_static
from nri_plugin.config.schema import Config, load_config
from nri_plugin.enforcement.release import release
from nri_plugin.engine.engine import Node
from nri_plugin.errors import UserError
from nri_plugin.host.node_rules import read_rules
from nri_plugin.host.sysfs import fingerprint
from nri_plugin.host.systemd import Unreachable

INTERVAL_S = 2.0

_RELEASE_WITHIN_S = 10.0
_FIXED_AT_START = {
    "nri_socket": "nriSocket",
    "host_root": "hostRoot",
    "kubelet_root": "kubeletRoot",
    "state_dir": "stateDir",
    "run_dir": "runDir",
    "metrics_address": "metricsAddress",
}

log = logging.getLogger(__name__)


class Watcher:
    def __init__(
        self, node: Node, config_path: Path | None, shape: object, reconnect: Callable[[str], None]
    ) -> None:
        """`shape` is the machine's fingerprint from before the node's rules were read."""
        self._node, self._config_path = node, config_path
        self._shape, self._reconnect = shape, reconnect

    async def start(self) -> None:
        _describe(self._node.books.rules)
        await self._follow_kubelet(kubelet_is_static(self._node.config))

    async def look(self) -> None:
        config = self._node.config
        shape, static = await asyncio.to_thread(
            lambda: (fingerprint(config.host_root), kubelet_is_static(config))
        )
        if shape != self._shape:
            rules = await asyncio.to_thread(read_rules, config, starting=False)
            if config is self._node.config:
                self._shape = shape
                self._change("the machine has changed", config, rules)
        await self._follow_kubelet(static)

    async def reload(self) -> None:
        try:
            config, rules = await asyncio.to_thread(self._read_config)
        except UserError as error:
            log.error("the new config is rejected, and the old one stays: %s", error)
            self._node.health.config_rejected = True
        else:
            self._node.health.config_rejected = False
            self._change("reloaded the config", config, rules)

    def _read_config(self) -> tuple[Config, Rules]:
        old, new = self._node.config, load_config(self._config_path)
        for field, key in _FIXED_AT_START.items():
            if getattr(new, field) != getattr(old, field):
                log.warning("a new %s takes effect only at a restart", key)
        new = replace(new, **{field: getattr(old, field) for field in _FIXED_AT_START})
        return new, read_rules(new)

    def _change(self, why: str, config: Config, rules: Rules) -> None:
        log.info("%s", why)
        _describe(rules)
        self._node.change(config, rules)

    async def _follow_kubelet(self, static: bool) -> None:
        health = self._node.health
        if static and not health.standby:
            await self._stand_by()
        elif health.standby and not static:
            health.standby = False
            self._reconnect("taking over, now that kubelet's policy is no longer static")

    async def _stand_by(self) -> None:
        node = self._node
        log.warning(
            "standing by, because kubelet's CPU manager policy is static. To hand over, set "
            "cpuManagerPolicy: none, delete %s and restart kubelet",
            node.config.kubelet_root / "cpu_manager_state",
        )
        records = node.records()
        node.stand_by()
        try:
            # Our settings on the pods' cgroups would override the cpusets that kubelet gives.
            await asyncio.wait_for(release(node.config, records, quotas=False), _RELEASE_WITHIN_S)
        except (Unreachable, TimeoutError) as error:
            log.error("cannot clear our unit properties: %r", error)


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
