"""What the cgroups and the runtime's specs should say, derived from the books."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import qos_cgroups
from nri_plugin.allocation.state import Claim, Container, Grant, Pod
from nri_plugin.allocation.workload import DEFAULT_PERIOD_US, Phase
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

UNLIMITED = -1


class Setting(NamedTuple):
    """For one cgroup. Whatever is empty or 0 is left alone."""

    cpus: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    quota: int = 0
    period: int = DEFAULT_PERIOD_US


class Update(NamedTuple):
    """A change to a container's spec, to be carried by a reply."""

    container_id: str
    setting: Setting


def pool_settings(books: Books) -> dict[str, Setting]:
    """Burstable and BestEffort containers inherit these, however many there are."""
    setting = Setting(books.pool)
    return {cgroup: setting for root in books.roots for cgroup in qos_cgroups(root)}


def runs_in_pool(pod: Pod) -> bool:
    """Whether anything but pause in this Guaranteed pod, or pause alone, runs shared."""
    for container in pod.containers.values():
        if container.claim and container.claim.shares:
            return True
    return not pod.containers


def pod_settings(books: Books, pod: Pod, *, with_pool: bool) -> dict[str, Setting]:
    """For a Guaranteed pod's cgroup, and those of its containers that need one."""
    mask, quota, own = books.pool.mask if with_pool else 0, 0, {}
    for container in pod.containers.values():
        claim = container.claim
        assert claim
        target = claim.target.active.mask
        mask |= claim.grant.active.mask | target
        if target:
            quota = UNLIMITED
        if container.spec.cgroup and (setting := _own_setting(books, container, claim)):
            own[container.spec.cgroup] = setting
    total = pod.spec.total
    if total.quota and any(claim.pod_level for claim in pod.claims.values()):
        quota = _pod_level_quota(pod)
    return {pod.spec.cgroup: Setting(CpuSet(mask), EMPTY, quota, total.period), **own}


def _pod_level_quota(pod: Pod) -> int:
    """Each container shows the pod's total, and unlike the pod's own it follows resizes."""
    sizes = [container.spec.size for container in pod.containers.values()]
    sizes += [claim.pending.size for claim in pod.claims.values() if claim.pending]
    return pod.spec.quota_for(max((size.millicpus for size in sizes), default=0))


def _own_setting(books: Books, container: Container, claim: Claim) -> Setting | None:
    spec = container.spec
    # kubelet's quota is in the spec after a resize, so that the pod's status stays right.
    quota = UNLIMITED if spec.size.quota and not claim.pending and claim.grant.cpus else 0
    if container.confined:
        # In a resize it is the runtime that moves it, if it does.
        cpus = cpuset_for(books, container, claim.grant)
        return Setting(cpus, EMPTY if claim.pending else spec.mems, quota, spec.size.period)
    return Setting(quota=quota, period=spec.size.period) if quota else None


def cpuset_for(books: Books, container: Container, grant: Grant) -> CpuSet:
    """The cpuset of its own that a container needs under this grant.

    A cpuset cannot be taken away again, but one of every CPU leaves the parent to decide.
    """
    if grant.cpus:
        return grant.active
    return books.pool if container.neighbours else books.rules.machine.online


def partitions(pod: Pod) -> dict[str, CpuSet]:
    """The CPUs that the kernel should set aside, by container cgroup."""
    return {
        claim.container.spec.cgroup: claim.grant.active | claim.target.active
        for claim in pod.claims.values()
        if claim.container and claim.container.spec.phase is not Phase.CREATED
        if claim.container.spec.cgroup and not claim.shares
    }


def write_spec(books: Books, container: Container) -> Setting:
    """What brings the runtime's spec up to date. The books assume that it arrives."""
    spec, grant, size = container.spec, container.grant, container.spec.size
    quota = 0
    if grant.cpus:
        quota = UNLIMITED
    elif container.claim and not size.quota and container.pod.spec.total.quota:
        quota = size.millicpus * size.period // 1000  # It has lost its CPUs: limit it again.
    if grant.cpus or spec.cpus:
        spec.cpus = cpuset_for(books, container, grant)
    spec.mems = grant.mems or spec.mems
    if quota:
        spec.size = size._replace(quota=max(quota, 0))
    return Setting(spec.cpus, grant.mems, quota)


def take_updates(books: Books) -> list[Update]:
    """The changes made outside a reply, for one that can carry them."""
    updates = []
    for container in list(books.stale.values()):
        # An update in the middle of its resize could land after it, and undo it.
        if not (container.claim and container.claim.pending):
            del books.stale[container.spec.id]
            container.resend = container.spec.phase is not Phase.RUNNING
            books.touch(container.pod)
            updates.append(Update(container.spec.id, write_spec(books, container)))
    return updates
