"""Schedules pods on paper, for `plan --cluster` and `simulate`.

kube-scheduler's own checks come first, as far as they concern a single node. The rest is the
extender's code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nri_plugin.allocation.choice import write_choice
from nri_plugin.manifests.field import Field
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.placement.resources import Resources
from nri_plugin.scheduler.constraints import Constraints, Taint
from nri_plugin.scheduler.demand import Demand, Fit, Misfit, demand_of, worded
from nri_plugin.scheduler.node import UNTOUCHED, Arrival, Node
from nri_plugin.scheduler.ranking import offers

POD_SLOT = Resources(scalars={"pods": 1})
"""What each pod takes of a node's allocatable `pods`."""


@dataclass(eq=False)
class Site:
    """A node, with what kube-scheduler knows of it."""

    node: Node
    left: Resources
    """Its allocatable resources, less its pods' requests."""
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Taint] = ()


class Seat(NamedTuple):
    site: Site
    fit: Fit


class Applicant:
    """A pod, or any of its replicas, that looks for a node."""

    def __init__(self, manifest: PodManifest, *, constrained: bool = True) -> None:
        self.demand: Demand | None = demand_of(manifest)
        written = manifest.written if constrained else None
        self.constraints = Constraints(written or Field(None, ""))
        self._need = manifest.need + POD_SLOT
        self._amounts = self._need.amounts()

    def choose(self, sites: Sequence[Site]) -> Seat | str:
        """Return where the pod would go, or why it would stay unscheduled."""
        barred = {site: why for site in sites if (why := self._barred(site))}
        allowed = {site.node: site for site in sites if site not in barred}
        fits = dict.fromkeys(allowed, UNTOUCHED)
        if demand := self.demand:
            fits = offers(allowed, demand, lambda node: node.fit(demand))
        if fits:
            # Of several, kube-scheduler favours the emptiest.
            best = max(fits, key=lambda node: allowed[node].left.millicpus)
            return Seat(allowed[best], fits[best])
        misfits = {
            n.name: fit for n in allowed if demand and isinstance(fit := n.fit(demand), Misfit)
        }
        reasons = Counter([*barred.values(), *worded(misfits).values()]).most_common()
        listed = " ".join(f"On {count} of {len(sites)}: {why}." for why, count in reasons)
        return listed or "The cluster has no nodes."

    def take(self, seat: Seat, uid: str) -> None:
        seat.site.left -= self._need
        if self.demand:
            arrival = Arrival(self.demand, write_choice(seat.fit.choice, uid))
            seat.site.node.reserve(uid, arrival, seat.fit)

    def how_many_fit(self, sites: Sequence[Site], most: int) -> int:
        """Count the replicas that the sites have room for, up to `most`. Nothing changes."""
        count = 0
        for site in sites:
            if count < most and not self._barred(site):
                by_totals = min(site.left.amount(k) // n for k, n in self._amounts.items())
                some = min(by_totals, most - count)
                count += site.node.how_many_fit(self.demand, some) if self.demand else some
        return count

    def _barred(self, site: Site) -> str:
        if why := self.constraints.why_not(site.node.name, site.labels, site.taints):
            return why
        short = [name for name, amount in self._amounts.items() if amount > site.left.amount(name)]
        return f"not enough {', '.join(short)} left to request" if short else ""
