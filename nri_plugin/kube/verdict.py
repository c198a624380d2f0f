"""Works out what a pod should show of its exclusive CPUs: our condition and annotation. Pure."""

from __future__ import annotations

import json
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from nri_plugin.allocation.annotations import Exclusive
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.conditions import ConditionType
from nri_plugin.allocation.container_options import read_running_options
from nri_plugin.allocation.shape import ContainerShape, PodShape, Role
from nri_plugin.allocation.state import Container, Pod, StandingRefusal
from nri_plugin.allocation.workload import Qos
from nri_plugin.engine.snapshot import ContainerView
from nri_plugin.placement.request import Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine
from nri_plugin.wording import printable

MAX_MESSAGE = 4096

_REWORDING_S = 60.0
_SLOW_START_S = 20.0
_RESIZE_RETRY_S = 5.0


class State(StrEnum):
    """The reasons of the condition, other than a refusal's."""

    PINNED = "Pinned"
    STARTING = "Starting"
    RESIZE_REFUSED = "ResizeRefused"
    RESIZE_DELAYED = "ResizeDelayed"
    DEGRADED = "Degraded"
    RUNS_SHARED = "RunsShared"
    INIT_ONLY = "InitContainersOnly"
    NOT_REQUESTED = "NotRequested"
    STANDBY = "Standby"


class Verdict(NamedTuple):
    """The condition and the annotation of one pod."""

    exclusive: bool
    reason: str
    message: str
    cpus: str = ""
    """The annotation: a JSON object of cpulists by container, or nothing."""

    @property
    def headline(self) -> tuple[bool, str, str]:
        return self.exclusive, self.reason, self.cpus


class _Finding(NamedTuple):
    """How one container stands."""

    reason: str
    text: str
    cpus: CpuSet = EMPTY
    lacking: bool = False
    """It should have exclusive CPUs, and has none."""


def judge(books: Books, pod: Pod, shape: PodShape, *, expected: bool) -> Verdict | None:
    """Return what the pod should show, or None if it asks for no exclusive CPUs.

    A verdict is `expected` where it is a readiness gate or replaces another, and is then given.
    """
    lasting = [each for each in shape.containers if each.role is not Role.INIT]
    found = {each.name: finding for each in lasting if (finding := _examine(books, pod, each))}
    inits = any(_asks(books, pod, each) for each in shape.containers if each.role is Role.INIT)
    if not (found or inits or expected):
        return None
    # Only in a Guaranteed pod can a container that is still to come turn out to ask.
    apps = (each.name for each in lasting if each.role is Role.APP)
    begun = pod.spec.qos is not Qos.GUARANTEED or all(_has_run(pod, name) for name in apps)
    waiting = any(each.reason == State.STARTING for each in found.values())
    if waiting or not (found or begun):
        # Whichever container is refused, it holds up those that come after it.
        refusals = (pod.refused.get(each.name) for each in shape.containers)
        found |= {
            each.ref.container: _refused(each) for each in refusals if each and not each.resize
        }
        found = {name: each for name, each in found.items() if each.reason != State.STARTING}
        if not any(each.lacking for each in found.values()):
            return Verdict(False, State.STARTING, "its containers have not all been created yet")
    if found:
        return _summary(found)
    if inits:
        return Verdict(True, State.INIT_ONLY, "only its init containers ask for exclusive CPUs")
    why = (
        "none requests a whole number of them, with an equal limit and without opting out"
        if pod.spec.qos is Qos.GUARANTEED
        else f"the pod is {pod.spec.qos}, not Guaranteed"
    )
    return Verdict(False, State.NOT_REQUESTED, f"no container asks for exclusive CPUs: {why}")


def standing_by(shown: Verdict | None) -> Verdict:
    """Return the verdict of a standby, which takes no ready pod out of service."""
    message = "nri-cpuset stands by: kubelet's static policy chooses the CPUs on this node"
    return Verdict(bool(shown and shown.exclusive), State.STANDBY, message)


def patience(shown: Verdict | None, wanted: Verdict) -> float:
    """Return for how many seconds `wanted` has to hold before it is worth a write.

    A restart of the daemon forgets refusals until kubelet repeats them, and a refusal's figures
    change with every other pod that comes or goes.
    """
    if shown and shown.headline == wanted.headline:
        return _REWORDING_S
    if wanted.reason == State.STARTING:
        return 0 if shown and shown.exclusive else _SLOW_START_S
    resizing = shown and shown.reason in (State.RESIZE_REFUSED, State.RESIZE_DELAYED)
    return _RESIZE_RETRY_S if shown and resizing and shown.cpus == wanted.cpus else 0


def placed(machine: Machine, cpus: CpuSet) -> str:
    nodes = machine.nodes_of(cpus)
    return f"CPUs {cpus} on NUMA node{'s' * (len(nodes) > 1)} {nodes}"


def joined(parts: Iterable[str], limit: int) -> str:
    """Return one line of at most `limit` characters."""
    text = printable(". ".join(parts)[: limit + 1])
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def _summary(found: dict[str, _Finding]) -> Verdict:
    worst_first = sorted(
        found, key=lambda n: (not found[n].lacking, found[n].reason == State.PINNED)
    )
    worst = found[worst_first[0]]
    cpus = {name: str(each.cpus) for name, each in found.items() if each.cpus}
    # A container that runs shared and cannot be resized to whole CPUs is not lacking any.
    has_some = any(each.cpus or each.reason == State.PINNED for each in found.values())
    return Verdict(
        has_some and not worst.lacking,
        str(worst.reason),
        joined((f"{name}: {found[name].text}" for name in worst_first), MAX_MESSAGE),
        json.dumps(cpus, separators=(",", ":")) if cpus else "",
    )


def _examine(books: Books, pod: Pod, shape: ContainerShape) -> _Finding | None:
    """Return how a long-running container stands, or None if it asks for no exclusive CPUs."""
    if container := pod.containers.get(shape.name):
        return _examine_running(books, container, shape)
    claim, refusal = pod.claims.get(shape.name), pod.refused.get(shape.name)
    had_cpus = bool(claim and not claim.unused and (claim.grant.cpus or claim.broken))
    if not (had_cpus or _asks(books, pod, shape)):
        return None
    if refusal:
        return _refused(refusal)
    if not (claim and had_cpus):
        return _Finding(State.STARTING, "")
    if claim.broken:
        return _Finding(State.PINNED, "has stopped")
    # Its successor gets the same CPUs, so a crash loop costs no writes.
    return _Finding(
        State.PINNED, placed(books.rules.machine, claim.grant.active), claim.grant.active
    )


def _examine_running(books: Books, container: Container, shape: ContainerShape) -> _Finding | None:
    view, pod = ContainerView.of(books, container), container.pod
    cpus, types = view.grant.active, {each.type for each in view.conditions}
    unserved = ConditionType.WRONG_SIZE in types
    if not (cpus or unserved or _asks(books, pod, shape)):
        return None
    # The shape has the size that is asked for, which need not be in force yet.
    lacking = not cpus and (unserved or bool(container.spec.size.whole_cpus))
    lacking = lacking or ConditionType.NO_SHARED_POOL in types
    refusal = pod.refused.get(shape.name)
    if not (cpus or lacking or refusal):
        return None
    texts = [placed(books.rules.machine, cpus) if cpus else "runs in the shared pool"]
    texts += [each.message for each in view.conditions]
    reason = State.DEGRADED if view.conditions else State.PINNED
    if refusal:
        delayed = refusal.obstacle.reason is Reason.NOTICE
        reason = State.RESIZE_DELAYED if delayed else State.RESIZE_REFUSED
        texts.append(f"its resize is {'delayed' if delayed else 'refused'} {_why(refusal)}")
    return _Finding(State.RUNS_SHARED if lacking else reason, "; ".join(texts), cpus, lacking)


def _refused(refusal: StandingRefusal) -> _Finding:
    return _Finding(refusal.obstacle.reason, f"refused {_why(refusal)}", lacking=True)


def _why(refusal: StandingRefusal) -> str:
    reason, problem, advice = refusal.obstacle
    return f"({reason}): {problem}" + (f"; {advice}" if advice else "")


def _asks(books: Books, pod: Pod, shape: ContainerShape) -> bool:
    """Whether the pod's spec asks for exclusive CPUs for this container.

    Whether an inherited size earns any shows only when the container is created or refused.
    """
    spec = pod.spec
    if shape.inherits and shape.name not in pod.refused:
        return False
    whole = spec.qos is Qos.GUARANTEED and bool(shape.size.whole_cpus) and not shape.size.bursts
    if not (whole or shape.name in pod.refused):
        return False
    options, _ = read_running_options(spec.annotations, shape.name, books.rules, spec.namespace)
    if options.exclusive is Exclusive.IF_WHOLE:
        return whole
    return options.exclusive is Exclusive.REQUIRED


def _has_run(pod: Pod, name: str) -> bool:
    claim = pod.claims.get(name)
    return name in pod.containers or bool(claim and not claim.unused)
