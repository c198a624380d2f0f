"""The `nri-cpuset/` annotations: their names, and what each value means."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import compress

from nri_plugin.errors import suggest
from nri_plugin.parsing import parse_boolean, parse_choice, parse_duration
from nri_plugin.placement.policy import CpuOption, Policy, TopologyPolicy

PREFIX = "nri-cpuset/"
MAX_LENGTH = 1024
MAX_DELAY_S = 60
MAX_NEAR = 16
MAX_LATENCY_US = 1_000_000

OF_HOST = ("quiet", "own-interrupts", "load-balancing", "max-wakeup-latency", "governor")
"""The annotations that change the host's settings. No namespace may use them by default."""

PROTECTIVE = frozenset({CpuOption.FULL_CORES, CpuOption.STRICT_RESERVATION})
"""Node options that shield other containers, so no pod may switch them off."""


class Exclusive(StrEnum):
    IF_WHOLE = "true"
    NEVER = "false"
    REQUIRED = "required"


@dataclass(frozen=True, slots=True)
class PodOptions:
    """The node's policy as one container's annotations change it, and their other wishes."""

    policy: Policy
    exclusive: Exclusive = Exclusive.IF_WHOLE
    near: tuple[str, ...] = ()
    notice_s: float | None = None
    """None without the annotation. With it, even at 0, the container gets its directory."""
    retain: bool = True
    quiet: bool = False
    own_interrupts: bool = False
    load_balancing: bool = True
    max_wakeup_us: int | None = None
    governor: str = ""

    @property
    def of_host(self) -> list[str]:
        """The names of its annotations that ask for a change to the host."""
        asked = (
            self.quiet,
            self.own_interrupts,
            not self.load_balancing,
            self.max_wakeup_us is not None,
            self.governor,
        )
        return list(compress(OF_HOST, asked))


def split_key(key: str) -> tuple[str, str]:
    """Split a key into the annotation's name and its container, which is empty for all."""
    name, _, container = key[len(PREFIX) :].lower().partition(".")
    return name, container


def applied(pod_options: PodOptions, key: str, value: str) -> PodOptions:
    """Return the options as one annotation changes them. Raises ValueError."""
    name, _ = split_key(key)
    if name not in NAMES:
        raise ValueError(f"there is no such annotation{suggest(name, NAMES)}")
    if len(value) > MAX_LENGTH:
        raise ValueError(f"the value is longer than {MAX_LENGTH} characters")
    return _READERS[name](pod_options, value.strip())


def listed(value: str) -> list[str]:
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
    for item in listed(value):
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
    if not (names := listed(value)):
        raise ValueError("name a network interface or a PCI address")
    if len(names) > MAX_NEAR:
        raise ValueError(f"it names more than {MAX_NEAR} devices")
    return replace(pod_options, near=tuple(names))


def _scale_down_delay(pod_options: PodOptions, value: str) -> PodOptions:
    delay = parse_duration(value, "5s", bare_seconds=True)
    if delay > MAX_DELAY_S:
        raise ValueError(f"{value[:64]!r} is longer than the limit of {MAX_DELAY_S}s")
    return replace(pod_options, notice_s=delay)


def _max_wakeup_latency(pod_options: PodOptions, value: str) -> PodOptions:
    seconds = 0 if value == "0" else parse_duration(value, "10us, 1ms or 0")
    if (microseconds := int(round(seconds * 1e6, 3))) > MAX_LATENCY_US:
        raise ValueError(f"{value[:64]!r} is longer than the limit of 1s")
    return replace(pod_options, max_wakeup_us=microseconds)


def _governor(pod_options: PodOptions, value: str) -> PodOptions:
    if not re.fullmatch(r"[a-z0-9_-]{1,15}", value.lower()):
        raise ValueError(f"{value[:64]!r} is not the name of a governor, such as performance")
    return replace(pod_options, governor=value.lower())


_READERS: dict[str, Callable[[PodOptions, str], PodOptions]] = {
    "exclusive": _exclusive,
    "topology-policy": _topology_policy,
    "cpu-options": _cpu_options,
    "near": _near,
    "scale-down-delay": _scale_down_delay,
    "retain": lambda options, value: replace(options, retain=parse_boolean(value)),
    "quiet": lambda options, value: replace(options, quiet=parse_boolean(value)),
    "own-interrupts": lambda options, value: replace(options, own_interrupts=parse_boolean(value)),
    "load-balancing": lambda options, value: replace(options, load_balancing=parse_boolean(value)),
    "max-wakeup-latency": _max_wakeup_latency,
    "governor": _governor,
}
NAMES = tuple(_READERS)
