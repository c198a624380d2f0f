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
from nri_plugin.allocation.tuning import Tuned
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners.affinity import own_interrupts
from nri_plugin.enforcement.tuners.tuner import Tuner
from nri_plugin.enforcement.tuning import IRQBALANCE
from nri_plugin.host import irqbalance
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.host.interrupts import Interrupts
from nri_plugin.host.irqbalance import LONGEST_LIST, NO_CPUS, NO_INTERRUPTS
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.wording import some

_CPUS, _IRQS = "/cpus", "/irqs"
_START_UP_S = 5.0
"""How long an irqbalance that has just started may take to make its socket."""


class Bans(Tuner):
    """Keeps the banned CPUs and the banned interrupts of each irqbalance that runs."""

    kind, place, subject = "irqbalance", IRQBALANCE, "irqbalance's bans"
    cause = Cause.INTERRUPTS

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._interrupts, self._cgroups = Interrupts(config.host), Cgroups(config.host)
        self._sent: dict[str, float] = {}
        """When each ban of CPUs was last sent. It shows only after irqbalance's next round."""
        self._socketless_since: float | None = None
        # The rest is what the present pass has found.
        self._owners: dict[int, list[Tuned]] = {}
        self._instances: dict[str, str] = {}
        self._asked: list[str] = []
        self._silent: dict[str, OSError] = {}
        """The settings of the instances that have not answered."""
        self._shown: dict[str, str] = {}
        """The banned CPUs as irqbalance reports them, for each ban of ours."""
        self._left_out: list[int] = []
        """The own interrupts for which the list had no room."""

    def names(self) -> Iterable[str]:
        self._owners = own_interrupts(self._interrupts, self.targets)
        wanted = [_CPUS] * bool(self.targets.quiet) + [_IRQS] * bool(self._owners)
        self._instances = irqbalance.instances(self.directory) if wanted or self.originals else {}
        self._asked = [instance + setting for instance in self._instances for setting in wanted]
        return self._asked

    def read_all(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        found: dict[str, str] = {}
        self._silent, self._shown, self._left_out = {}, {}, []
        self._sent = {name: at for name, at in self._sent.items() if name in self.originals}
        for instance in list(self._instances):
            try:
                found |= self._read(instance)
            except (ConnectionRefusedError, FileNotFoundError):
                del self._instances[instance]  # It has died, and left its socket behind.
            except OSError as error:
                self._silent |= {name: error for name in names if name.startswith(f"{instance}/")}
        self._note_socketless()
        return {name: found[name] for name in names if name in found}

    def _note_socketless(self) -> None:
        unreached = (self.targets.quiet or self._owners) and not self._instances
        if not (unreached and irqbalance.is_running(self._cgroups)):
            self._socketless_since = None
        elif self._socketless_since is None:
            self._socketless_since = time.monotonic()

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

    def stuck(self, failed: Mapping[str, OSError], returned: set[str]) -> dict[str, OSError]:
        return {
            name: error
            for name, error in {**self._silent, **failed}.items()
            if name in self.originals and name not in self._asked
            if not (name in self._sent and self._is_told(name))
        }

    def unmet(self, failed: Mapping[str, OSError]) -> Iterator[tuple[str, Unmet]]:
        untold = {name: error for name, error in self._silent.items() if not self._is_told(name)}
        for name, error in {**untold, **failed}.items():
            for key, annotation in self._askers(name):
                yield from ((key, each) for each in self.unwritten(annotation, {name: error}))
        since = self._socketless_since
        if since is not None and time.monotonic() > since + _START_UP_S:
            why = "irqbalance has no socket, so it cannot be told and may move interrupts back"
            for key, annotation in (*self._askers(_CPUS), *self._askers(_IRQS)):
                yield key, Unmet(annotation, why)
        for key, annotation in self._askers(_IRQS):
            own = [n for n in self._left_out if any(each.id == key for each in self._owners[n])]
            if own:
                why = f"irqbalance takes too short a list to leave the interrupts {some(own)} alone"
                yield key, Unmet(annotation, why)

    def _askers(self, name: str) -> list[tuple[str, str]]:
        """List the containers that need this ban, each with the annotation that asks for it."""
        if name.endswith(_CPUS):
            return [(each.id, "quiet") for each in self.targets.quiet_on(self.targets.quiet)]
        owners = dict.fromkeys(each.id for owners in self._owners.values() for each in owners)
        return [(key, "own-interrupts") for key in owners]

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
