"""The tuner that moves interrupts: off the CPUs of `quiet`, and onto those of `own-interrupts`."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.state import Unmet
from nri_plugin.allocation.tuning import HostTargets, Tuned
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners.tuner import Tuner
from nri_plugin.enforcement.tuning import INTERRUPTS
from nri_plugin.host.interrupts import Interrupt, Interrupts
from nri_plugin.host.kernelfile import format_mask, parse_mask
from nri_plugin.host.originals import Change
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.wording import some

_DEFAULT = "default_smp_affinity"
_MANAGED = (errno.EIO, errno.EPERM)
"""How a kernel refuses a managed interrupt, where the file's mode does not tell."""

_parse = lru_cache(maxsize=512)(CpuSet.parse_or_empty)


def own_interrupts(interrupts: Interrupts, targets: HostTargets) -> dict[int, list[Tuned]]:
    """Return the containers that want each interrupt. Several may share a device."""
    owners: dict[int, list[Tuned]] = {}
    for each in targets.containers:
        for address in each.devices:
            for number in interrupts.of_device(address):
                owners.setdefault(number, []).append(each)
    return owners


class Affinity(Tuner):
    """Keeps each interrupt's allowed CPUs, and the default from which a new one gets them."""

    kind, place, subject = "interrupts", INTERRUPTS, "the interrupts' CPUs"
    cause = Cause.INTERRUPTS

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._interrupts = Interrupts(config.host)
        # The rest is what the present pass has found.
        self._owners: dict[str, list[Tuned]] = {}
        self._managed: list[str] = []
        """The interrupts that would have to move, and that only the kernel can."""
        self._look_alikes: Iterable[str] = ()
        """The values that a new interrupt would get from our default."""

    def names(self) -> Iterable[str]:
        owners = own_interrupts(self._interrupts, self.targets)
        self._owners = {_name(number): each for number, each in owners.items()}
        if self.targets.quiet or _DEFAULT in self.originals:
            return [_DEFAULT, *map(_name, self._interrupts.numbers())]
        return self._owners

    def read_all(self, names: Iterable[str]) -> dict[str, str]:
        found = super().read_all(names)
        self._look_alikes = ()
        if default := found.get(_DEFAULT):
            original = self.original(_DEFAULT, default)
            self._adopt_newcomers(found, self._inherited(default, original))
            self._look_alikes = self._inherited(self.wanted(_DEFAULT, original), original)
        self._managed = [
            name
            for name, present in found.items()
            if name != _DEFAULT and not self.originals.is_ours(name, present)
            if self.wanted(name, present) != present and self._interrupts.is_managed(_number(name))
        ]
        for name in self._managed:
            del found[name]
        return found

    def wanted(self, name: str, original: str) -> str:
        if owners := self._owners.get(name):
            return str(CpuSet.union(each.active for each in owners))
        targets, cpus = self.targets, _cpus(name, original)
        if not cpus & targets.quiet:
            return original
        if name == _DEFAULT:
            return format_mask(targets.off_quiet(cpus) or targets.spare, original)
        return str(targets.off_quiet(cpus) or self._near(name) or targets.spare)

    def overrules(self, name: str, present: str) -> bool:
        return name in self._owners or self.targets.all_quiet(_cpus(name, present))

    def must_remember(self, name: str, value: str) -> bool:
        """Whether the value would later pass for one that our default gave, and be widened."""
        return name != _DEFAULT and value in self._look_alikes

    def label(self, name: str) -> str:
        if name == _DEFAULT:
            return super().label(name)
        return f"interrupt {self._interrupts.read(_number(name)) or _number(name)}"

    def unmet(self, failed: Mapping[str, OSError]) -> Iterator[tuple[str, Unmet]]:
        refused = [name for name in failed if name != _DEFAULT and failed[name].errno in _MANAGED]
        managed: dict[tuple[str, str], list[Interrupt]] = {}
        unwritten: dict[tuple[str, str], dict[str, OSError]] = {}
        for name in (*self._managed, *refused):
            # One without a handler never fires.
            if (interrupt := self._interrupts.read(_number(name))) and interrupt.name:
                for key in self._wronged(name, interrupt.effective):
                    managed.setdefault(key, []).append(interrupt)
        others = super().read_all(name for name in failed if name not in refused)
        for name, present in others.items():
            for key in self._wronged(name, _cpus(name, present)):
                unwritten.setdefault(key, {})[name] = failed[name]
        for (container, annotation), interrupts in managed.items():
            why = f"only the kernel can move the managed interrupts {some(interrupts)}"
            yield container, Unmet(annotation, why, managed=True)
        for (container, annotation), errors in unwritten.items():
            yield from ((container, each) for each in self.unwritten(annotation, errors))

    def _wronged(self, name: str, cpus: CpuSet) -> list[tuple[str, str]]:
        """List the containers, with their annotations, that an interrupt on these CPUs fails."""
        owners = self._owners.get(name, [])
        astray = cpus - CpuSet.union(each.active for each in owners)
        disturbed = [(each.id, "quiet") for each in self.targets.quiet_on(astray)]
        return disturbed + [(each.id, "own-interrupts") for each in owners if astray]

    def _near(self, name: str) -> CpuSet:
        node = self._interrupts.numa_node(_number(name))
        local = EMPTY if node is None else self.targets.machine.cpus_by_node.get(node, EMPTY)
        return local & self.targets.spare

    def _inherited(self, default: str, original: str) -> dict[str, str]:
        """Map what a new interrupt gets under `default` to what it would get under `original`.

        The kernel gives it the default's online CPUs: those of its NUMA node, if there are any.
        """
        machine, ours, theirs = self.targets.machine, parse_mask(default), parse_mask(original)
        return {
            str(ours & cpus): str(theirs & cpus)
            for cpus in (*machine.cpus_by_node.values(), machine.online, ours | theirs)
            if ours & cpus and theirs & cpus not in (ours & cpus, EMPTY)
        }

    def _adopt_newcomers(self, found: Mapping[str, str], inherited: Mapping[str, str]) -> None:
        """Enter the interrupts that our default has narrowed, as if we had written them."""
        newcomers = {
            name: Change(inherited[present], present, adopt=True)
            for name, present in found.items()
            if present in inherited and name != _DEFAULT
            if not (
                self.originals.is_ours(name, present) or self._interrupts.is_managed(_number(name))
            )
        }
        with suppress(OSError):  # They are off the quiet CPUs all the same.
            self.originals.record(newcomers)


def _name(number: int) -> str:
    return f"{number}/smp_affinity_list"


def _number(name: str) -> int:
    return int(name.partition("/")[0])


def _cpus(name: str, text: str) -> CpuSet:
    return parse_mask(text) if name == _DEFAULT else _parse(text)
