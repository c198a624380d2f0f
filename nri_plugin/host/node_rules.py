"""Apply the config to this machine, and check that the node can run the daemon."""

from __future__ import annotations

import math
from pathlib import Path

from nri_plugin.allocation.rules import Rules
from nri_plugin.config import values
from nri_plugin.config.kubelet_files import RESERVING_KEYS, kubelet_reservation
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import Config
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import kubelet_beside
from nri_plugin.host.kernelfile import read_text
from nri_plugin.host.sysfs import nodes_with_ordinary_memory, present_cpus, read_machine
from nri_plugin.placement.conflicts import conflict
from nri_plugin.placement.placer import Placer
from nri_plugin.placement.policy import CpuOption, Strategy
from nri_plugin.placement.quantity import format_bytes
from nri_plugin.placement.resources import MEMORY, Booking, Resources, hugepage_name
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

CGROUP_V1 = (
    "cgroup v2 is required, but /sys/fs/cgroup has no cgroup.controllers, "
    "so this node uses cgroup v1"
)
CGROUP_V2_FIX = "Add systemd.unified_cgroup_hierarchy=1 to the kernel's command line, and reboot."


def read_rules(config: Config, *, starting: bool = True) -> Rules:
    """Apply the config to the machine as it is now. Raises UserError if they do not fit.

    Once running (`starting=False`), this makes the best of whatever the machine has become.
    """
    machine = read_machine(config.host_root)
    if config.isolated_cpus is not None:
        machine = Machine(
            machine.name, machine.cpus.values(), machine.numa.values(), config.isolated_cpus
        )
    listed, count, reserver = _reservation(config)
    if starting:
        _check_fit(config, machine, listed, count, reserver)

    balanced = machine.online - machine.isolated
    if listed:
        reserved = listed & machine.online
    elif count:
        reserved = Placer(machine).reserve(min(count, len(machine.online)), config.policy)
    else:
        reserved = CpuSet.of([(balanced or machine.online).lowest])

    isolated = machine.isolated
    strict = CpuOption.STRICT_RESERVATION in config.policy.options
    if not balanced - (reserved if strict else EMPTY):
        if starting:
            causes = [f"{isolated} are isolated"] if isolated else []
            causes += [f"{reserved} are strictly reserved"] if strict else []
            raise UserError(
                f"no CPU is left for the shared pool: of {machine.online}, {' and '.join(causes)}"
            )
        # Pods have to run somewhere.
        reserved = EMPTY if strict else reserved
        isolated = isolated if balanced else EMPTY
    capacity = _capacity(config, machine)
    return Rules(machine, reserved, isolated, config.policy, capacity, config.allowed_annotations)


def _reservation(config: Config) -> tuple[CpuSet, int, str]:
    """Return the CPUs to reserve, or else how many, and the name of whatever says so."""
    if config.reserves_cpus:
        return config.reserved_cpus or EMPTY, math.ceil(config.reserved_amount), config.source
    host = HostFiles(config.host_root)
    try:
        kubelet = kubelet_beside(config)
        if kubelet is None or kubelet.missing_file:
            path = host.ours(kubelet.missing_file) if kubelet else config.kubelet_config
            raise UserError(f"found no kubelet config at {path}")
    except UserError as error:
        raise UserError(
            f"cannot tell which CPUs to reserve for the system: {error}. "
            "Set reservedSystemCPUs (such as 0-1) or kubeletConfig in nri-cpuset's config"
        ) from error
    files = [file for key in RESERVING_KEYS for file in kubelet.sources(key)[-1:]]
    flagged = kubelet.flagged.intersection(RESERVING_KEYS)
    source = str(host.ours(files[0])) if files and not flagged else "kubelet's flags"
    with values.in_file(source):
        listed, amount = kubelet_reservation(kubelet.settings)
    return listed, math.ceil(amount), source


def _check_fit(config: Config, machine: Machine, listed: CpuSet, count: int, reserver: str) -> None:
    """Raise UserError if the config names what the node does not have."""
    present = present_cpus(config.host_root)
    source = config.source
    for key, named in (
        (f"{reserver}: reservedSystemCPUs", listed),
        (f"{source}: isolatedCPUs", config.isolated_cpus or EMPTY),
    ):
        if not named <= present:
            raise UserError(f"{key} names {named - present}, but this machine's CPUs are {present}")
    if not listed and count > len(machine.online):
        raise UserError(
            f"{reserver}: kubeReserved and systemReserved come to {count} CPUs, "
            f"but only {len(machine.online)} are online"
        )
    if (config.publish_topology or config.evict_refused_after) and not config.kubeconfig:
        key = "publishTopology" if config.publish_topology else "evictRefusedAfter"
        raise UserError(f"{source}: {key} needs the Kubernetes API, so set kubeconfig too")
    if reason := conflict(config.policy, machine):
        raise UserError(f"{source}: {reason}")

    totals = _totals(machine)
    for node, wanted in config.reserved_memory.items():
        if node not in totals:
            raise UserError(
                f"{source}: reservedMemory names NUMA node {node}, "
                f"but this machine's nodes are {CpuSet.of(totals)}"
            )
        has = {MEMORY: totals[node].memory, **totals[node].scalars}
        for name, amount in {MEMORY: wanted.memory, **wanted.scalars}.items():
            # A node whose memory is unknown reads as having none.
            if machine.numa[node].memory_bytes and amount > has.get(name, 0):
                raise UserError(
                    f"{source}: reservedMemory takes {format_bytes(amount)} of {name} "
                    f"from NUMA node {node}, which has {format_bytes(has.get(name, 0))}"
                )


def _totals(machine: Machine) -> Booking:
    totals = {}
    for node in machine.numa.values():
        huge = {hugepage_name(size): size * pages for size, pages in node.hugepages.items()}
        totals[node.id] = Resources(memory=node.memory_bytes - sum(huge.values()), scalars=huge)
    return totals


def _capacity(config: Config, machine: Machine) -> Booking:
    capacity, ordinary = {}, nodes_with_ordinary_memory(config.host_root)
    for node, total in _totals(machine).items():
        # kubelet counts the memory of GPUs and the like too.
        as_kubelet = config.policy.strategy is Strategy.KUBELET
        if not (as_kubelet or node in machine.cpus_by_node or node in ordinary):
            total = Resources(scalars=total.scalars)
        kept = config.reserved_memory.get(node, Resources())
        capacity[node] = Resources(
            memory=max(total.memory - kept.memory, 0),
            scalars={
                name: max(amount - kept.scalars.get(name, 0), 0)
                for name, amount in total.scalars.items()
            },
        )
    return capacity


def cgroup_controllers(host_root: Path) -> list[str] | None:
    """List the controllers of cgroup v2, or return None under cgroup v1."""
    listed = read_text(str(HostPaths(host_root).ours("/sys/fs/cgroup/cgroup.controllers")))
    return None if listed is None else listed.split()


def require_cgroup_v2(config: Config) -> None:
    if cgroup_controllers(config.host_root) is None:
        raise UserError(f"{CGROUP_V1}. {CGROUP_V2_FIX}")
