"""What a pod's `nri-cpuset/` annotations ask for one of its containers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from itertools import compress, islice, product

from nri_plugin.allocation.rules import Rules
from nri_plugin.errors import suggest
from nri_plugin.parsing import parse_boolean, parse_choice, parse_duration
from nri_plugin.placement.conflicts import conflict
from nri_plugin.placement.policy import CpuOption, Policy, Scope, TopologyPolicy
from nri_plugin.placement.request import Reason, Refusal

PREFIX = "nri-cpuset/"
MAX_KEYS = 100
MAX_MISSPELT = 8
MAX_TOTAL = 8192
"""Characters in all of a pod's keys and values. Text that is not ASCII counts four times."""
MAX_LENGTH = 1024
MAX_DELAY_S = 60
MAX_NEAR = 16
MAX_LATENCY_US = 1_000_000

OF_HOST = ("quiet", "own-interrupts", "load-balancing", "max-wakeup-latency", "governor")
"""The annotations that change the host's settings. No namespace may use them by default."""

PROTECTIVE = frozenset({CpuOption.FULL_CORES, CpuOption.STRICT_RESERVATION})
"""Node options that shield other containers, so no pod may switch them off."""

_OURS = re.compile(re.escape(PREFIX), re.IGNORECASE | re.ASCII)
_TOO_LONG = " " * (MAX_LENGTH + 1)
"""Stands for every value that is over the limit, so that none of them is kept."""
_OF_POLICY = ("topology-policy", "cpu-options")
"""The annotations that can be in conflict. Of two that are, the later one yields."""

Selector = Callable[[re.Pattern[str]], Iterable[tuple[str, str]]]
"""Yields the keys and values of the annotations whose keys match."""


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


class _Indexed(Mapping[str, str]):
    """A pod's annotations of ours, within the limits, under their keys in lower case."""

    __slots__ = ("_values", "excess", "misspelt", "near_keys")

    def __init__(self, annotations: Mapping[str, str], excess: str = "") -> None:
        self.excess = excess
        """Which limit the pod is over, if any. Only some of its annotations are here then."""
        self.misspelt: dict[str, tuple[str, ...]] = {}
        """Keys with unknown names, by the container that they are for, or "" for all."""
        self._values: dict[str, str] = {}
        for written in sorted(annotations):
            name, container = split_key(written)
            key = _key(name, container)
            self._values[key] = annotations[written] if name in NAMES else ""
            if name not in NAMES:
                self.misspelt[container] = (*self.misspelt.get(container, ()), key)
        self.near_keys = [key for key in self._values if split_key(key)[0] == "near"][:MAX_NEAR]

    def __getitem__(self, key: str) -> str:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return bool(self._values or self.excess)

    def keys_for(self, name: str, container: str) -> list[str]:
        """Return the keys of this name that apply to `container`, the one that wins first."""
        return [key for key in (_key(name, container), _key(name, "")) if key in self._values]

    def misspelt_for(self, container: str) -> tuple[str, ...]:
        return self.misspelt.get("", ()) + self.misspelt.get(container, ())


def ours(annotations: Mapping[str, str]) -> Mapping[str, str]:
    """Pick our annotations out of all of a pod's, and index them for the functions below.

    The result is small whatever the input. For a pod over a limit it has, for the sake of
    containers that already run, the annotations with known names if those alone are within the
    limits, and else those for the whole pod. The order of the input never matters.
    """
    return _indexed(annotations)


def _indexed(annotations: Mapping[str, str]) -> _Indexed:
    if isinstance(annotations, _Indexed):
        return annotations
    return ours_among(lambda keys: ((k, annotations[k]) for k in filter(keys.match, annotations)))


def ours_among(select: Selector) -> _Indexed:
    """Do as `ours` does, for annotations that are too costly to decode all."""
    kept = _some(select(_OURS))
    if excess := _excess(kept):
        kept = _some(select(_KNOWN))
        if _excess(kept):
            kept = _some(select(_FOR_WHOLE_POD))
        if _excess(kept):
            kept = {key: value for key, value in kept.items() if value.isascii()}
    return _Indexed(kept, excess) if kept or excess else _NONE


def _some(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Copy annotations, but no more of them than it takes to see that they are too many."""
    some = islice(pairs, MAX_KEYS + 1)
    return {key: value if len(value) <= MAX_LENGTH else _TOO_LONG for key, value in some}


def _excess(annotations: Mapping[str, str]) -> str:
    if len(annotations) > MAX_KEYS:
        return f"the pod has more than {MAX_KEYS} {PREFIX} annotations"
    texts = (text for pair in annotations.items() for text in pair if text is not _TOO_LONG)
    if sum(len(text) * (1 if text.isascii() else 4) for text in texts) > MAX_TOTAL:
        return f"the pod's {PREFIX} annotations have more than {MAX_TOTAL} characters in all"
    if len(misspelt := [key for key in annotations if not _KNOWN.match(key)]) > MAX_MISSPELT:
        example = min(misspelt)[:128]
        return f"the pod has more than {MAX_MISSPELT} unknown annotations, such as {example!r}"
    return ""


def read_pod_options(
    annotations: Mapping[str, str], container: str, rules: Rules, *, namespace: str = ""
) -> PodOptions:
    """Read the options of a container that is to be admitted.

    Raises a Refusal for an annotation that is bad or not allowed, unless it is meant for another
    container.
    """
    pod_options, found = PodOptions(rules.policy), _indexed(annotations)
    if not found:
        return pod_options
    if found.excess:
        raise Refusal(Reason.ANNOTATION, found.excess)
    if found.near_keys and rules.policy.scope is Scope.POD:
        _require_allowed(found.near_keys[0], namespace, rules)  # Each of them steers the whole pod.
    winners = (key for name in NAMES for key in found.keys_for(name, container)[:1])
    for key in (*found.misspelt_for(container), *winners):
        _require_allowed(key, namespace, rules)
        try:
            pod_options = _applied(pod_options, key, found[key])
        except ValueError as error:
            raise Refusal(Reason.ANNOTATION, f"{key[:128]!r}: {error}") from None
    if why := _conflict(pod_options, rules):
        raise Refusal(Reason.ANNOTATION, why)
    return pod_options


def read_running_options(
    annotations: Mapping[str, str], container: str, rules: Rules, namespace: str
) -> tuple[PodOptions, tuple[str, ...]]:
    """Read the options of a container that already runs, and so cannot be refused.

    An annotation that is bad or in conflict yields, with a sentence that says so, and the others
    hold. They hold in any `namespace`, since `allowAnnotations` never moves a running container.
    Those that change the host are the exception: the container may have started without us.
    """
    defaults, found = PodOptions(rules.policy), _indexed(annotations)
    if not found:
        return defaults, ()
    yielded = [f"some annotations are ignored: {found.excess}"] if found.excess else []

    def ignore(key: str, why: object) -> None:
        yielded.append(f"{key[:128]!r} is ignored: {why}")

    def sound(keys: Iterable[str]) -> list[str]:
        """Keep the keys that have no mistake, and report the others that would have won."""
        kept: list[str] = []
        for key in keys:
            name, _ = split_key(key)
            try:
                if name in OF_HOST and not is_allowed(name, namespace, rules):
                    raise ValueError(f"allowAnnotations.{name} does not have its namespace")
                _applied(defaults, key, found[key])
                kept.append(key)
            except ValueError as error:
                if not kept:
                    ignore(key, error)
        return kept

    def options_without(skipped: Mapping[str, int]) -> PodOptions:
        pod_options = defaults
        for name, keys in candidates.items():
            for key in keys[skipped.get(name, 0) :][:1]:
                pod_options = _applied(pod_options, key, found[key])
        return pod_options

    sound(found.misspelt_for(container))
    candidates = {name: sound(found.keys_for(name, container)) for name in NAMES}
    pod_options = options_without({})
    if why := _conflict(pod_options, rules):
        # The fewest yield. The last way leaves the node's own policy, which is in no conflict.
        ways = sorted(product(*(range(len(candidates[name]) + 1) for name in _OF_POLICY)), key=sum)
        skips = (dict(zip(_OF_POLICY, way, strict=True)) for way in ways)
        skipped = next(each for each in skips if not _conflict(options_without(each), rules))
        pod_options = options_without(skipped)
        for name, count in skipped.items():
            for key in candidates[name][:count]:
                ignore(key, why)
    return pod_options, tuple(yielded)


def near_names(annotations: Mapping[str, str], container: str | None = None) -> list[str]:
    """List what one container, or else any, wants to be near, for looking up in advance."""
    found = _indexed(annotations)
    keys = found.near_keys if container is None else found.keys_for("near", container)[:1]
    return list(islice((name for key in keys for name in _items(found[key])), MAX_NEAR))


def opts_any_out(annotations: Mapping[str, str]) -> bool:
    """Whether some container of the pod has `exclusive: "false"` to itself."""
    pairs = ((split_key(key), value) for key, value in _indexed(annotations).items())
    values = (value for (name, container), value in pairs if name == "exclusive" and container)
    return any(value.strip().lower() == Exclusive.NEVER for value in values)


def is_ours(key: str) -> bool:
    return bool(_OURS.match(key))


def split_key(key: str) -> tuple[str, str]:
    """Split a key into the annotation's name and its container, which is empty for all."""
    name, _, container = key[len(PREFIX) :].lower().partition(".")
    return name, container


def _key(name: str, container: str) -> str:
    return f"{PREFIX}{name}.{container}" if container else f"{PREFIX}{name}"


def is_allowed(name: str, namespace: str, rules: Rules) -> bool:
    patterns = rules.allowed_annotations.get(name, () if name in OF_HOST else ("*",))
    return namespace in patterns or any(
        fnmatchcase(namespace, pattern) for pattern in patterns if "*" in pattern
    )


def _require_allowed(key: str, namespace: str, rules: Rules) -> None:
    name, _ = split_key(key)
    if not is_allowed(name, namespace, rules):
        raise Refusal(
            Reason.ANNOTATION,
            f"{key[:128]!r} is not allowed in the namespace {namespace[:64]!r}",
            f"remove it, or add the namespace to allowAnnotations.{name} in this node's config",
        )


def _applied(pod_options: PodOptions, key: str, value: str) -> PodOptions:
    """Return the options as one annotation changes them. Raises ValueError."""
    name, _ = split_key(key)
    if name not in NAMES:
        raise ValueError(f"there is no such annotation{suggest(name, NAMES)}")
    if len(value) > MAX_LENGTH:
        raise ValueError(f"the value is longer than {MAX_LENGTH} characters")
    return _READERS[name](pod_options, value.strip())


def _conflict(pod_options: PodOptions, rules: Rules) -> str:
    why = pod_options.policy != rules.policy and conflict(pod_options.policy, rules.machine)
    return f"with this node's settings, {why}" if why else ""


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
_KNOWN = re.compile(rf"{_OURS.pattern}(?:{'|'.join(NAMES)})(?:\.|\Z)", _OURS.flags)
_FOR_WHOLE_POD = re.compile(rf"{re.escape(PREFIX)}(?:{'|'.join(NAMES)})\Z", re.ASCII)
_NONE = _Indexed({})
