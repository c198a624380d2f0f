"""The node's two labels: the one that names its config, and the one that says if a daemon acts."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import msgspec

from nri_plugin.chart.configs import DEFAULT, LABEL
from nri_plugin.config.schema import Config
from nri_plugin.errors import UserError
from nri_plugin.host.lock import try_lock
from nri_plugin.kube.api import Api, ApiFailure, Resource
from nri_plugin.kube.writer import Writer
from nri_plugin.setup.ownership import has_service

_READ_WITHIN_S = 20.0
_WRITE_WITHIN_S = 5.0


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata


def _config_name(node: msgspec.Raw) -> str:
    return msgspec.json.decode(node, type=_Node).metadata.labels.get(LABEL) or DEFAULT


_NODES = Resource("/api/v1/nodes", _config_name)


async def watch_config_name(api: Api, on_name: Callable[[str], None]) -> None:
    """Pass on the name of the node's config, at first and whenever the node changes."""

    def pass_on(*names: str | None) -> None:
        for name in filter(None, names):
            on_name(name)

    await api.ready()
    selector = f"metadata.name={api.node_name}"
    await api.watch(
        _NODES, selector, lambda nodes: pass_on(*nodes.values()), lambda _, new: pass_on(new)
    )


async def read_config_name(config: Config) -> str:
    """Return the name of the node's config, or raise UserError."""
    api, names = Api(config), asyncio.Queue[str]()
    watch = asyncio.create_task(watch_config_name(api, names.put_nowait))
    try:
        return await asyncio.wait_for(names.get(), _READ_WITHIN_S)
    except TimeoutError:
        why = "; ".join(api.health.troubles.values()) or "the API server does not show the node"
        raise UserError(f"cannot read this node's label {LABEL}: {why}") from None
    finally:
        watch.cancel()
        await asyncio.wait([watch])
        await api.close()


async def label_inactive(config: Config) -> None:
    """Label the node as inactive, unless another daemon is in charge of it."""
    if not config.kubeconfig or has_service(config.host) or not try_lock(config.run_dir):
        return
    api = Api(config)
    try:
        async with asyncio.timeout(_WRITE_WITHIN_S):
            await Writer(api).label(active=False)
    except (ApiFailure, TimeoutError):
        raise UserError("could not label the node as inactive") from None
    finally:
        await api.close()
