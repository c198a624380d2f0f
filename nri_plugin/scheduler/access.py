"""Credentials for the whole cluster, as opposed to a node's."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nri_plugin.config.kubeconfig import Login, read_login, service_account_login
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import SERVICE_ACCOUNT, Config
from nri_plugin.errors import UserError
from nri_plugin.kube.api import Api

_EXEC = "client.authentication.k8s.io"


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
    present = [each for each in files if os.path.exists(each)]
    if not (present or kubeconfig or context) and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return service_account_login()
    names = (each.absolute() for each in present or files[:1])
    login = read_login(HostPaths(), *names, context=context)
    if isinstance(plugin := login.user.get("exec"), dict):
        return Login(login.cluster, login.user | {"exec": _as_kubectl_runs_it(plugin)})
    return login


def _as_kubectl_runs_it(plugin: dict[str, Any]) -> dict[str, Any]:
    """Tell a credential plugin which version is wanted, as lightkube does not.

    lightkube also refuses `v1`, though that returns its token just as `v1beta1` does.
    """
    version, env = plugin.get("apiVersion"), plugin.get("env") or []
    if version not in (f"{_EXEC}/v1", f"{_EXEC}/v1beta1") or not isinstance(env, list):
        return plugin
    asked = {"apiVersion": version, "kind": "ExecCredential", "spec": {"interactive": False}}
    info = {"name": "KUBERNETES_EXEC_INFO", "value": json.dumps(asked)}
    return plugin | {"apiVersion": f"{_EXEC}/v1beta1", "env": [*env, info]}
