"""`nri-cpuset nodes`."""

from __future__ import annotations

from pathlib import Path

import click

from nri_plugin.cli.options import context_option, echo_json, json_option, kubeconfig_option


@click.command()
@kubeconfig_option
@context_option
@json_option
def nodes(kubeconfig: Path | None, context: str, as_json: bool) -> None:
    """Show each node's mode, free CPUs, largest fit and refused pods.

    It asks the API server, so it runs wherever kubectl does. Nodes need `publishTopology: true`.

    \b
    Example:
      nri-cpuset nodes --context production
    """
    from nri_plugin.scheduler.access import user_login
    from nri_plugin.scheduler.reports import nodes_report
    from nri_plugin.scheduler.survey import survey

    answer = nodes_report(survey(user_login(kubeconfig, context)))
    if as_json:
        echo_json(answer)
    else:
        from nri_plugin.cli.drawing.nodes import draw

        draw(answer)
