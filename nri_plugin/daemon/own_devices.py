"""Enters in the books the devices of the containers that have `own-interrupts`."""

from __future__ import annotations

import asyncio

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.state import Container
from nri_plugin.devices.locator import Locator
from nri_plugin.engine.engine import Engine

_LATER_WITHIN_S = 1.0


def needs_devices(container: Container) -> bool:
    return container.pod_options.own_interrupts and container.devices_unknown != ""


async def find_devices(
    engine: Engine, locator: Locator, container: Container, timeout: float
) -> None:
    pod, spec, near = container.pod, container.spec, container.pod_options.near
    found, unknown = await locator.owned.find(pod.spec, spec, near, timeout)

    def enter(books: Books) -> None:
        # What was found before still holds, though its source may be silent now.
        container.own_devices = tuple(sorted(found.union(container.own_devices)))
        container.devices_unknown = unknown
        books.review(container)
        books.touch(pod)

    if engine.books.containers.get(spec.id) is container:
        engine.step(enter)


async def find_missing_devices(engine: Engine, locator: Locator) -> None:
    """Ask about those that started without us, or while a source was silent."""
    if missing := list(filter(needs_devices, engine.books.containers.values())):
        await asyncio.gather(
            *(find_devices(engine, locator, each, _LATER_WITHIN_S) for each in missing)
        )
