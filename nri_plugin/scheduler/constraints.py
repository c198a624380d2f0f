"""kube-scheduler's rules about one node: its name, its labels and its taints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from nri_plugin.errors import suggest
from nri_plugin.manifests.field import Field

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")


class Taint(msgspec.Struct, frozen=True):
    key: str
    effect: str
    value: str = ""


CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class _Expression(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        try:
            (bound,), number = map(int, self.values), int(value or "")
        except ValueError:
            return False
        return number > bound if self.operator == "Gt" else number < bound


class Constraints:
    """Reads a pod's `nodeName`, `nodeSelector`, required node affinity and tolerations."""

    def __init__(self, spec: Field) -> None:
        self._name = spec["nodeName"].text
        self._selector = {key: value.text for key, value in spec["nodeSelector"].items()}
        terms = spec["affinity"]["nodeAffinity"][_REQUIRED]["nodeSelectorTerms"].elements()
        self._terms = [
            (_expressions(term["matchExpressions"]), _expressions(term["matchFields"]))
            for term in terms
        ]
        self._tolerations = [
            (each["key"].text, each["effect"].text, each["value"].text, each["operator"].text)
            for each in spec["tolerations"].elements()
        ]
        spreading = spec["topologySpreadConstraints"].elements()
        unjudged = {
            "pod affinity": spec["affinity"]["podAffinity"] or spec["affinity"]["podAntiAffinity"],
            "preferred node affinity": spec["affinity"]["nodeAffinity"][PREFERRED],
            "topology spread": spreading,
            "volume claims": any(v["persistentVolumeClaim"] for v in spec["volumes"].elements()),
            "resource claims": spec["resourceClaims"],
        }
        self.unjudged = [name for name, present in unjudged.items() if present]
        """What else the pod has that would steer kube-scheduler."""

    def why_not(self, name: str, labels: Mapping[str, str], taints: Sequence[Taint]) -> str:
        """Say what keeps the pod off a node, or nothing."""
        if self._name not in ("", name):
            return "its nodeName is another's"
        selected = all(labels.get(key) == value for key, value in self._selector.items())
        if not (selected and self._has_affinity(name, labels)):
            return "its node selector or affinity does not match"
        for taint in () if self._name else taints:
            if taint.effect != "PreferNoSchedule" and not self._tolerates(taint):
                return "the node is cordoned" if taint == CORDON else f"tainted {taint.key}"
        return ""

    def _has_affinity(self, name: str, labels: Mapping[str, str]) -> bool:
        return not self._terms or any(
            bool(of_labels or of_fields)
            and all(each.matches(labels) for each in of_labels)
            and all(each.matches({"metadata.name": name}) for each in of_fields)
            for of_labels, of_fields in self._terms
        )

    def _tolerates(self, taint: Taint) -> bool:
        return any(
            key in ("", taint.key)
            and effect in ("", taint.effect)
            and (operator == "Exists" or value == taint.value)
            for key, effect, value, operator in self._tolerations
        )


def _expressions(field: Field) -> list[_Expression]:
    found = []
    for each in field.elements():
        if (operator := each["operator"].text) not in _OPERATORS:
            raise each["operator"].error(f"is unknown{suggest(operator, _OPERATORS)}")
        values = tuple(value.text for value in each["values"].elements())
        found.append(_Expression(each["key"].text, operator, values))
    return found
