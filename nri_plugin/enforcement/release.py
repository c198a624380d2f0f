"""What `uninstall` needs of enforcement, without a daemon."""

from __future__ import annotations

import asyncio
from functools import partial

from nri_plugin.config.schema import Config
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.enforcement.undo import running_containers
from nri_plugin.errors import UserError
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.pod_roots import possible_roots
from nri_plugin.host.store import Stored, Unreadable, lost, read_store
from nri_plugin.host.systemd import Unreachable


def exclusive_containers(config: Config) -> list[str]:
    """List those still running, whose specs will keep their cpusets whatever we do."""
    return [
        f"{pod.namespace}/{pod.name}/{name}"
        for pod, name, claim, _ in running_containers(Cgroups(config.host), _stored(config))
        if claim.grant.order
    ]


def release_all(config: Config) -> list[str]:
    """Undo every actuator, and return a sentence for each thing given back."""

    async def undo() -> list[str]:
        enforcer = Enforcer.for_host(config)
        try:
            return await enforcer.undo(_stored(config), for_good=True)
        finally:
            await enforcer.close()

    try:
        return asyncio.run(undo())
    except Unreachable as error:
        raise UserError(f"cannot reach systemd to clear its properties: {error}") from error


def _stored(config: Config) -> Stored:
    guess_roots = partial(possible_roots, config)
    try:
        return read_store(config.run_dir, guess_roots)
    except Unreadable:
        return lost(guess_roots)
