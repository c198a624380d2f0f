"""`nri-cpuset chart`. Each command imports what it needs, since `supervise` has to stay small."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nri_plugin.chart.readiness import READY, write_readiness
from nri_plugin.errors import UserError
from nri_plugin.host.lock import try_lock
from nri_plugin.monitoring.journal import log_to_journal

if TYPE_CHECKING:
    from nri_plugin.chart.configs import Configs

_PATH = click.Path(path_type=Path)

configs_option = click.option(
    "--configs",
    "directory",
    type=_PATH,
    default="/etc/nri-cpuset-configs",
    show_default=True,
    help="Where the ConfigMap is mounted.",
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
@readiness_option
@click.option(
    "--hold",
    type=_PATH,
    default="/host/var/lib/nri-cpuset",
    show_default=True,
    help="The config's stateDir, which is locked against give-back.",
)
def supervise(directory: Path, readiness: Path, hold: Path) -> None:
    """Keep the daemon running."""
    from nri_plugin.chart.supervise import Supervisor

    if not try_lock(hold, shared=True):
        raise UserError("the chart is being removed from this node")
    ours, configs = [sys.executable, "-P", "-m", "nri_plugin", "chart"], f"--configs={directory}"
    serving = [*ours, "serve", configs, f"--readiness={readiness}"]
    with log_to_journal():
        Supervisor(serving, [*ours, "mark-inactive", configs], readiness).run()


@chart.command()
@configs_option
@readiness_option
def serve(directory: Path, readiness: Path) -> None:
    """Run the daemon, and print its readiness every second."""
    from nri_plugin.chart.serve import serve_in_pod

    with log_to_journal():
        served = serve_in_pod(_configs(directory), readiness.with_name("config.yaml"))
    os._exit(0 if served else 1)  # As in `run`.


@chart.command()
@configs_option
def mark_inactive(directory: Path) -> None:
    """Label the node as inactive, if no daemon runs on it."""
    from nri_plugin.chart import serve

    with log_to_journal():
        serve.mark_inactive(_configs(directory))


@chart.command()
@configs_option
@force_option
def check(directory: Path, force: bool) -> None:
    """Fail if containers on this node have exclusive CPUs."""
    from nri_plugin.chart.give_back import require_drained

    if not force:
        require_drained(_configs(directory).access())


@chart.command()
@configs_option
@readiness_option
@force_option
def give_back(directory: Path, readiness: Path, force: bool) -> None:
    """Give this node back once the daemon's pod has gone, and then stay ready."""
    from nri_plugin.chart import give_back

    with log_to_journal():
        give_back.give_back(_configs(directory).access(), force=force)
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
    from nri_plugin.config.schema import SERVICE_ACCOUNT, Config
    from nri_plugin.kube.api import Api

    namespace, _, name = daemon_set.partition("/")
    api = Api(Config(kubeconfig=kubeconfig or SERVICE_ACCOUNT, node_name="none"))
    with log_to_journal():
        asyncio.run(removal.remove(api, namespace, name, timeout))


def _configs(directory: Path) -> Configs:
    from nri_plugin.chart.configs import Configs

    return Configs(directory)
