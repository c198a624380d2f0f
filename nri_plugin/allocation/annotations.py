"""What a pod's `nri-cpuset/` annotations ask for one of its containers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from nri_plugin.allocation.rules import Rules
from nri_plugin.errors import suggest
from nri_plugin.parsing import parse_boolean, parse_choice, parse_duration
from nri_plugin.placement.conflicts import conflict
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy
from nri_plugin.placement.request import Reason, Refusal

PREFIX = "nri-cpuset/"
MAX_LENGTH = 1024
MAX_DELAY_S = 60
MAX_NEAR = 16

PROTECTIVE = frozenset({CpuOption.FULL_CORES, CpuOption.STRICT_RESERVATION})
"""Node options that shield other containers, so no pod may switch them off."""


class Exclusive(StrEnum):
    IF_WHOLE = "true"
    NEVER = "false"
    REQUIRED = "required"


@dataclass(frozen=True, slots=True)
class PodOptions:
    policy: Policy
    exclusive: Exclusive = Exclusive.IF_WHOLE
    near: tuple[str, ...] = ()
    notice_s: float | None = None
    """None without the annotation. With it, even at 0, the container gets its directory."""


def read_pod_options(annotations: Mapping[str, str], container: str, rules: Rules) -> PodOptions:
    """Raises a Refusal for a bad annotation, unless it is meant for another container."""
    pod_options = PodOptions(rules.policy)
    if not annotations:
        return pod_options
    for name, (key, value) in _addressed_to(container, annotations).items():
        try:
            if name not in NAMES:
                raise ValueError(f"there is no such annotation{suggest(name, NAMES)}")
            if len(value) > MAX_LENGTH:
                raise ValueError(f"the value is longer than {MAX_LENGTH} characters")
            pod_options = _READERS[name](pod_options, value.strip())
        except ValueError as error:
            raise Refusal(Reason.ANNOTATION, f"{key[:128]!r}: {error}") from None
    if pod_options.policy != rules.policy and (why := conflict(pod_options.policy, rules.machine)):
        raise Refusal(Reason.ANNOTATION, f"with this node's settings, {why}")
    return pod_options


def near_names(annotations: Mapping[str, str]) -> list[str]:
    """What any container of the pod wants to be near, for looking up in advance."""
    return [
        name
        for key, value in annotations.items()
        if split_key(key)[0] == "near"
        for name in _items(value[:MAX_LENGTH])
    ][:MAX_NEAR]


def is_ours(key: str) -> bool:
    return key.lower().startswith(PREFIX)


def split_key(key: str) -> tuple[str, str]:
    """Its name, and the container that it is for, if only one."""
    name, _, container = key[len(PREFIX) :].lower().partition(".")
    return name, container


def _addressed_to(container: str, annotations: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    chosen: dict[str, tuple[str, str]] = {}
    for key, value in sorted(annotations.items()):
        name, target = split_key(key)
        if target == container or (not target and name not in chosen):
            chosen[name] = key, value
    return chosen


def _items(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def _exclusive(pod_options: PodOptions, value: str) -> PodOptions:
    return replace(pod_options, exclusive=parse_choice(value, Exclusive))


def _topology_policy(pod_options: PodOptions, value: str) -> PodOptions:
    return replace(
        pod_options,
        policy=replace(pod_options.policy, topology=parse_choice(value, TopologyPolicy)),
    )


def _cpu_options(pod_options: PodOptions, value: str) -> PodOptions:
    imposed = pod_options.policy.options & PROTECTIVE
    options = set(imposed)
    for item in _items(value):
        name, _, switch = item.partition("=")
        option = parse_choice(name, CpuOption, "option")
        if parse_boolean(switch.strip() or "true"):
            options.add(option)
        elif option in imposed:
            raise ValueError(f"this node's {option} protects other pods and stays on")
        else:
            options.discard(option)
    if CpuOption.STRICT_RESERVATION in options - imposed:
        raise ValueError(f"{CpuOption.STRICT_RESERVATION} can be set only for the whole node")
    return replace(pod_options, policy=replace(pod_options.policy, options=frozenset(options)))


def _near(pod_options: PodOptions, value: str) -> PodOptions:
    if not (names := _items(value)):
        raise ValueError("name a network interface or a PCI address")
    if len(names) > MAX_NEAR:
        raise ValueError(f"it names more than {MAX_NEAR} devices")
    return replace(pod_options, near=tuple(names))


def _scale_down_delay(pod_options: PodOptions, value: str) -> PodOptions:
    delay = parse_duration(value, "5s", bare_seconds=True)
    if delay > MAX_DELAY_S:
        raise ValueError(f"{value[:64]!r} is longer than the limit of {MAX_DELAY_S}s")
    return replace(pod_options, notice_s=delay)


_READERS: dict[str, Callable[[PodOptions, str], PodOptions]] = {
    "exclusive": _exclusive,
    "topology-policy": _topology_policy,
    "cpu-options": _cpu_options,
    "near": _near,
    "scale-down-delay": _scale_down_delay,
}
NAMES = tuple(_READERS)
