"""The daemon in a pod: it follows its config by itself, and reports to the supervisor."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from nri_plugin.chart.configs import DEFAULT, LABEL, Configs, pod_config
from nri_plugin.chart.readiness import READY, STARTING, one_line
from nri_plugin.config.schema import Config
from nri_plugin.daemon.cluster import LEAVE_WITHIN_S, Cluster
from nri_plugin.daemon.main import every, serve
from nri_plugin.engine.engine import Engine
from nri_plugin.errors import Trouble, UserError
from nri_plugin.host.lock import try_lock
from nri_plugin.host.systemd import UNIT
from nri_plugin.kube.api import Api, ApiFailure, Resource
from nri_plugin.kube.writer import Writer
from nri_plugin.setup.checks import examine
from nri_plugin.setup.checks.finding import Verdict
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.ownership import has_service

_REPORT_S = 1.0
_FOLLOW_S = 2.0
_DIAGNOSE_AFTER_S = 5.0
_DIAGNOSE_EVERY_S = 60.0
_ASK_WITHIN_S = 20.0
_NOT_CONNECTED = "not connected to the runtime"
_LEFT_TO_SERVICE = (
    f"this node has {UNIT} enabled, and is left to it. To hand it to the pod, with no container "
    "moved, run there: systemctl disable --now nri-cpuset"
)

log = logging.getLogger(__name__)


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata


def _config_name(node: msgspec.Raw) -> str:
    return msgspec.json.decode(node, type=_Node).metadata.labels.get(LABEL) or DEFAULT


_NODES = Resource("/api/v1/nodes", _config_name)


def serve_in_pod(configs: Configs, config_path: Path) -> bool:
    """Run the daemon until it is stopped. If it cannot start, report why and return False."""
    os.set_blocking(sys.stdout.fileno(), False)
    chosen = config_path.with_name("chosen")
    try:
        access = pod_config(configs.fixed)
        if not config_path.exists():
            configs.write_fixed(config_path)
        if has_service(access.host):
            raise UserError(_LEFT_TO_SERVICE)
        # A restart does not wait for the API server.
        name = chosen.read_text() if chosen.exists() else _ask_for_name(configs, access)
        follower = _Follower(configs, config_path, name, chosen)
        follower.write_config()
        if reason := _first_failure(config_path, ("cgroup", "pod-cgroups")):
            raise UserError(reason)
        serve(config_path, follower.run)
    except UserError as error:
        chosen.unlink(missing_ok=True)
        _report(str(error))
        return False
    return True


def mark_inactive(access: Config) -> None:
    """Label the node as inactive, unless another daemon is in charge of it."""

    async def write(api: Api) -> None:
        try:
            async with asyncio.timeout(LEAVE_WITHIN_S):
                await Writer(api).label(active=False)
        except (ApiFailure, TimeoutError):
            raise UserError("could not label the node as inactive") from None
        finally:
            await api.close()

    if access.kubeconfig and not has_service(access.host) and try_lock(access.run_dir):
        asyncio.run(write(Api(access)))


def _ask_for_name(configs: Configs, access: Config) -> str:
    """Return the name of the node's config. The API server is asked only if there is a choice."""

    async def ask(api: Api) -> str:
        answer: asyncio.Queue[str] = asyncio.Queue()
        watch = asyncio.create_task(_watch_name(api, answer))
        try:
            return await asyncio.wait_for(answer.get(), _ASK_WITHIN_S)
        except TimeoutError:
            why = "; ".join(api.health.troubles.values()) or "the API server does not show the node"
            raise UserError(f"cannot read this node's label {LABEL}: {why}") from None
        finally:
            watch.cancel()
            await asyncio.wait([watch])
            await api.close()

    return DEFAULT if configs.names() == [DEFAULT] else asyncio.run(ask(Api(access)))


async def _watch_name(api: Api, names: asyncio.Queue[str]) -> None:
    def put(found: Iterable[str | None]) -> None:
        for name in filter(None, found):
            names.put_nowait(name)

    await api.ready()
    selector = f"metadata.name={api.node_name}"
    await api.watch(_NODES, selector, lambda nodes: put(nodes.values()), lambda _, new: put([new]))


class _Follower:
    """Rewrites the config when the ConfigMap or the node's label changes, and reports readiness."""

    def __init__(self, configs: Configs, config_path: Path, name: str, chosen: Path) -> None:
        self._configs, self._config_path, self._chosen = configs, config_path, chosen
        self._name = name
        self._names: asyncio.Queue[str] = asyncio.Queue()
        self._written: object = None
        self._trouble = Trouble()
        self._why_not, self._diagnose_at = STARTING, time.monotonic() + _DIAGNOSE_AFTER_S

    def write_config(self) -> bool:
        """Write the config if its source has changed, and return whether it had."""
        source = self._name, self._configs.settings(self._name)
        if changed := source != self._written:
            self._configs.write_for_node(self._name, self._config_path)
            self._chosen.write_text(self._name)
            self._written = source
        return changed

    async def run(self, engine: Engine, cluster: Cluster | None) -> None:
        log.info("using the chart's config %r", self._name)
        if cluster:
            cluster.add_chore(lambda: _watch_name(cluster.api, self._names))
        await asyncio.gather(
            self._keep_reporting(engine),
            every(_FOLLOW_S, lambda: _make_way(engine.config), lambda: self._follow(engine)),
            every(_FOLLOW_S, lambda: self._diagnose(engine)),
        )

    async def _follow(self, engine: Engine) -> None:
        while not self._names.empty():
            self._name = self._names.get_nowait()
        try:
            changed = await asyncio.to_thread(self.write_config)
        except UserError as error:
            if self._trouble.begins(str(error)):
                log.error("the new config is rejected, and the old one stays: %s", error)
            engine.health.config_rejected = True
        else:
            if self._trouble.ends() or changed:
                log.info("using the chart's config %r", self._name)
                signal.raise_signal(signal.SIGHUP)

    async def _keep_reporting(self, engine: Engine) -> None:
        while True:
            if engine.mode.connected:
                self._why_not = _NOT_CONNECTED
                self._diagnose_at = time.monotonic() + _DIAGNOSE_AFTER_S
            _report(READY if engine.mode.connected else self._why_not)
            await asyncio.sleep(_REPORT_S)

    async def _diagnose(self, engine: Engine) -> None:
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
