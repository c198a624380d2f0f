"""Where the handlers get pods' specs from."""

from __future__ import annotations

from typing import Protocol

from nri_plugin.allocation.shape import PodShape


class PodSource(Protocol):
    async def shape(self, uid: str, within: float) -> PodShape | None:
        """Return the pod's present shape, or None if it is not known within so many seconds."""


class NoPods:
    """The source of a daemon that has no credentials for the API."""

    async def shape(self, uid: str, within: float) -> PodShape | None:
        return None


NO_PODS = NoPods()
