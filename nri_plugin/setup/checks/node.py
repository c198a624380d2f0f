"""Checks of the kernel, and of our own config and service."""

from __future__ import annotations

from nri_plugin.config.schema import HostIsolation
from nri_plugin.control.client import NotAllowed
from nri_plugin.enforcement.partitions import partitions_supported, wanted_isolation
from nri_plugin.errors import UserError
from nri_plugin.host.node_rules import CGROUP_V1, CGROUP_V2_FIX, cgroup_controllers
from nri_plugin.setup.checks.finding import Finding, fail, ok, warn
from nri_plugin.setup.facts import NodeFacts


def config(node: NodeFacts) -> Finding:
    try:
        rules = node.rules
    except UserError as error:
        fix = f"Correct {node.config_path}."
        if node.needs_config:
            fix = f"kubelet's settings do not carry over as they are. Write {node.config_path}."
        return fail(str(error), fix)
    origin = "to be written from kubelet's settings" if node.needs_config else node.config_path
    count = len(rules.machine.online - rules.reserved)
    return ok(f"{origin}: {count} of {len(rules.machine.online)} CPUs are not reserved")


def cgroup(node: NodeFacts) -> Finding:
    controllers = cgroup_controllers(node.host.root)
    if controllers is None:
        return fail(CGROUP_V1, CGROUP_V2_FIX)
    if "cpuset" not in controllers:
        return fail(
            "cgroup v2 has no cpuset controller",
            "Add cgroup_enable=cpuset to the kernel's command line, take out any "
            "cgroup_disable=cpuset, and reboot.",
        )
    return ok("v2, with the cpuset controller")


def partitions(node: NodeFacts) -> Finding:
    setting = node.config.host_isolation
    supported = partitions_supported(node.host.root)
    if wanted_isolation(setting, node.config.policy) is HostIsolation.NONE:
        return ok(f"{'supported' if supported else 'not supported'}, and not asked for")
    if supported:
        return ok("supported, so host daemons stay off exclusive CPUs")
    return (warn if setting is HostIsolation.AUTO else fail)(
        "this kernel cannot make cpuset partitions, so host daemons may run on exclusive CPUs",
        f"Upgrade to Linux 6.11 or later, or in {node.config_path} set:\n    hostIsolation: none",
    )


def daemon(node: NodeFacts) -> Finding:
    journal = "See why:\n    journalctl -u nri-cpuset -n 20"
    if error := node.status.get("error"):
        if isinstance(error, NotAllowed):
            raise PermissionError from error
        if not node.is_installed:
            return warn("not installed", "Run:\n    nri-cpuset install")
        return fail(str(error), f"{journal}\nThen:\n    systemctl restart nri-cpuset")
    if node.status.get("standby"):
        return warn("running, and standing by until kubelet's static policy is off")
    if not node.status.get("connected"):
        return fail("running, but not connected to the runtime", journal)
    return ok("running and connected")
