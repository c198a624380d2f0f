"""What outlives the daemon: the part of a Guaranteed pod's books that the runtime cannot know.

These classes are the stored format. Renaming or retyping a field needs a new `VERSION` and a
migration; adding one with a default does not.
"""

from __future__ import annotations

from itertools import zip_longest

import msgspec
from msgspec import Struct

from nri_plugin.allocation.state import NO_GRANT, Claim, Grant, Notice, Pod, Sizing, WholeHold
from nri_plugin.placement.request import Locality
from nri_plugin.placement.resources import Booking, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

VERSION = 1

encode = msgspec.json.Encoder(enc_hook=str).encode


def decode_cpus(_type: type, text: object) -> CpuSet:
    """Decode the one type in a record that msgspec does not know."""
    return CpuSet.parse(str(text))


StoredBooking = dict[int, tuple[int, dict[str, int]]]
"""By NUMA node: bytes of memory, and of each size of huge page."""


class GrantRecord(Struct, omit_defaults=True):
    order: tuple[CpuSet, ...] = ()
    idle: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    booking: StoredBooking | None = None

    @classmethod
    def of(cls, grant: Grant) -> GrantRecord:
        return cls(grant.order, grant.idle, grant.mems, stored_booking(grant.booking))

    def restore(self) -> Grant:
        cpus = CpuSet.union(self.order)
        grant = Grant(cpus, self.order, self.idle, self.mems, restore_booking(self.booking))
        return NO_GRANT if grant == NO_GRANT else grant


class NoticeRecord(Struct):
    coming: GrantRecord
    deadline: float
    """On the wall clock."""
    patience: float
    steady_deadline: float | None = None
    """Version 0.1.0 wrote none."""

    def restore(self, now: float, wall_time: float) -> Notice:
        steady = self.steady_deadline or now + self.deadline - wall_time
        return Notice(self.coming.restore(), steady, self.deadline, now, self.patience)


class ClaimRecord(Struct, omit_defaults=True):
    """A claim, with what a recovery needs to know of its container."""

    grant: GrantRecord
    container: str = ""
    """The id of its container, unless it is a hold."""
    spec_cpus: CpuSet = EMPTY
    """The cpuset that the runtime's spec was taken to have."""
    memory: int = 0
    pending: GrantRecord | None = None
    pending_millicpus: int = 0
    notice: NoticeRecord | None = None
    keep: CpuSet = EMPTY
    why: tuple[str, ...] = ()
    near: tuple[tuple[str, NodeSet], ...] = ()
    near_details: tuple[tuple[bool, tuple[int, ...]], ...] = ()
    """`inferred` and `counts` for each of `near`."""
    confined: bool = False
    """We maintained the cpuset on its cgroup."""
    pod_level: bool = False
    """Its size is not its own."""
    inherited: bool = False
    """With `pod_level`, it tells `Sizing.INHERITED` from `Sizing.YIELDED`."""
    millicpus: int | None = None
    """Version 0.1.0 wrote none."""
    surely_own: bool = False
    whole: tuple[GrantRecord, CpuSet] | None = None
    from_last_boot: bool = False
    planned: bool = False
    hugepages: dict[str, int] | None = None
    broken: bool = False
    resized: bool = False
    own_devices: tuple[str, ...] = ()

    @classmethod
    def of(cls, claim: Claim) -> ClaimRecord:
        record = cls(
            GrantRecord.of(claim.grant),
            keep=claim.keep,
            why=claim.why,
            pod_level=claim.sizing is not Sizing.OWN,
            inherited=claim.sizing is Sizing.INHERITED,
            millicpus=claim.millicpus,
            surely_own=claim.surely_own,
            whole=claim.whole and (GrantRecord.of(claim.whole.grant), claim.whole.keep),
            from_last_boot=claim.from_last_boot,
            planned=claim.planned,
            hugepages=None if claim.hugepages is None else dict(claim.hugepages),
            broken=claim.broken,
            resized=claim.resized,
        )
        if container := claim.container:
            record.container, record.confined = container.spec.id, container.overridden
            record.spec_cpus, record.memory = container.spec.cpus, container.spec.size.memory
            record.own_devices = container.own_devices
            if container.localities:
                record.near = tuple((each.name, each.nodes) for each in container.localities)
                record.near_details = tuple((e.inferred, e.counts) for e in container.localities)
        if pending := claim.pending:
            record.pending = GrantRecord.of(pending.grant)
            record.pending_millicpus = pending.size.millicpus
        if notice := claim.live_notice:
            coming = GrantRecord.of(notice.coming)
            record.notice = NoticeRecord(
                coming, notice.shown_deadline, notice.patience, notice.deadline
            )
        return record

    def restore(self, name: str) -> Claim:
        """Return the claim, still without its container and its grant."""
        sizing = Sizing.INHERITED if self.inherited else Sizing.YIELDED
        return Claim(
            name,
            keep=self.keep,
            why=self.why,
            millicpus=self.millicpus or 0,
            surely_own=self.surely_own,
            sizing=sizing if self.pod_level else Sizing.OWN,
            whole=self.whole and WholeHold(self.whole[0].restore(), self.whole[1]),
            from_last_boot=self.from_last_boot,
            planned=self.planned,
            hugepages=self.hugepages,
            broken=self.broken,
            resized=self.resized,
        )

    @property
    def localities(self) -> tuple[Locality, ...]:
        details = zip_longest(self.near, self.near_details, fillvalue=())
        return tuple(Locality(*place, *rest) for place, rest in details)


class PodRecord(Struct, omit_defaults=True):
    namespace: str
    name: str
    sandbox: str
    cgroup: str
    claims: dict[str, ClaimRecord]
    quota: int = 0
    """What kubelet would have on its cgroup, for `uninstall` to put back."""
    within: NodeSet = EMPTY
    hugepages: StoredBooking | None = None
    period: int = 0
    """The period of `quota`. Version 0.1.0 did not store it."""
    millicpus: int = 0
    inits: dict[str, str] = {}
    holds_until: float = 0.0
    firm: bool = True
    expected: bool = False
    """It ran before a reboot, and has not come back yet."""

    @classmethod
    def of(cls, pod: Pod, *, expected: bool = False) -> PodRecord:
        claims = {name: ClaimRecord.of(claim) for name, claim in pod.claims.items()}
        spec = pod.spec
        record = cls(spec.namespace, spec.name, spec.sandbox, spec.cgroup, claims)
        record.within, record.hugepages = pod.within, stored_booking(pod.hugepages)
        record.millicpus, record.inits, record.expected = pod.millicpus, dict(pod.inits), expected
        record.holds_until, record.firm = pod.holds_until, pod.firm
        if spec.total.quota:
            record.quota, record.period = spec.quota_for(pod.millicpus), spec.total.period
        return record


def stored_booking(booking: Booking) -> StoredBooking | None:
    if not booking:
        return None
    return {node: (has.memory, dict(has.scalars)) for node, has in booking.items()}


def restore_booking(stored: StoredBooking | None) -> Booking:
    return {
        node: Resources(memory=memory, scalars=scalars)
        for node, (memory, scalars) in (stored or {}).items()
    }
