"""`nri-cpuset scheduler`."""

from __future__ import annotations

import asyncio
from pathlib import Path

import click
import yaml

from nri_plugin.config import values
from nri_plugin.errors import UserError
from nri_plugin.scheduler.protocol import scheduler_config

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _address(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[str, int] | None:
    try:
        return values.address(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


@click.command()
@click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Credentials for the API server.  [default: the pod's service account]",
)
@click.option(
    "--listen",
    default="127.0.0.1:9438",
    show_default=True,
    metavar="HOST:PORT",
    callback=_address,
    help="Where kube-scheduler asks. Whoever reaches it can bind pods, so keep it on loopback.",
)
@click.option(
    "--metrics",
    metavar="HOST:PORT",
    callback=_address,
    help="A second address, which serves only /metrics, /healthz and /readyz.",
)
@click.option(
    "--print-config",
    is_flag=True,
    help="Print a kube-scheduler config for this extender and kubeconfig, and exit.",
)
def scheduler(
    kubeconfig: Path | None,
    listen: tuple[str, int] | None,
    metrics: tuple[str, int] | None,
    print_config: bool,
) -> None:
    """Run the extender, through which a kube-scheduler places pods only where they will start.

    Nodes need `publishTopology: true`, and pods `schedulerName: nri-cpuset`.

    \b
    Example:
      nri-cpuset scheduler --kubeconfig admin.conf --print-config > scheduler.yaml
    """
    if listen is None:
        raise click.BadParameter("it cannot be off", param_hint="--listen")
    kubeconfig = kubeconfig and kubeconfig.absolute()
    if print_config:
        host, port = _LOOPBACK.get(listen[0], listen[0]), listen[1]
        if not port:
            raise UserError("--print-config needs a fixed port in --listen")
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        click.echo(yaml.safe_dump(scheduler_config(url, kubeconfig), sort_keys=False), nl=False)
        return
    from nri_plugin.monitoring.journal import log_to_journal
    from nri_plugin.scheduler.access import cluster_api
    from nri_plugin.scheduler.extender import Extender
    from nri_plugin.scheduler.server import serve

    extender = Extender(cluster_api(kubeconfig))
    with log_to_journal():
        asyncio.run(serve(extender, listen, metrics))
