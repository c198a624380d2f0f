"""One container's options: which of its pod's annotations win, and which are not allowed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import product

from nri_plugin.allocation.annotation_index import Indexed, ours
from nri_plugin.allocation.annotations import (
    NAMES,
    OF_HOST,
    PodOptions,
    applied,
    split_key,
)
from nri_plugin.allocation.rules import Rules
from nri_plugin.placement.conflicts import conflict
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Reason, Refusal

_OF_POLICY = ("topology-policy", "cpu-options")
"""The annotations that can be in conflict. Of two that are, the later one yields."""

_Candidates = dict[str, list[str]]
"""By annotation, the keys that apply to a container, the one that wins first."""


def read_pod_options(
    annotations: Mapping[str, str], container: str, rules: Rules, *, namespace: str = ""
) -> PodOptions:
    """Read the options of a container that is to be admitted.

    Raises a Refusal for an annotation that is bad or not allowed, unless it is meant for another
    container.
    """
    pod_options, found = PodOptions(rules.policy), ours(annotations)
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
            pod_options = applied(pod_options, key, found[key])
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
    defaults, found = PodOptions(rules.policy), ours(annotations)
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
                applied(defaults, key, found[key])
                kept.append(key)
            except ValueError as error:
                if not kept:
                    ignore(key, error)
        return kept

    sound(found.misspelt_for(container))
    candidates = {name: sound(found.keys_for(name, container)) for name in NAMES}
    pod_options = _from_winners(candidates, found, rules)
    if why := _conflict(pod_options, rules):
        left = _without_conflict(candidates, found, rules)
        pod_options = _from_winners(left, found, rules)
        for name in _OF_POLICY:
            for key in candidates[name]:
                if key not in left[name]:
                    ignore(key, why)
    return pod_options, tuple(yielded)


def _from_winners(candidates: _Candidates, found: Indexed, rules: Rules) -> PodOptions:
    pod_options = PodOptions(rules.policy)
    for winner, *_ in filter(None, candidates.values()):
        pod_options = applied(pod_options, winner, found[winner])
    return pod_options


def _without_conflict(candidates: _Candidates, found: Indexed, rules: Rules) -> _Candidates:
    """Drop the fewest keys that end the conflict. The node's own policy is in none."""
    counts = product(*(range(len(candidates[name]) + 1) for name in _OF_POLICY))
    ways = (
        candidates | {name: candidates[name][n:] for name, n in zip(_OF_POLICY, way, strict=True)}
        for way in sorted(counts, key=sum)
    )
    return next(way for way in ways if not _conflict(_from_winners(way, found, rules), rules))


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


def _conflict(pod_options: PodOptions, rules: Rules) -> str:
    why = pod_options.policy != rules.policy and conflict(pod_options.policy, rules.machine)
    return f"with this node's settings, {why}" if why else ""
