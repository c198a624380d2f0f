"""Keeps the daemon's config file in line with the ConfigMap and the node's label."""

from __future__ import annotations

import asyncio
import logging
import signal
from pathlib import Path

from nri_plugin.chart.configs import DEFAULT, Configs, pod_config
from nri_plugin.chart.node_labels import read_config_name, watch_config_name
from nri_plugin.engine.engine import Engine
from nri_plugin.errors import Trouble, UserError
from nri_plugin.kube.api import Api

log = logging.getLogger(__name__)


class Follower:
    """Writes the config file, and has the daemon reload it after each change."""

    def __init__(self, configs: Configs, config_path: Path) -> None:
        self._name = DEFAULT
        self._configs, self._config_path = configs, config_path
        self._last_name = config_path.with_name("chosen")
        """A file, so that a restarted daemon need not wait for the API server."""
        self._written: object = None
        self._trouble = Trouble()

    def start(self) -> None:
        """Write the first config, or raise UserError. With only one, the label is not read."""
        if self._last_name.exists():
            self._name = self._last_name.read_text()
        elif self._configs.names() != [DEFAULT]:
            self._name = asyncio.run(read_config_name(pod_config(self._configs.fixed)))
        self._write_if_changed()

    def forget(self) -> None:
        """Have the next start read the label again."""
        self._last_name.unlink(missing_ok=True)

    async def watch_label(self, api: Api) -> None:
        def note(name: str) -> None:
            self._name = name

        await watch_config_name(api, note)

    async def follow(self, engine: Engine) -> None:
        try:
            changed = await asyncio.to_thread(self._write_if_changed)
        except UserError as error:
            if self._trouble.begins(str(error)):
                log.error("the new config is rejected, and the old one stays: %s", error)
            engine.health.config_rejected = True
        else:
            if self._trouble.ends() or changed:
                signal.raise_signal(signal.SIGHUP)

    def _write_if_changed(self) -> bool:
        name = self._name  # The watch may change it meanwhile.
        source = name, self._configs.settings(name)
        if changed := source != self._written:
            self._configs.write_for_node(name, self._config_path)
            self._last_name.write_text(name)
            self._written = source
            log.info("using the chart's config %r", name)
        return changed
