"""`nri-cpuset plan`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from nri_plugin.allocation.annotation_index import is_ours
from nri_plugin.cli.asking import Answer, find_run_dir
from nri_plugin.cli.options import (
    config_option,
    context_option,
    echo_json,
    echo_warning,
    json_option,
    kubeconfig_option,
)
from nri_plugin.control.client import ask
from nri_plugin.errors import UserError
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.manifests.reader import read_pods
from nri_plugin.manifests.shape import shape_of, total_of
from nri_plugin.placement.resources import HUGEPAGES

MAX_CONTAINERS = 2000


@click.command()
@click.argument(
    "manifests", nargs=-1, required=True, metavar="MANIFEST...", type=click.Path(allow_dash=True)
)
@config_option
@click.option("--cluster", is_flag=True, help="Plan on all nodes, through the API server.")
@kubeconfig_option
@context_option
@json_option
def plan(
    manifests: tuple[str, ...],
    config_path: Path | None,
    cluster: bool,
    kubeconfig: Path | None,
    context: str,
    as_json: bool,
) -> None:
    """Show what these pods would get if they started on this node now, in this order.

    With `--cluster`, show on which nodes they would go, and how many more replicas fit. That runs
    wherever kubectl does. Nothing is changed or set aside. `-` is standard input.

    \b
    Example:
      kubectl kustomize base | sudo nri-cpuset plan -
    """
    if cluster and config_path:
        raise click.UsageError("--config is one node's, and has no part in --cluster")
    if (kubeconfig or context) and not cluster:
        raise click.UsageError("--kubeconfig and --context need --cluster")
    latest = {pod.key: pod for pod in read_pods(manifests, echo_warning)}
    pods = [pod for pod in latest.values() if not pod.deleted]
    if (count := sum(len(pod.containers) for pod in pods)) > MAX_CONTAINERS:
        raise UserError(
            f"these pods have {count} containers; a plan takes {MAX_CONTAINERS} at most"
        )
    if cluster:
        answer = _plan_cluster(pods, kubeconfig, context)
    else:
        answer = ask(find_run_dir(config_path), "plan", pods=list(map(described, pods)))
        answer["notes"] = list(_notes(pods, set(answer.pop("running"))))
    if as_json:
        echo_json(answer)
    else:
        from nri_plugin.cli.drawing.plan import draw, draw_cluster

        (draw_cluster if cluster else draw)(answer)


def _plan_cluster(pods: Sequence[PodManifest], kubeconfig: Path | None, context: str) -> Answer:
    from nri_plugin.scheduler.access import user_login
    from nri_plugin.scheduler.reports import plan_report
    from nri_plugin.scheduler.survey import survey

    answer = plan_report(survey(user_login(kubeconfig, context)).sites, pods)
    firsts = {each["first_pod"]: each["not_considered"] for each in answer["workloads"]}
    notes = list(_notes([pod for pod in pods if pod.key in firsts], set()))
    notes += [
        f"{key} has {' and '.join(more)}, which kube-scheduler will weigh and this plan does not"
        for key, more in firsts.items()
        if more
    ]
    return answer | {"notes": notes}


def described(pod: PodManifest) -> object:
    """Describe a pod to the daemon: the parts of a `PodSpec` that a plan needs, and its shape."""
    spec = {
        "uid": "",
        "namespace": pod.namespace,
        "name": pod.name,
        "qos": pod.qos,
        "annotations": {key: text for key, text in pod.annotations.items() if is_ours(key)},
        "total": total_of(pod),
    }
    return spec, shape_of(pod)


def _notes(pods: Sequence[PodManifest], running: set[str]) -> Iterator[str]:
    for pod in pods:
        if pod.key in running:
            yield f"{pod.key} is on this node already; this plans another beside it, not a resize"
        if devices := [name for name in pod.need.scalars if not name.startswith(HUGEPAGES)]:
            yield (
                f"{pod.key} asks for {', '.join(devices)}, which kubelet picks only when the pod "
                "starts; its CPUs will follow them, and may differ from these"
            )
