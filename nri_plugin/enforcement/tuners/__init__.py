"""The tuners, each of which keeps one kind of the host's settings. A thread runs them."""

from __future__ import annotations

import logging

from nri_plugin.allocation.tuning import HostTargets
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners.affinity import Affinity
from nri_plugin.enforcement.tuners.bans import Bans
from nri_plugin.enforcement.tuners.power import Governor, WakeupLatency
from nri_plugin.enforcement.tuners.tuner import Report
from nri_plugin.enforcement.tuners.unbound import PacketSteering, Workqueues
from nri_plugin.errors import Trouble

# irqbalance is told before interrupts move, or it could move them back.
_IN_ORDER = (WakeupLatency, Governor, Bans, Affinity, Workqueues, PacketSteering)

log = logging.getLogger(__name__)


class Tuners:
    """Runs every tuner. One that fails stops no other."""

    def __init__(self, config: Config) -> None:
        self._tuners = {kind(config): Trouble() for kind in _IN_ORDER}
        self._asked: object = None

    def run(self, targets: HostTargets) -> Report:
        report = Report()
        for tuner, trouble in self._tuners.items():
            try:
                tuner.run(targets, report)
            except Exception as error:
                report.stuck.append(f"could not put back {tuner.subject}: {error!r}")
                if trouble.begins(repr(error)):
                    log.exception("%s failed", type(tuner).__name__)
        before, self._asked = self._asked, (targets.containers, targets.quiet)
        if before != self._asked:
            report.drifts.clear()  # These settings were not wrong until now.
        return report
