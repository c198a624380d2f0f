"""Works out which containers only show their pod's total, as with pod-level resources.

kubelet gives a container without a CPU limit of its own the pod's limit, and shares to match. The
runtime has no mark for that. But containers' own requests never add up to more than their pod's,
so where they seem to, those that show the whole total have inherited it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.state import Claim, Container, Pod, Sizing
from nri_plugin.allocation.workload import ContainerSpec


def note_size(books: Books, pod: Pod, claim: Claim, spec: ContainerSpec) -> None:
    """Follow a container's new size in its pod's total, which the runtime never updates."""
    before, claim.millicpus = claim.millicpus, spec.size.millicpus
    if claim.millicpus and (spec.bare or claim.sizing is not Sizing.OWN):
        if before not in (0, claim.millicpus):
            pod.millicpus = claim.millicpus
        return
    if before or (claim.surely_own and not pod.shape and spec.id in books.containers):
        pod.millicpus += claim.millicpus - before
    if claim.millicpus < pod.millicpus and not claim.surely_own:
        measure_total(books, pod, [claim.millicpus])
        claim.surely_own = claim.millicpus < pod.millicpus


def measure_total(books: Books, pod: Pod, sizes: Sequence[int] = ()) -> bool:
    """Correct the pod's total by its cgroup, and return whether that could be read.

    The cgroup gives only a range. In it, the total so far or what `sizes` suggest is taken.
    """
    possible = books.probe.pod_total(pod.spec)
    if possible and pod.millicpus not in possible:
        books.touch(pod)
        likely = (sum(sizes), *sizes, possible[-1] // 1000 * 1000, possible[-1])
        # kubelet leaves the cgroup as it is when it resizes a container that is not running.
        at_least = sum(c.millicpus for c in pod.claims.values() if c.surely_own and c.container)
        pod.millicpus = max(next(each for each in likely if each in possible), at_least)
    return bool(possible)


def memory_limit(books: Books, pod: Pod) -> int:
    """Return the pod's present memory limit, or 0. A pod that is being planned has no cgroup."""
    if not pod.spec.cgroup:
        return pod.shape.memory if pod.shape else 0
    return max(books.probe.memory_of(pod.spec) - pod.spec.overhead_memory, 0)


def has_own_memory(container: Container) -> bool:
    """Whether its memory limit is below any that it could have inherited from its pod."""
    pod, first = container.pod, container.pod.spec.total.memory
    return container.spec.size.memory < min(first, pod.memory or first)


def _shows_pod_memory(pod: Pod, spec: ContainerSpec) -> bool:
    first = pod.spec.total.memory
    return spec.size.memory in (first, pod.memory or first)


def left_behind(books: Books, pod: Pod) -> list[Container]:
    """Return the containers, so far taken for sized, that show a larger total than the pod has now.

    kubelet never resizes a debug container.
    """
    containers = pod.containers.values() if len(pod.containers) > 1 else ()
    suspects = list(filter(_may_have_no_resources, containers))
    possible = books.probe.pod_total(pod.spec) if suspects else ()
    return [each for each in suspects if possible and _asks(each) > possible[-1]]


def mark_inheritors(
    books: Books, pod: Pod, containers: Iterable[Container], favourite: Container | None = None
) -> list[Container]:
    """Find those of a pod's live containers whose size is not their own. Return the newly found.

    Of several that all show the total, one keeps it: other things being equal, the `favourite`.
    """
    containers = list(containers)
    found = left_behind(books, pod)
    found += [each for each in _ahead(pod, containers) if each not in found]
    for each in found:
        assert each.claim
        each.claim.sizing = Sizing.INHERITED
    found += _mark_by_sum(books, pod, containers, favourite)
    for each in beyond_total(books, pod, containers):
        assert each.claim
        each.claim.sizing, each.claim.surely_own = Sizing.INHERITED, False
        found.append(each)
    return found


def beyond_total(books: Books, pod: Pod, containers: Iterable[Container]) -> list[Container]:
    """Return the containers to doubt, where those taken for sized add up to more than their pod.

    After a resize that failed, one can show a total that the pod never had, or no longer has.
    """
    sized = _taken_for_sized(containers)
    suspects = [each for each in sized if _shows_pod_memory(pod, each.spec)]
    if pod.shape or len(sized) < 2 or not suspects:
        return []
    possible, left, doubted = books.probe.pod_total(pod.spec), sum(map(_asks, sized)), []
    for each in sorted(suspects, key=_asks, reverse=True)[: len(sized) - 1]:
        if possible and left > possible[-1]:
            doubted.append(each)
            left -= _asks(each)
    return doubted


def _ahead(pod: Pod, containers: Sequence[Container]) -> list[Container]:
    """Return the unpinned containers that show the total of a resize that is not yet done."""
    coming = set()
    for each in containers:
        refused, pending = pod.refused.get(each.spec.name), each.claim and each.claim.pending
        if each.spec.bare and refused and refused.resize:
            coming.add(refused.size.millicpus)
        if each.spec.bare and pending:
            coming.add(pending.size.millicpus)
    unpinned = (each for each in containers if not each.grant.cpus and _asks(each) in coming)
    return list(filter(_may_have_no_resources, unpinned))


def _taken_for_sized(containers: Iterable[Container]) -> list[Container]:
    return [c for c in containers if c.claim and c.claim.sizing is Sizing.OWN and _asks(c)]


def _may_have_no_resources(container: Container) -> bool:
    """Whether a container that is so far taken for sized has its whole pod's memory limit."""
    claim, spec = container.claim, container.spec
    sized = bool(claim and claim.sizing is Sizing.OWN and not (spec.bare or claim.surely_own))
    return sized and not has_own_memory(container)


def _mark_by_sum(
    books: Books, pod: Pod, containers: Iterable[Container], favourite: Container | None
) -> list[Container]:
    sized = _taken_for_sized(containers)
    if len(sized) < 2:
        return []
    sizes = [_asks(each) for each in sized]
    measured = measure_total(books, pod, sizes)
    # The total may be an estimate from the cgroup, which a container that shows it makes exact.
    shown = [_asks(each) for each in sized if _may_have_no_resources(each)]
    possible = books.probe.pod_total(pod.spec) if shown else ()
    pod.millicpus = next((each for each in shown if each in possible), pod.millicpus)
    if sum(sizes) <= pod.millicpus and not any(each.spec.bare for each in sized):
        return []
    suspects = [each for each in sized if _may_inherit(each, measured=measured)]
    chosen = None
    if len(suspects) == len(sized):
        chosen = min(suspects, key=lambda c: (*_traits(c), c is not favourite, not c.grant.cpus))
    found = [each for each in suspects if each is not chosen]
    for claim in pod.claims.values() if found and not chosen else ():
        if claim.sizing is Sizing.YIELDED:
            claim.sizing = Sizing.INHERITED  # The neighbour that it gave way to had no size either.
    for each in found:
        assert each.claim
        alike = chosen and _traits(chosen) == _traits(each) and _wants_cpus(each)
        each.claim.sizing = Sizing.YIELDED if alike else Sizing.INHERITED
        pod.millicpus = max(pod.millicpus, _asks(each))
    return found


def _may_inherit(container: Container, *, measured: bool) -> bool:
    pod, asks = container.pod, _asks(container)
    if container.spec.bare or (container.claim and container.claim.surely_own):
        return container.spec.bare
    # Unless it is measured, the total may have changed without our hearing of it.
    return asks == pod.millicpus or (not measured and asks >= min(pod.millicpus, _first_total(pod)))


def _first_total(pod: Pod) -> int:
    return pod.spec.total.millicpus or pod.millicpus


def needs_quota(pod: Pod) -> bool:
    """Whether only the pod's own quota keeps its containers within its total."""
    return any(map(may_exceed_share, pod.containers.values()))


def may_exceed_share(container: Container) -> bool:
    """Whether a container of a Guaranteed pod has a CPU limit above its own request."""
    claim = container.claim
    return claim is not None and (container.spec.size.bursts or claim.sizing is not Sizing.OWN)


def keep_quota(books: Books, pod: Pod) -> None:
    """Have the pod's quota put back, if it needs one that we have lifted."""
    lifted = pod.spec.total.quota and needs_quota(pod) and not books.probe.quota_of(pod.spec)
    if lifted or pod.restores_quota:
        measure_total(books, pod, [_asks(each) for each in pod.containers.values()])
    if lifted and not pod.restores_quota:
        pod.restores_quota = True
        books.touch(pod)


def inherits_unseen_limit(container: Container) -> bool:
    """Whether a new container has only a request, on a node where kubelet sends no CPU limits.

    Its memory limit is then the pod's, though its CPUs are fewer. In an ordinary pod that happens
    beside an init container with more CPUs.
    """
    pod, size = container.pod, container.spec.size
    if pod.spec.total.quota or pod.inits or not _shows_pod_memory(pod, container.spec):
        return False
    after_init = any(c.millicpus == pod.millicpus for c in pod.claims.values() if not c.container)
    return 0 < size.millicpus < pod.millicpus and not after_init


def shows_refused_total(books: Books, container: Container) -> bool:
    """Whether a new container shows the very size at which a neighbour was refused, and restarted.

    That size is a total that the pod's cgroup does not have yet, and the newcomer is a debugger.
    """
    if container.successor or has_own_memory(container):
        return False
    size, neighbours = container.spec.size, container.pod.containers.values()
    restarted = (each.spec.size for each in neighbours if each.successor and each in books.waiting)
    return any((its.millicpus, its.memory) == (size.millicpus, size.memory) for its in restarted)


def is_stuck_on_total(pod: Pod, spec: ContainerSpec) -> bool:
    """Whether a container that shows its pod's whole total is the only one to have been refused."""
    alone = pod.refused.keys() == {spec.name} and spec.name not in pod.claims
    return alone and spec.size.millicpus == pod.millicpus and _shows_pod_memory(pod, spec)


def holds_up_others(pod: Pod, name: str, lasting: Collection[str]) -> bool:
    """Whether a refused container is a sidecar, given the names of all but init containers.

    After a refused app container, kubelet would have tried the next.
    """
    return name in lasting and any(each != name and each not in pod.claims for each in lasting)


def _traits(container: Container) -> tuple[bool, int]:
    """Rank containers that all show the total. Less memory than another's must be its own."""
    return not _wants_cpus(container), container.spec.size.memory


def _wants_cpus(container: Container) -> bool:
    size = container.spec.size
    opted_out = container.pod_options.exclusive is Exclusive.NEVER
    return bool(size.whole_cpus) and not (opted_out or size.bursts)


def _asks(container: Container) -> int:
    return container.spec.size.millicpus
