"""What containers' annotations ask of the host's own settings, derived from the books."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nri_plugin.allocation.annotations import PodOptions
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.host_floor import host_cpus
from nri_plugin.allocation.state import Pod, Unmet
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine


class Tuned(NamedTuple):
    """An exclusive container that asks for some host setting."""

    id: str
    cpus: CpuSet
    """During a resize, both its old CPUs and its new ones."""
    active: CpuSet
    """`cpus` without idle siblings."""
    options: PodOptions
    devices: tuple[str, ...] = ()
    """The PCI addresses whose interrupts are to come to it."""


class HostTargets(NamedTuple):
    """All that decides the host's settings, as a value that a thread can work from."""

    machine: Machine
    containers: tuple[Tuned, ...] = ()
    quiet: CpuSet = EMPTY
    """The CPUs that interrupts and the kernel's unbound work are to leave."""
    spare: CpuSet = EMPTY
    """Where work goes that is left with no CPU of its own choosing."""

    def off_quiet(self, cpus: CpuSet) -> CpuSet:
        """Return the CPUs that are not quiet, or none if no online one is among them."""
        rest = cpus - self.quiet
        return rest if rest & self.machine.online else EMPTY

    def all_quiet(self, cpus: CpuSet) -> bool:
        """Whether work that is confined to these CPUs has none left once the quiet ones go."""
        return bool(cpus & self.quiet) and not self.off_quiet(cpus)

    def quiet_on(self, cpus: CpuSet) -> list[Tuned]:
        """List the containers that have a quiet CPU among these."""
        return [each for each in self.containers if each.cpus & cpus & self.quiet]


def tuned_containers(pod: Pod) -> tuple[Tuned, ...]:
    """List the pod's containers that need a tuner. `load-balancing` is left to the partitions."""
    return tuple(
        Tuned(
            each.spec.id,
            claim.cpus,
            claim.grant.active | claim.target.active,
            each.pod_options,
            each.own_devices if each.pod_options.own_interrupts else (),
        )
        for each in pod.containers.values()
        if (claim := each.claim) and claim.cpus
        if set(each.pod_options.of_host) - {"load-balancing"}
    )


def host_targets(books: Books, tuned: Iterable[Tuned], lent: CpuSet) -> HostTargets:
    """Derive the targets. The host's floor outranks `quiet`, as do CPUs `lent` to its daemons."""
    containers, rules = tuple(tuned), books.rules
    asked = CpuSet.union(each.cpus for each in containers if each.options.quiet)
    left = host_cpus(books)
    spare = left - rules.isolated or left
    return HostTargets(rules.machine, containers, asked - left - lent, spare)


def outranked(targets: HostTargets) -> list[tuple[str, Unmet]]:
    """List the quiet containers that have to leave CPUs to the host, by id."""
    return [
        (each.id, Unmet("quiet", kept_by_host(kept)))
        for each in targets.containers
        if each.options.quiet and (kept := each.cpus - targets.quiet)
    ]


def kept_by_host(cpus: CpuSet) -> str:
    return f"the host keeps CPUs {cpus}, since it would starve on fewer; reserve more"


def note_unmet(books: Books, unmet: Mapping[str, tuple[Unmet, ...]]) -> None:
    """Enter what the actuators could not do, by container id."""
    for key in {*books.unmet, *unmet}:
        if books.unmet.get(key) != unmet.get(key) and (container := books.containers.get(key)):
            books.review(container)
            books.touch(container.pod)
    books.unmet = dict(unmet)
