"""The answer to `status`: who holds what."""

from __future__ import annotations

from dataclasses import asdict

from nri_plugin import __version__
from nri_plugin.control.rows import Report, container_row, names, refusal_row
from nri_plugin.engine.snapshot import Snapshot
from nri_plugin.monitoring.limits import MAX_SHARED, MAX_TROUBLED, fair_selection


def status(snapshot: Snapshot, *, with_machine: bool, with_shared: bool) -> Report:
    rules, machine, shared = snapshot.rules, snapshot.rules.machine, snapshot.shared
    degraded = [each for each in shared if each.conditions]
    sound = [each for each in shared if with_shared and not each.conditions]
    chosen = [*fair_selection(degraded, MAX_TROUBLED), *fair_selection(sound, MAX_SHARED)]
    listed, refusals = (
        {each.ref for each in chosen},
        fair_selection(snapshot.refusals, MAX_TROUBLED),
    )
    report: Report = {
        "version": __version__,
        "connected": snapshot.mode.connected,
        "standby": snapshot.mode.standby,
        **asdict(snapshot.health),
        "isolation": snapshot.isolation,
        "store_failing": snapshot.store_failing,
        "time": snapshot.time,
        "cpus": {
            "online": str(machine.online),
            "reserved": str(rules.reserved),
            "isolated": str(rules.isolated),
            "exclusive": str(snapshot.taken),
            "shared": str(snapshot.pool),
            "free": str(snapshot.free),
        },
        "largest_free_block": snapshot.largest_free_blocks,
        "shared_containers": len(shared),
        "shared_millicpus": sum(each.millicpus for each in shared),
        "containers": [
            container_row(machine, each, snapshot.pool)
            for each in snapshot.containers
            if each.grant.cpus or each.ref in listed
        ],
        "held": [names(ref) | {"cpus": str(cpus)} for ref, cpus in snapshot.holds],
        "refused": [names(each.ref) | refusal_row(snapshot, each) for each in refusals],
        "unlisted": {
            "degraded": max(len(degraded) - MAX_TROUBLED, 0),
            "shared": max(len(sound) - MAX_SHARED, 0),
            "refused": len(snapshot.refusals) - len(refusals),
        },
    }
    if with_machine:
        report["machine"] = list(machine.cpus.values())
    return report
