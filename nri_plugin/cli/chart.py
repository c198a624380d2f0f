"""`nri-cpuset chart`. Each command imports what it needs, since `supervise` has to stay small."""

from __future__ import annotations

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from nri_plugin.chart.readiness import READY, write_readiness
from nri_plugin.errors import UserError
from nri_plugin.host.lock import try_lock
from nri_plugin.monitoring.journal import log_to_journal

_PATH = click.Path(path_type=Path)

configs_option = click.option(
    "--configs",
    "directory",
    type=_PATH,
    default="/etc/nri-cpuset-configs",
    show_default=True,
    help="Where the ConfigMap is mounted.",
)
fixed_option = click.option(
    "--fixed",
    type=json.loads,
    required=True,
    envvar="NRI_CPUSET_FIXED_KEYS",
    metavar="JSON",
    help="The config keys that are the same for the pod's whole life.",
)
readiness_option = click.option(
    "--readiness",
    type=_PATH,
    required=True,
    envvar="NRI_CPUSET_READINESS",
    help="The probe's file. The node's config is written beside it.",
)
force_option = click.option("--force", is_flag=True, help="Go on despite exclusive containers.")


@click.group()
def chart() -> None:
    """What the Helm chart's containers run. These are not for use by hand.

    \b
    Example:
      nri-cpuset chart supervise
    """


@chart.command()
@configs_option
@fixed_option
@readiness_option
@click.option(
    "--hold",
    type=_PATH,
    default="/host/var/lib/nri-cpuset",
    show_default=True,
    help="The config's stateDir, which is locked against give-back.",
)
def supervise(directory: Path, fixed: dict[str, Any], readiness: Path, hold: Path) -> None:
    """Keep the daemon running."""
    from nri_plugin.chart.supervise import Supervisor

    if not try_lock(hold, shared=True):
        raise UserError("the chart is being removed from this node")
    ours = [sys.executable, "-P", "-m", "nri_plugin", "chart"]
    keys = f"--fixed={json.dumps(fixed)}"
    serving = [*ours, "serve", keys, f"--configs={directory}", f"--readiness={readiness}"]
    with log_to_journal():
        Supervisor(serving, [*ours, "mark-inactive", keys], readiness).run()


@chart.command()
@configs_option
@fixed_option
@readiness_option
def serve(directory: Path, fixed: dict[str, Any], readiness: Path) -> None:
    """Run the daemon, and print its readiness every second."""
    from nri_plugin.chart.configs import Configs
    from nri_plugin.chart.serve import serve_in_pod

    with log_to_journal():
        served = serve_in_pod(Configs(directory, fixed), readiness.with_name("config.yaml"))
    os._exit(0 if served else 1)  # As in `run`.


@chart.command()
@fixed_option
def mark_inactive(fixed: dict[str, Any]) -> None:
    """Label the node as inactive, if no daemon runs on it."""
    import asyncio

    from nri_plugin.chart.configs import pod_config
    from nri_plugin.chart.node_labels import label_inactive

    with log_to_journal():
        asyncio.run(label_inactive(pod_config(fixed)))


@chart.command()
@fixed_option
@force_option
def check(fixed: dict[str, Any], force: bool) -> None:
    """Fail if containers on this node have exclusive CPUs."""
    from nri_plugin.chart.configs import pod_config
    from nri_plugin.chart.give_back import require_drained

    if not force:
        require_drained(pod_config(fixed))


@chart.command()
@fixed_option
@readiness_option
@force_option
def give_back(fixed: dict[str, Any], readiness: Path, force: bool) -> None:
    """Give this node back once the daemon's pod has gone, and then stay ready."""
    from nri_plugin.chart import give_back
    from nri_plugin.chart.configs import pod_config

    with log_to_journal():
        give_back.give_back(pod_config(fixed), force=force)
    write_readiness(readiness, READY)
    signal.pause()


@chart.command()
@click.argument("daemon_set", metavar="NS/DAEMONSET")
@click.option("--timeout", type=click.FloatRange(0), default=240, help="In seconds.")
@click.option("--kubeconfig", type=_PATH, help="[default: the pod's service account]")
def remove(daemon_set: str, timeout: float, kubeconfig: Path | None) -> None:
    """Delete the daemon's DaemonSet, and wait until every node is given back."""
    import asyncio

    from nri_plugin.chart import removal
    from nri_plugin.scheduler.access import cluster_api

    namespace, _, name = daemon_set.partition("/")
    with log_to_journal():
        asyncio.run(removal.remove(cluster_api(kubeconfig), namespace, name, timeout))
