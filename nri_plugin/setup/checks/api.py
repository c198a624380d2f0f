"""The check of our access to the Kubernetes API."""

from __future__ import annotations

from pathlib import Path

from nri_plugin.config.kubeconfig import read_login
from nri_plugin.config.userfile import is_absent
from nri_plugin.errors import UserError
from nri_plugin.kube.known_pod import CONDITION
from nri_plugin.setup.checks.finding import Finding, Verdict, ok, warn
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.first_config import kubelets_credentials
from nri_plugin.wording import counted, printable

_MANUAL = "docs/kubernetes-api.md has the credentials and the rights that it needs."


def access(node: NodeFacts) -> Finding:
    """Judge the credentials, and what the daemon says of them. Pinning works without the API."""
    kubeconfig = node.config.kubeconfig
    if not kubeconfig:
        return _unused(node)
    health = node.status.get("api")
    if health and health["troubles"]:
        troubles = "; ".join(f"{doing}: {why}" for doing, why in health["troubles"].items())
        fix = "The daemon keeps trying. If the server answers, check that nodeName is the node's."
        return warn(printable(troubles), f"{fix} {_MANUAL}")
    if isinstance(kubeconfig, Path) and (finding := _judge_file(node, kubeconfig)):
        return finding
    if "error" in node.status:
        return ok(f"to be used with {kubeconfig}")
    if not health:
        return warn("the daemon started without a kubeconfig", "Run:\n    nri-cpuset install")
    if late := health["recently_late_pods"]:
        return warn(
            f"in the last 15 minutes, the specs of {counted(late, 'pod')} came late or never",
            "If that goes on, check the API server's load, and nodeName.",
        )
    return ok(f"used with {kubeconfig}, and nothing is failing")


def _unused(node: NodeFacts) -> Finding:
    """Say what a config without the key goes without. That may be meant, so it is no warning."""
    detail = (
        "not used, since the config has no kubeconfig. So pods are not planned whole, kubectl "
        f"shows no CPUs, and a pod with the readiness gate {CONDITION} never becomes ready."
    )
    fix = f"To use it, set kubeconfig. {_MANUAL}"
    if theirs := kubelets_credentials(node.host, node.kubelet):
        fix = (
            f"To use it, add this to {node.config_path}, and run `nri-cpuset install` again:\n"
            f"    kubeconfig: {printable(theirs['kubeconfig'])}"
        )
    return Finding(Verdict.OK, detail, fix)


def _judge_file(node: NodeFacts, kubeconfig: Path) -> Finding | None:
    if is_absent(node.host.ours(kubeconfig)):
        return warn(f"{kubeconfig} is not there yet, and the daemon waits for it")
    try:
        login = read_login(node.host, kubeconfig)
    except UserError as error:
        return warn(str(error), _MANUAL)
    if login.runs_program:
        return warn(f"{kubeconfig} runs a program, inside the service's sandbox", _MANUAL)
    return None
