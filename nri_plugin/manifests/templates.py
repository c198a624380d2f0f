"""Finding the pod templates of a workload, and how many pods each one makes at once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nri_plugin.manifests.field import Field

BUILT_IN = {
    kind.casefold(): kind
    for kind in (
        "Pod Deployment ReplicaSet ReplicationController StatefulSet DaemonSet Job CronJob".split()
    )
}

# What custom resources call the numbers that multiply the templates below them.
_MULTIPLIERS = ("replicas", "count", "parallelism", "numOfHosts")
_ITEM_NAMES = ("name", "groupName")
_FILLER = re.compile("template|spec|pod|group|replica")
_LABEL = re.compile("[a-z0-9][a-z0-9-]{0,62}", re.IGNORECASE)


class Template(NamedTuple):
    metadata: Field
    spec: Field
    pods: int
    role: str = ""
    """What the workload calls these pods, such as `worker`."""


def built_in_template(workload: Field, kind: str) -> Template:
    """Return the template of one of Kubernetes' own kinds. A Pod is its own template."""
    spec = workload["spec"]
    if kind == "pod":
        template, pods = workload, 1
    elif kind in ("job", "cronjob"):
        job = spec["jobTemplate"]["spec"] if kind == "cronjob" else spec
        parallelism = 0 if spec["suspend"].flag else job["parallelism"].count(1)
        template, pods = job["template"], min(parallelism, job["completions"].count(parallelism))
    else:
        template, pods = spec["template"], 1 if kind == "daemonset" else spec["replicas"].count(1)
    return Template(template["metadata"], template["spec"], pods)


def custom_templates(workload: Field) -> list[Template]:
    """Return the templates at any depth of a custom resource's spec, each with its own role."""
    found = list(_search(workload["spec"], "", 1, ""))
    if len(found) == 1:
        return [found[0]._replace(role="")]
    if len({template.role for template in found}) == len(found):
        return found
    return [each._replace(role=f"{each.role}{number}") for number, each in enumerate(found)]


def _search(field: Field, key: str, pods: int, role: str) -> Iterator[Template]:
    """Yield the templates in `field`, which lies under `key` and is repeated `pods` times."""
    value = field.value
    if isinstance(value, list):
        for item in field.elements():
            if isinstance(item.value, dict):
                yield from _search(item, key, pods, _item_name(item.value) or role)
    elif not isinstance(value, dict):
        return
    elif ("template" in key or key.endswith("podspec")) and _is_pod_spec(value.get("spec")):
        yield Template(field.member("metadata"), field.member("spec"), pods, role)
    elif key.endswith("podspec") and _is_pod_spec(value):
        yield Template(field.member("metadata"), field, pods, role)
    else:
        pods *= _multiplier(value)
        for name, member in value.items():
            if isinstance(member, dict | list):
                folded = name[:63].casefold()
                own = _FILLER.sub("", folded)
                yield from _search(
                    field.member(name),
                    folded,
                    pods * _workers(value) if name == "workerTemplate" else pods,
                    own if _LABEL.fullmatch(own) else role,
                )


def _is_pod_spec(value: object) -> bool:
    """Tell a pod's spec from a policy's pattern for one, whose names are such as `*`."""
    containers = value.get("containers") if isinstance(value, dict) else None
    return (
        isinstance(containers, list)
        and bool(containers)
        and all(
            isinstance(each, dict) and _LABEL.fullmatch(str(each.get("name") or "app"))
            for each in containers
        )
    )


def _multiplier(mapping: dict[str, Any]) -> int:
    if mapping.get("suspend") is True:
        return 0
    pods = 1
    for name in _MULTIPLIERS:
        pods *= _number(mapping.get(name), 1)
    return min(pods, _number(mapping.get("completions"), pods))


def _workers(group: dict[str, Any]) -> int:
    """Count the workers in a LeaderWorkerSet's group, whose `size` includes its leader."""
    if "size" not in group and not group.get("leaderTemplate"):
        return 1
    return max(_number(group.get("size"), 1) - bool(group.get("leaderTemplate")), 0)


def _number(value: object, default: int) -> int:
    """Read a count. In a kind that we do not know, a value that is none means something else."""
    match = isinstance(value, int | str) and re.fullmatch(r"([0-9]{1,10})(\.0)?", str(value))
    return int(match[1]) if match else default


def _item_name(item: dict[str, Any]) -> str:
    names = (item.get(key) for key in _ITEM_NAMES)
    return next((name for name in names if isinstance(name, str) and _LABEL.fullmatch(name)), "")
