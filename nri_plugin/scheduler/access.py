"""Credentials for the whole cluster, as opposed to a node's."""

from __future__ import annotations

import os
from pathlib import Path

from nri_plugin.config.kubeconfig import Login, read_login, service_account_login
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import SERVICE_ACCOUNT, Config
from nri_plugin.errors import UserError
from nri_plugin.kube.api import Api


def cluster_api(kubeconfig: Path | None) -> Api:
    """Return the extender's way to the server. Raises UserError if it has no credentials."""
    if kubeconfig:
        read_login(HostPaths(), kubeconfig)
    else:
        try:
            service_account_login()
        except UserError:
            raise UserError("outside a pod, name the credentials with --kubeconfig") from None
    # Without a name, Api would search this machine for a kubelet's.
    return Api(Config(kubeconfig=kubeconfig or SERVICE_ACCOUNT, node_name="none"))


def user_login(kubeconfig: Path | None, context: str) -> Login:
    """Return the login that kubectl would use with these flags, or raise UserError."""
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    files = [kubeconfig] if kubeconfig else listed or [Path.home() / ".kube/config"]
    present = [each for each in files if os.path.exists(each)] or files[:1]
    return read_login(HostPaths(), *(each.absolute() for each in present), context=context)
