"""The tuner that has irqbalance leave quiet CPUs, and containers' own interrupts, alone.

A ban replaces irqbalance's own, so the operator's is sent along with ours. A restart loses both,
and makes another *instance*, whose settings have other names here.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.state import Unmet
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners.affinity import own_interrupts
from nri_plugin.enforcement.tuners.tuner import Tuner, some
from nri_plugin.enforcement.tuning import IRQBALANCE
from nri_plugin.host import irqbalance
from nri_plugin.host.interrupts import Interrupts
from nri_plugin.host.irqbalance import LONGEST_LIST, NO_CPUS, NO_INTERRUPTS
from nri_plugin.topology.cpuset import CpuSet

_CPUS, _IRQS = "/cpus", "/irqs"


class Bans(Tuner):
    """Keeps the banned CPUs and the banned interrupts of each irqbalance that runs."""

    kind, place, subject = "irqbalance", IRQBALANCE, "irqbalance's bans"
    cause = Cause.INTERRUPTS

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._interrupts = Interrupts(config.host)
        self._sent: dict[str, float] = {}
        """When each ban of CPUs was last sent. It shows only after irqbalance's next round."""

    def names(self) -> Iterable[str]:
        self._owners = own_interrupts(self._interrupts, self.targets)
        wanted = [_CPUS] * bool(self.targets.quiet) + [_IRQS] * bool(self._owners)
        self._instances = irqbalance.instances(self.directory) if wanted or self.originals else {}
        return [instance + setting for instance in self._instances for setting in wanted]

    def read_all(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        found: dict[str, str] = {}
        self._silent: dict[str, OSError] = {}
        self._shown: dict[str, str] = {}
        self._left_out: list[int] = []
        self._sent = {name: at for name, at in self._sent.items() if name in self.originals}
        for instance in list(self._instances):
            try:
                found |= self._read(instance)
            except (ConnectionRefusedError, FileNotFoundError):
                del self._instances[instance]  # It has died, and left its socket behind.
            except OSError as error:
                self._silent |= {name: error for name in names if name.startswith(f"{instance}/")}
        return {name: found[name] for name in names if name in found}

    def _read(self, instance: str) -> dict[str, str]:
        name = instance + _CPUS
        latest = self.originals.latest(name)
        if latest and name not in self._sent:
            self.write(name, latest)  # An earlier run may have died before it could.
        setup = irqbalance.read_setup(self._instances[instance])
        cpus = str(setup.cpus) or NO_CPUS
        if latest:
            self._shown[name] = cpus
            if time.monotonic() < self._sent[name] + 2 * setup.interval + 1:
                cpus = latest
        return {name: cpus, instance + _IRQS: _listed(setup.interrupts)}

    def exists(self, name: str) -> bool:
        return name.rpartition("/")[0] in self._instances

    def wanted(self, name: str, original: str) -> str:
        return self._cpus(original) if name.endswith(_CPUS) else self._irqs(original)

    def overrules(self, name: str, present: str) -> bool:
        return False

    def must_remember(self, name: str, value: str) -> bool:
        """Whether irqbalance may yet show a ban of ours, which would pass for the operator's."""
        return name in self._shown and not self._shown[name] == self.originals.latest(name) == value

    def write(self, name: str, value: str) -> None:
        socket = self._instances[name.rpartition("/")[0]]
        if name.endswith(_IRQS):
            irqbalance.ban_interrupts(socket, value)
            return
        self._sent.pop(name, None)
        # So long a list can only be the operator's, from irqbalance's own config.
        irqbalance.ban_cpus(socket, value if len(value) <= LONGEST_LIST else NO_CPUS)
        self._sent[name] = time.monotonic()

    def label(self, name: str) -> str:
        return f"irqbalance's banned {'CPUs' if name.endswith(_CPUS) else 'interrupts'}"

    def unmet(self, failed: Mapping[str, OSError]) -> Iterator[tuple[str, Unmet]]:
        quiet = [each.id for each in self.targets.quiet_on(self.targets.quiet)]
        owners = {each.id: None for owners in self._owners.values() for each in owners}
        for name, error in {**self._silent, **failed}.items():
            if name in failed or not self._is_told(name):
                annotation, ids = (
                    ("quiet", quiet) if name.endswith(_CPUS) else ("own-interrupts", list(owners))
                )
                (unmet,) = self.unwritten(annotation, {name: error})
                yield from ((key, unmet) for key in ids)
        for key in owners:
            own = [n for n in self._left_out if any(each.id == key for each in self._owners[n])]
            if own:
                why = f"irqbalance takes too short a list to leave the interrupts {some(own)} alone"
                yield key, Unmet("own-interrupts", why)

    def _is_told(self, name: str) -> bool:
        """Whether an irqbalance that does not answer now has what it needs from before."""
        saved = self.originals.saved(name)
        return saved is not None and self.originals.latest(name) == self.wanted(name, saved)

    def _cpus(self, original: str) -> str:
        targets, theirs = self.targets, CpuSet.parse_or_empty(original)
        if targets.quiet <= theirs:
            return original
        banned = theirs | targets.quiet
        if targets.machine.online <= banned:
            banned -= targets.spare
        return str(_shortened(banned))

    def _irqs(self, original: str) -> str:
        theirs = {int(word) for word in original.split() if word.isdecimal()}
        ours: list[int] = []
        room = LONGEST_LIST - len(original)
        self._left_out = []
        for number in sorted(self._owners.keys() - theirs):
            room -= len(f" {number}")
            (ours if room >= 0 else self._left_out).append(number)
        return _listed([*theirs, *ours])


def _listed(numbers: Iterable[int]) -> str:
    return " ".join(map(str, sorted(numbers))) or NO_INTERRUPTS


def _shortened(cpus: CpuSet) -> CpuSet:
    """Fill in the narrowest gaps, from the top, until irqbalance can take the list."""
    gaps = [range(low + 1, high) for low, high in pairwise(cpus) if high > low + 1]
    for gap in sorted(gaps, key=lambda gap: (len(gap), -gap.start)):
        if len(str(cpus)) <= LONGEST_LIST:
            break
        cpus |= CpuSet.of(gap)
    return cpus
