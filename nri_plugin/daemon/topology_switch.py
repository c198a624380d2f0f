"""Turns the publishing of the topology on and off with the config. Its code is loaded when used."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING

from nri_plugin.allocation.outcome import Outcome
from nri_plugin.devices.interfaces import Interfaces
from nri_plugin.engine.engine import Engine
from nri_plugin.kube.api import Api, ApiFailure, back_off
from nri_plugin.kube.pods import Pods

if TYPE_CHECKING:
    from nri_plugin.kube.topology_publisher import TopologyPublisher

MARK = "topology-published"
"""A file in `stateDir`. Without it, a node that does not publish never asks about the object."""


class TopologySwitch:
    def __init__(self, engine: Engine, pods: Pods, api: Api) -> None:
        self._engine, self._pods, self._api = engine, pods, api
        self._mark = engine.config.state_dir / MARK
        self._publisher: TopologyPublisher | None = None
        self._on, self._flipped = engine.config.publish_topology, asyncio.Event()
        engine.subscribe(self._note_step)

    async def run(self) -> None:
        while True:
            self._flipped.clear()
            chores = (self._leave_mark, self._publish) if self._on else (self._withdraw_if_marked,)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(chore()) for chore in chores]
                await self._flipped.wait()
                for task in tasks:
                    task.cancel()

    async def leave(self) -> None:
        """Withdraw the topology of a daemon that is not coming back. Raises ApiFailure."""
        if self._on:
            await self._withdraw()

    def _note_step(self, _: Outcome) -> None:
        if self._engine.config.publish_topology != self._on:
            self._on = not self._on
            self._flipped.set()

    async def _publish(self) -> None:
        from nri_plugin.kube.topology_publisher import TopologyPublisher

        if not self._publisher:
            survey = Interfaces(self._engine.config.host).survey
            self._publisher = TopologyPublisher(self._engine, self._pods, self._api, survey)
        await self._publisher.run()

    async def _leave_mark(self) -> None:
        with suppress(OSError):
            await asyncio.to_thread(self._mark.touch)

    async def _withdraw_if_marked(self) -> None:
        """Remove what was published before the setting was turned off, even by another process."""
        pauses = back_off()
        with suppress(OSError):
            while await asyncio.to_thread(self._mark.exists):
                try:
                    await self._withdraw()
                except ApiFailure as failure:
                    if failure.status != HTTPStatus.FORBIDDEN:  # The rights may be gone for good.
                        await asyncio.sleep(next(pauses))
                        continue
                await asyncio.to_thread(self._mark.unlink)

    async def _withdraw(self) -> None:
        from nri_plugin.kube.topology_publisher import withdraw

        await withdraw(self._api)
