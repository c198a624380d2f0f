"""What the host's daemons keep when exclusive CPUs are taken from them: enough not to starve.

The floor is an amount of CPU time. Daemons share their CPUs with the shared pool's pods, so it
takes both a count of CPUs and a weight against those pods.
"""

from __future__ import annotations

import math

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.rules import Rules
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_ONLINE_PER_CPU = 128
"""The daemons' work grows with the node. They can count on half of each CPU that they keep."""


def fewest_cpus(rules: Rules) -> int:
    return math.ceil(len(rules.machine.online) / _ONLINE_PER_CPU)


def host_cpus(books: Books, own: CpuSet = EMPTY) -> CpuSet:
    """Return the CPUs for host daemons that the operator has confined to `own`, if to any.

    These are the ones that are not granted, and as many granted ones as the floor needs. A
    partition has to be dissolved to lend a CPU, which is done only for the whole node's floor.
    """
    online = books.rules.machine.online
    of_node = _with_floor(books, online, from_partitions=online)
    return _with_floor(books, own & online or online, from_partitions=of_node) if own else of_node


def host_weight(rules: Rules, cpus: CpuSet, pods_weight: int) -> int:
    """Return the least weight that gets daemons their time on `cpus`, when pods want it all.

    Their time is that of the reserved CPUs, or the floor's if that is more. It is never more than
    half of `cpus`, so pods do not starve either.
    """
    count = len(_balanced(rules, cpus))
    time = min(max(len(rules.reserved), fewest_cpus(rules) / 2), count / 2)
    return math.ceil(pods_weight * time / (count - time))


def _with_floor(books: Books, allowed: CpuSet, from_partitions: CpuSet) -> CpuSet:
    online, balanced = books.rules.machine.online, _balanced(books.rules, allowed)
    short = fewest_cpus(books.rules) - len(balanced - books.taken)
    lent = _lendable(books, balanced & books.taken, from_partitions)[:short] if short > 0 else []
    return (allowed - books.taken) | CpuSet.of(lent) or online - books.taken or online


def _balanced(rules: Rules, cpus: CpuSet) -> CpuSet:
    """Leave out isolated CPUs, to which the kernel moves nothing by itself."""
    return cpus - rules.isolated or cpus


def _lendable(books: Books, granted: CpuSet, from_partitions: CpuSet) -> list[int]:
    """List the highest CPUs first, but last those of containers that have asked for quiet.

    After even those come the CPUs of a partition, if they are in `from_partitions`.
    """
    quiet, partitioned = EMPTY, EMPTY
    for container in books.containers.values():
        if container.claim and container.pod_options.quiet:
            quiet |= container.claim.cpus
        if container.claim and not container.pod_options.load_balancing:
            partitioned |= container.claim.cpus
    granted -= partitioned - from_partitions
    return sorted(granted, key=lambda cpu: (cpu in partitioned, cpu in quiet, -cpu))
