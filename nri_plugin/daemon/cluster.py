"""Everything that talks to the Kubernetes API, wired to the engine."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from nri_plugin.daemon.supervisor import readiness_file
from nri_plugin.daemon.topology_switch import TopologySwitch
from nri_plugin.engine.engine import Engine
from nri_plugin.host.systemd import UNIT, Systemd
from nri_plugin.kube.api import Api, ApiFailure, back_off
from nri_plugin.kube.evictor import Evictor
from nri_plugin.kube.pods import Pods
from nri_plugin.kube.publisher import Publisher
from nri_plugin.kube.resource_slices import ResourceSlices
from nri_plugin.kube.writer import Writer

LEAVE_WITHIN_S = 5.0

log = logging.getLogger(__name__)


class Cluster:
    """The parts that need a `kubeconfig`. None of them loads the client before `run`."""

    def __init__(self, engine: Engine, slices: ResourceSlices) -> None:
        self.api = Api(engine.config)
        engine.health.api = self.api.health
        self.pods = Pods(self.api)
        self._chores: list[Callable[[], Awaitable[None]]] = [self.pods.run]
        self._chores.append(lambda: slices.follow(self.api))
        self._writer, self._systemd = Writer(self.api), Systemd(engine.config.host)
        self._chores.append(Publisher(engine, self.pods, self._writer).run)
        self._chores.append(Evictor(engine, self.pods, self.api, self._writer).run)
        self._topology = TopologySwitch(engine, self.pods, self.api)
        self._chores.append(self._topology.run)

    def add_chore(self, chore: Callable[[], Awaitable[None]]) -> None:
        """Have `run`, which must not have begun, run this too."""
        self._chores.append(chore)

    async def run(self) -> None:
        """Wait for credentials, and with them the node's name. Then run every chore for good."""
        try:
            await self._keep_up(self.api.ready)
            async with asyncio.TaskGroup() as group:
                for chore in self._chores:
                    group.create_task(self._keep_up(chore))
        finally:
            await self.api.close()

    async def leave(self) -> None:
        """Label the node as inactive, unless the service is coming straight back.

        A pod cannot know whether another will follow it.
        """
        try:
            async with asyncio.timeout(LEAVE_WITHIN_S):
                if readiness_file() or await self._systemd.is_stopping_for_good(UNIT):
                    await self._writer.label(active=False)
                    await self._topology.leave()
        except (ApiFailure, TimeoutError):
            log.warning("stopping without having updated the node's label or topology")
        finally:
            await self._systemd.close()
            await self.api.close()

    async def _keep_up(self, chore: Callable[[], Awaitable[None]]) -> None:
        """Start a chore again if it raises. Pinning must go on, whatever the API brings."""
        for attempt, pause in enumerate(back_off()):
            try:
                await chore()
                return
            except Exception as error:
                if not attempt:
                    log.exception("%s failed", chore.__qualname__)
                self.api.failed(f"running {chore.__qualname__}", repr(error))
            await asyncio.sleep(pause)
