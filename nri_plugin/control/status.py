"""Who holds what."""

from __future__ import annotations

import msgspec

from nri_plugin import __version__
from nri_plugin.allocation.state import NO_GRANT
from nri_plugin.control.rows import Report, container_row, encoded, names, refusal_row
from nri_plugin.engine.engine import Node
from nri_plugin.engine.snapshot import take_census
from nri_plugin.monitoring.history import History
from nri_plugin.pacing import paced
from nri_plugin.placement.alignment import largest_free_blocks


async def status(node: Node, history: History, with_machine: bool, with_shared: bool) -> Report:
    books = node.books
    rules, machine, pool = books.rules, books.rules.machine, str(books.pool)
    holds = [(pod, hold.name, hold.grant.cpus) for hold, pod in books.holds.items()]
    report: Report = {
        "version": __version__,
        **msgspec.to_builtins(node.health),
        "history_failing": history.failing,
        "time": books.probe.now(),
        "cpus": {
            "online": str(machine.online),
            "reserved": str(rules.reserved),
            "isolated": str(rules.isolated),
            "exclusive": str(books.taken),
            "shared": pool,
            "free": str(books.free),
        },
        "largest_free_block": largest_free_blocks(
            books.rules.machine, books.free - books.rules.isolated
        ),
    }
    census = await take_census(books)
    report |= {"shared_containers": census.shared, "shared_millicpus": census.shared_millicpus}
    report["containers"] = [
        encoded(container_row(machine, each, grant, pool))
        async for each in paced(census.containers)
        if (grant := census.grants.get(each, NO_GRANT)).cpus.mask or with_shared or each.problem
    ]
    report["held"] = [
        encoded(names(pod, name) | {"cpus": str(cpus)}) async for pod, name, cpus in paced(holds)
    ]
    report["refused"] = [
        encoded(names(each.pod, each.container) | refusal_row(each))
        async for each in paced(census.refusals)
    ]
    if with_machine:
        report["machine"] = [encoded(cpu) async for cpu in paced(machine.cpus.values())]
    return report
