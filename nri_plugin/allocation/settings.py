"""What the cgroups and the runtime's specs should say, derived from the books."""

from __future__ import annotations

from typing import NamedTuple

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.cgroup_paths import qos_cgroups
from nri_plugin.allocation.pod_level import needs_quota
from nri_plugin.allocation.state import Container, Grant, Pod, SpecState
from nri_plugin.allocation.workload import DEFAULT_PERIOD_US, Phase
from nri_plugin.topology.cpuset import EMPTY, CpuSet, NodeSet

UNLIMITED = -1


class Setting(NamedTuple):
    """What to set on one cgroup, or in one spec. Whatever is empty or 0 is left alone."""

    cpus: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    quota: int = 0
    period: int = DEFAULT_PERIOD_US
    weight: int = 0


class Update(NamedTuple):
    """A change to a container's spec, to be carried by a reply."""

    container_id: str
    setting: Setting


def pool_settings(books: Books) -> dict[str, Setting]:
    """Return the QoS cgroups' settings, which all Burstable and BestEffort containers inherit."""
    setting = Setting(books.pool)
    return {cgroup: setting for root in books.roots for cgroup in qos_cgroups(root)}


def runs_in_pool(pod: Pod) -> bool:
    """Whether a Guaranteed pod needs the shared pool: for a container, or for pause alone."""
    for container in pod.containers.values():
        if container.claim and container.claim.shares:
            return True
    return not pod.containers


def pod_settings(books: Books, pod: Pod) -> dict[str, Setting]:
    """Return the settings of a Guaranteed pod's cgroup, less the pool, and of its containers."""
    cpus, quota, own = EMPTY, 0, {}
    for container in pod.containers.values():
        claim = container.claim
        assert claim
        if claim.cpus:
            cpus |= claim.grant.active | claim.target.active
        if claim.target.cpus:
            quota = UNLIMITED
        if container.spec.cgroup and (setting := _ours_to_set(books, container)):
            own[container.spec.cgroup] = setting
    if pod.restores_quota or quota:
        # kubelet's own quota is the present one, so we write one only where we have lifted it.
        restored = pod.spec.quota_for(pod.millicpus) if pod.restores_quota else 0
        quota = restored if needs_quota(pod) or not quota else quota
    return {pod.spec.cgroup: Setting(cpus, EMPTY, quota, pod.spec.total.period), **own}


def has_idle_sandbox(books: Books, pod: Pod) -> bool:
    """Whether the sandbox's cgroup is known to hold only pause. gVisor runs everything there."""
    return any(map(books.probe.has_seen_running, pod.containers.values()))


def container_setting(books: Books, container: Container) -> Setting:
    """Return what the container's cgroup should say, whoever writes it."""
    spec, grant, size = container.spec, container.grant, container.spec.size
    quota = UNLIMITED if grant.cpus else 0
    if container.claim and not (quota or size.quota) and container.pod.spec.total.quota:
        quota = (
            size.millicpus and size.quota_of_request
        )  # It has lost its CPUs, and needs its limit back.
    return Setting(cpuset_for(books, container, grant), grant.mems or spec.mems, quota, size.period)


def _ours_to_set(books: Books, container: Container) -> Setting | None:
    """Return the part of `container_setting` that the runtime's spec does not see to."""
    # kubelet's quota is in the spec after a resize, so that the pod's status stays right.
    limited = container.spec.size.quota and container.grant.cpus
    if not (limited or container.overridden):
        return None
    cpus, mems, quota, period, _ = container_setting(books, container)
    if container.claim and container.claim.pending:
        # In a resize it is the runtime that moves and limits it, if it does.
        return Setting(cpus, period=period) if container.overridden else None
    if container.overridden:
        return Setting(cpus, mems, quota if limited or quota != UNLIMITED else 0, period)
    return Setting(quota=quota, period=period)


def cpuset_for(books: Books, container: Container, grant: Grant) -> CpuSet:
    """Return the cpuset of its own that a container needs under this grant.

    A shared one gets every CPU but its neighbours'. That leaves its pod's cgroup to decide, so
    that it follows the pool without being written again.
    """
    if grant.cpus:
        return grant.active
    online = books.rules.machine.online
    return online - container.neighbours or online


def partitions(books: Books, pod: Pod, *, for_all: bool) -> dict[str, CpuSet]:
    """Return the CPUs that the kernel should set aside, by container cgroup.

    Unless they are `for_all`, only a container without load balancing gets a partition.
    gVisor and Kata run a container outside its cgroup, where a partition would take its CPUs away.
    """
    return {
        claim.container.spec.cgroup: claim.grant.active | claim.target.active
        for claim in pod.claims.values()
        if claim.container and (for_all or not claim.container.pod_options.load_balancing)
        if not claim.shares and books.probe.has_seen_running(claim.container)
    }


def write_spec(books: Books, container: Container) -> Setting:
    """Return what brings the runtime's spec up to date, and assume that it arrives."""
    spec, grant, size = container.spec, container.grant, container.spec.size
    cpus, spec.mems, quota, *_ = container_setting(books, container)
    if grant.cpus or spec.cpus:
        spec.cpus = cpus
    if quota:
        spec.size = size._replace(quota=max(quota, 0))
    return Setting(spec.cpus, grant.mems, quota)


def take_updates(books: Books) -> tuple[Update, ...]:
    """Return the updates that are owed to the runtime, for a reply that can carry them."""
    updates = []
    for container in list(books.outdated):
        # An update in the middle of its resize could land after it, and undo it.
        if container.claim and container.claim.pending:
            continue
        spec, running = container.spec, container.spec.phase is Phase.RUNNING
        books.set_spec_state(container, SpecState.OVERRIDDEN if running else SpecState.SENT_EARLY)
        if spec.hooked and spec.phase is not Phase.CREATED:
            # An update would cost it the devices that a hook gave it. Its cgroup has the setting.
            spec.mems = container.grant.mems or spec.mems
        else:
            updates.append(Update(spec.id, write_spec(books, container)))
    return tuple(updates)
