"""Runs the daemon in a pod, and reports its readiness to the supervisor."""

from __future__ import annotations

import asyncio
import math
import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nri_plugin.chart.configs import Configs, pod_config
from nri_plugin.chart.follower import Follower
from nri_plugin.chart.readiness import READY, STARTING, one_line
from nri_plugin.config.schema import Config
from nri_plugin.daemon.cluster import Cluster
from nri_plugin.daemon.main import every, serve
from nri_plugin.engine.engine import Engine
from nri_plugin.errors import UserError
from nri_plugin.host.systemd import UNIT
from nri_plugin.setup.checks import examine
from nri_plugin.setup.checks.finding import Verdict
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.ownership import has_service

_REPORT_S = 1.0
_LOOK_S = 2.0
_DIAGNOSE_AFTER_S = 5.0
_DIAGNOSE_EVERY_S = 60.0
_NOT_CONNECTED = "not connected to the runtime"
_LEFT_TO_SERVICE = (
    f"this node has {UNIT} enabled, and is left to it. To hand it to the pod, with no container "
    "moved, run there: systemctl disable --now nri-cpuset"
)


def serve_in_pod(configs: Configs, config_path: Path) -> bool:
    """Run the daemon until it is stopped. If it cannot start, report why and return False."""
    os.set_blocking(sys.stdout.fileno(), False)
    follower, reporter = Follower(configs, config_path), _Reporter(config_path)

    async def chores(engine: Engine, cluster: Cluster | None) -> None:
        if cluster:
            cluster.add_chore(lambda: follower.watch_label(cluster.api))
        await asyncio.gather(
            reporter.run(engine),
            every(_LOOK_S, lambda: reporter.diagnose(engine)),
            every(_LOOK_S, lambda: _make_way(engine.config), lambda: follower.follow(engine)),
        )

    try:
        if not config_path.exists():
            configs.write_fixed(config_path)
        if has_service(pod_config(configs.fixed).host):
            raise UserError(_LEFT_TO_SERVICE)
        follower.start()
        if reason := _first_failure(config_path, ("cgroup", "pod-cgroups")):
            raise UserError(reason)
        serve(config_path, chores)
    except UserError as error:
        follower.forget()
        _report(str(error))
        return False
    return True


class _Reporter:
    """Tells the supervisor every second that the daemon is synchronized, or why it is not."""

    def __init__(self, config_path: Path) -> None:
        self._config_path = config_path
        self._why_not, self._diagnose_at = STARTING, math.inf

    async def run(self, engine: Engine) -> None:
        self._diagnose_at = time.monotonic() + _DIAGNOSE_AFTER_S
        while True:
            if engine.mode.connected:
                self._why_not = _NOT_CONNECTED
                self._diagnose_at = time.monotonic() + _DIAGNOSE_AFTER_S
            _report(READY if engine.mode.connected else self._why_not)
            await asyncio.sleep(_REPORT_S)

    async def diagnose(self, engine: Engine) -> None:
        """Find out why the runtime does not answer, once that has lasted a while."""
        if not engine.mode.connected and time.monotonic() > self._diagnose_at:
            self._diagnose_at = time.monotonic() + _DIAGNOSE_EVERY_S
            reason = await asyncio.to_thread(_first_failure, self._config_path, ("runtime", "nri"))
            self._why_not = f"{_NOT_CONNECTED}: {reason}" if reason else _NOT_CONNECTED


async def _make_way(config: Config) -> None:
    """Stop the daemon if the service has been enabled since it started."""
    if await asyncio.to_thread(has_service, config.host):
        signal.raise_signal(signal.SIGTERM)


def _first_failure(config_path: Path, checks: Iterable[str]) -> str:
    """Return what the first of `doctor`'s checks to fail says, with its fix."""
    findings = examine(NodeFacts(config_path), checks).values()
    return next((f"{f.detail}. {f.fix}" for f in findings if f.verdict is Verdict.FAIL), "")


def _report(text: str) -> None:
    with suppress(OSError):  # Replies must not wait for the supervisor.
        os.write(sys.stdout.fileno(), f"{one_line(text)}\n".encode())
