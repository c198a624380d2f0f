"""Undoes our cgroup settings, from the tree and the store alone, so that it needs no daemon."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress

from nri_plugin.allocation.cgroup_paths import USUAL_ROOTS, ids_in, parent
from nri_plugin.allocation.records import ClaimRecord, PodRecord
from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.partitions import Partitions
from nri_plugin.errors import UserError
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.store import Garbled, read_records
from nri_plugin.host.sysfs import present_cpus
from nri_plugin.host.systemd import Systemd, Unreachable, allowed_cpus, properties
from nri_plugin.topology.cpuset import EMPTY


def exclusive_containers(config: Config) -> list[str]:
    """Those still running, whose specs will keep their cpusets whatever we do."""
    return [
        f"{pod.namespace}/{pod.name}/{name}"
        for pod, name, claim, _ in _running(Cgroups(config.host_root), _records(config))
        if claim.grant.order
    ]


def release_all(config: Config) -> list[str]:
    """Return a sentence for each thing given back."""
    try:
        return asyncio.run(release(config, _records(config), quotas=True))
    except Unreachable as error:
        raise UserError(f"cannot reach systemd to clear its properties: {error}") from error


async def release(config: Config, records: Mapping[str, PodRecord], *, quotas: bool) -> list[str]:
    cgroups, systemd = Cgroups(config.host_root), Systemd(config.host_root)
    roots = {*USUAL_ROOTS, *(parent(pod.cgroup) for pod in records.values())}
    partitions = Partitions(cgroups)
    partitions.discover(roots)
    done = ["dissolved the cpuset partitions"] if partitions.in_use else []
    partitions.shrink({})

    paths = [child for root in sorted(roots) for child in cgroups.children(root)]
    paths += [
        path
        for _, _, claim, path in _running(cgroups, records)
        if claim.confined and not claim.grant.order
    ]
    # Some kernels cannot empty the cpuset of a populated cgroup, so widen each first.
    settings = {
        path: Setting(present_cpus(config.host_root)) for path in paths if cgroups[path].cpus
    }
    restricted = list(settings)
    done += [f"cleared the cpuset of {path}" for path in restricted]
    for pod in records.values() if quotas else ():
        if pod.quota and (found := cgroups[pod.cgroup].quota) and found[0] == UNLIMITED:
            setting = settings.get(pod.cgroup, Setting())
            settings[pod.cgroup] = setting._replace(quota=pod.quota, period=found[1])
            done.append(f"put back the CPU quota of {pod.cgroup}")

    for path, setting in settings.items():
        with suppress(OSError):
            cgroups.write(path, setting)
            if setting.cpus:
                cgroups[path].cpus = EMPTY
    units = [
        (path, [allowed_cpus(EMPTY), *properties(setting._replace(cpus=EMPTY))])
        for path, setting in settings.items()
        if systemd.manages(path)
    ]
    try:
        await systemd.set(units)
    finally:
        await systemd.close()
    # Not just those cleared now: a daemon that went on standby could not, from its sandbox.
    for path in filter(systemd.manages, paths):
        for directory in ("transient", "system.control"):
            drop_in = f"{path.rpartition('/')[2]}.d/50-AllowedCPUs.conf"
            with suppress(OSError):
                (config.host_root / "run/systemd" / directory / drop_in).unlink()
    return done


def _records(config: Config) -> dict[str, PodRecord]:
    try:
        return read_records(config.run_dir)
    except Garbled:
        return {}


def _running(
    cgroups: Cgroups, records: Mapping[str, PodRecord]
) -> Iterator[tuple[PodRecord, str, ClaimRecord, str]]:
    for pod in records.values():
        children = cgroups.children(pod.cgroup)
        for name, claim in pod.claims.items():
            for path in children:
                if claim.container in ids_in(path):
                    yield pod, name, claim, path
                    break
