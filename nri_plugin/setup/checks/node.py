"""Checks of the kernel, and of our own config and service."""

from __future__ import annotations

from nri_plugin.config.schema import HostIsolation
from nri_plugin.control.client import NotAllowed
from nri_plugin.daemon.supervisor import readiness_file
from nri_plugin.enforcement.partitions import partitions_supported, wanted_isolation
from nri_plugin.errors import UserError
from nri_plugin.host.kernelfile import read_text
from nri_plugin.host.node_rules import CGROUP_V1, CGROUP_V2_FIX, cgroup_controllers
from nri_plugin.setup.checks.finding import Finding, fail, ok, warn
from nri_plugin.setup.checks.kubelet import driver_in_use
from nri_plugin.setup.checks.runtime import unreachable
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.first_config import unknown_options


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
    detail = f"{origin}: {count} of {len(rules.machine.online)} CPUs are not reserved"
    if node.needs_config and node.kubelet and (unknown := unknown_options(node.kubelet)):
        return warn(
            f"{detail}; left out, since nri-cpuset has no such option: {', '.join(unknown)}"
        )
    return ok(detail)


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


def systemd(node: NodeFacts) -> Finding:
    """Check that the daemon can set unit properties, by the system bus or without one."""
    if not node.host.has("/run/systemd/system"):
        return ok("not running here, so cgroup files are written directly")
    if driver_in_use(node) == "cgroupfs":
        return ok("not needed under the cgroupfs driver")
    problems = []
    for name in ("/run/dbus/system_bus_socket", "/run/systemd/private"):
        if not (problem := unreachable(node.host.ours(name))):
            return ok(f"answers on {name}")
        problems.append(problem)
    return fail(
        f"systemd would undo our cpusets, since we cannot tell it of them: {'; '.join(problems)}",
        "Start the system bus (dbus.socket), or make /run/systemd visible below hostRoot.",
    )


def partitions(node: NodeFacts) -> Finding:
    setting = node.config.host_isolation
    supported = partitions_supported(node.host.root)
    if not wanted_isolation(setting, node.config.policy).makes_partitions:
        return ok(f"{'supported' if supported else 'not supported'}, and not asked for")
    if supported:
        return ok("supported, so host daemons stay off exclusive CPUs")
    return (warn if setting is HostIsolation.AUTO else fail)(
        "this kernel cannot make cpuset partitions, so host daemons may run on exclusive CPUs",
        f"Upgrade to Linux 6.11 or later, or in {node.config_path} set:\n    hostIsolation: none",
    )


def daemon(node: NodeFacts) -> Finding:
    if (file := readiness_file()) and (line := read_text(str(file))) != "ready":
        return fail(f"this pod is not ready: {line}")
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
