"""The checks of `doctor` and `install`, in the order that they are shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from nri_plugin.errors import UserError
from nri_plugin.setup.checks import api, isolation, kubelet, node, pods, runtime
from nri_plugin.setup.checks.finding import Finding, Verdict, fail, warn
from nri_plugin.setup.facts import NodeFacts

CHECKS: Mapping[str, Callable[[NodeFacts], Finding]] = {
    "config": node.config,
    "cgroup": node.cgroup,
    "cgroup-driver": kubelet.cgroup_driver,
    "pod-cgroups": pods.pod_cgroups,
    "systemd": node.systemd,
    "runtime": runtime.version,
    "nri": runtime.nri,
    "fail-closed": runtime.fail_closed,
    "while-away": isolation.while_away,
    "kubelet": kubelet.policies,
    "reserved-cpus": kubelet.reserved_cpus,
    "usable-cpus": pods.usable_cpus,
    "cpu-quota": pods.cpu_quota,
    "partitions": node.partitions,
    "host-daemons": isolation.host_daemons,
    "cpu-affinity": runtime.cpu_affinity,
    "gpus": runtime.gpus,
    "kubevirt": kubelet.kubevirt,
    "api": api.access,
    "daemon": node.daemon,
}
ESSENTIAL = ("config", "cgroup", "runtime", "nri")
"""The checks without which the daemon cannot work at all. One that cannot be run fails."""


def examine(facts: NodeFacts, names: Iterable[str] = CHECKS) -> dict[str, Finding]:
    """Run the checks. One that raises an error never hides what the others find."""
    findings: dict[str, Finding] = {}
    for name in names:
        try:
            findings[name] = CHECKS[name](facts)
        except PermissionError:
            findings[name] = fail("not checked: permission denied", "Run this as root.")
        except (UserError, OSError, ValueError) as error:
            cause = next((n for n, f in findings.items() if f.detail == str(error)), None)
            unchecked = fail if name in ESSENTIAL else warn
            findings[name] = unchecked(f"not checked: see {cause}") if cause else fail(str(error))
    return findings


def failures(findings: Mapping[str, Finding]) -> list[str]:
    return [name for name, finding in findings.items() if finding.verdict is Verdict.FAIL]
