"""The answer to `status`: who holds what."""

from __future__ import annotations

from dataclasses import asdict

from nri_plugin import __version__
from nri_plugin.control.rows import Report, container_row, names, refusal_row
from nri_plugin.engine.snapshot import Snapshot


def status(snapshot: Snapshot, *, with_machine: bool, with_shared: bool) -> Report:
    rules, machine, shared = snapshot.rules, snapshot.rules.machine, snapshot.shared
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
            if with_shared or each.grant.cpus or each.conditions
        ],
        "held": [names(ref) | {"cpus": str(cpus)} for ref, cpus in snapshot.holds],
        "refused": [names(each.ref) | refusal_row(each) for each in snapshot.refusals],
    }
    if with_machine:
        report["machine"] = list(machine.cpus.values())
    return report
