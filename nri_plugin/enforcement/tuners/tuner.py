"""What all tuners share: read each setting, derive what it should say, save its original, write.

A setting is derived from what it would say without us. That is the saved original for as long as
the value is ours. A value that someone else writes takes the original's place, unless we have to
overrule all of it, which makes it mere drift.
"""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.state import Unmet
from nri_plugin.allocation.tuning import HostTargets
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Drift
from nri_plugin.enforcement.tuning import KIND_PREFIX
from nri_plugin.errors import Trouble
from nri_plugin.host.kernelfile import read_text, write_text
from nri_plugin.host.originals import Change, Originals
from nri_plugin.wording import some

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Report:
    """What one pass has done, and could not do."""

    drifts: list[Drift] = field(default_factory=list)
    unmet: list[tuple[str, Unmet]] = field(default_factory=list)
    """With the id of each one's container."""
    done: list[str] = field(default_factory=list)
    """A sentence for each kind of setting that was written, worded for a pass that gives back."""
    stuck: list[str] = field(default_factory=list)
    """Sentences on what should have been given back, and was not."""


class Tuner:
    """Keeps one kind of setting. By default each is a file, named by its path below `place`."""

    kind: str
    """Its name in the table of originals, which later versions have to keep."""
    place: str
    subject: str
    """What a message calls its settings."""
    cause: Cause
    targets: HostTargets
    """Those of the present pass."""

    def __init__(self, config: Config) -> None:
        self.originals = Originals(config.run_dir, KIND_PREFIX + self.kind)
        self.directory = str(config.host.ours(self.place))
        self._trouble = Trouble()
        self._seen: set[str] = set()
        """The settings of the last pass. One that is new since then has not drifted."""

    def names(self) -> Iterable[str]:
        """Return the settings that `targets` may change, in the order in which to write them."""
        raise NotImplementedError

    def wanted(self, name: str, original: str) -> str:
        """Return what the setting should say, given what it would say without us."""
        raise NotImplementedError

    def unmet(self, failed: Mapping[str, OSError]) -> Iterable[tuple[str, Unmet]]:
        """Say which containers go without what, given the writes that have failed."""
        raise NotImplementedError

    def overrules(self, name: str, present: str) -> bool:
        """Whether nothing can be kept of a value that someone else has written."""
        return self.wanted(name, present) != present

    def must_remember(self, name: str, value: str) -> bool:
        """Whether the entry of a setting that is back at its original is still needed."""
        return False

    def stuck(self, failed: Mapping[str, OSError], returned: set[str]) -> dict[str, OSError]:
        """Return the settings that are still ours, though they are due to be `returned`."""
        return {name: error for name, error in failed.items() if name in returned}

    def read_all(self, names: Iterable[str]) -> dict[str, str]:
        """Return the values of the settings that can be read, and may be written."""
        return {name: text for name in names if (text := read_text(f"{self.directory}/{name}"))}

    def exists(self, name: str) -> bool:
        return os.path.exists(f"{self.directory}/{name}")

    def write(self, name: str, value: str) -> None:
        write_text(f"{self.directory}/{name}", value)

    def run(self, targets: HostTargets, report: Report) -> None:
        """Make one pass over the settings that are wanted, and those that have an original."""
        self.targets = targets
        found = self.read_all(dict.fromkeys([*self.names(), *self.originals]))
        changes, returned = self._plan(found)
        writes = [name for name, each in changes.items() if each.wanted != each.present]
        drifted = [n for n in writes if n in self._seen and not self.originals.is_ours(n, found[n])]
        self._seen = set(found)

        failed = self._write_all(changes, returned)
        gone = [name for name in self.originals if name not in found and not self.exists(name)]
        self.originals.forget([*returned.difference(failed), *gone])

        report.unmet += self.unmet(failed)
        if repaired := [name for name in drifted if name not in failed]:
            wrong = some(f"{name} was {found[name]}" for name in repaired)
            report.drifts.append(Drift(self.place, self.cause, wrong))
        if any(name not in failed for name in writes):
            report.done.append(f"put back {self.subject}")
        self._report_stuck(self.stuck(failed, returned), report)

    def _plan(self, found: Mapping[str, str]) -> tuple[dict[str, Change], set[str]]:
        """Return the changes to record and write, and the settings that then need no original."""
        changes, returned = {}, set()
        for name, present in found.items():
            original = self.original(name, present)
            wanted = self.wanted(name, original)
            if wanted == original and not self.must_remember(name, wanted):
                returned.add(name)
            if wanted != present or not (name in returned or self.originals.is_ours(name, present)):
                changes[name] = Change(present, wanted, adopt=original == present)
        return changes, returned

    def original(self, name: str, present: str) -> str:
        """Return what the setting would say without us."""
        saved = self.originals.saved(name)
        if saved is None:
            return present
        is_kept = self.originals.is_ours(name, present) or self.overrules(name, present)
        return saved if is_kept else present

    def _write_all(self, changes: Mapping[str, Change], returned: set[str]) -> dict[str, OSError]:
        failed: dict[str, OSError] = {}
        try:
            self.originals.record(changes)
        except OSError as error:
            # What could not be given back is not taken. Giving back needs no record.
            unsaved = OSError(f"the original cannot be saved in runDir: {_reason(error)}")
            failed = {name: unsaved for name in changes if name not in returned}
        for name, change in changes.items():
            if change.wanted != change.present and name not in failed:
                try:
                    self.write(name, change.wanted)
                except OSError as error:
                    if self.exists(name):
                        failed[name] = error.with_traceback(None)
        return failed

    def _report_stuck(self, stuck: Mapping[str, OSError], report: Report) -> None:
        sentences = [f"could not put back {each}" for each in self._describe(stuck)]
        report.stuck += sentences
        if self._trouble.begins("; ".join(sentences)) and sentences:
            log.warning("%s", "; ".join(sentences))

    def _describe(self, failed: Mapping[str, OSError]) -> Iterator[str]:
        """Name the settings that have failed, once for each reason."""
        by_reason = defaultdict(list)
        for name, error in failed.items():
            by_reason[_reason(error)].append(self.label(name))
        return (f"{some(labels)} ({why})" for why, labels in by_reason.items())

    def label(self, name: str) -> str:
        return f"{self.place}/{name}"

    def unwritten(self, annotation: str, failed: Mapping[str, OSError]) -> Iterator[Unmet]:
        """Turn failed writes into what a container is told."""
        return (Unmet(annotation, f"cannot set {each}") for each in self._describe(failed))


def _reason(error: OSError) -> str:
    return error.strerror or str(error)
