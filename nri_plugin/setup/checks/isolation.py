"""Checks of what keeps others off exclusive CPUs: new pods in an outage, and host daemons."""

from __future__ import annotations

from nri_plugin.allocation.host_floor import fewest_cpus
from nri_plugin.config.schema import HostIsolation, WhileAway
from nri_plugin.enforcement.partitions import isolation_level
from nri_plugin.enforcement.pod_drop_in import OLDEST_SYSTEMD, protection_in_force
from nri_plugin.host.drop_ins import DIRECTORY
from nri_plugin.setup.checks.finding import Finding, fail, ok, warn
from nri_plugin.setup.checks.kubelet import driver_in_use
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.setup.first_config import against_slices

_A_NEW_POD = {
    WhileAway.CONFINE: "without the daemon, a new Guaranteed pod runs in the shared pool",
    WhileAway.WAIT: "without the daemon, a new Guaranteed pod waits",
}


def while_away(node: NodeFacts) -> Finding:
    """Say which protection is in force, from the drop-in itself, so also in an outage."""
    wanted, in_force = node.config.while_away, protection_in_force(node.host)
    problem = node.status.get("host", {}).get("unprotected_because")
    if driver_in_use(node) == "cgroupfs":
        problem = "kubelet uses the cgroupfs driver"
    if not problem and in_force:
        pending = "" if in_force is wanted else f"; `{wanted}` follows when the daemon has read it"
        return ok(f"{in_force}: {_A_NEW_POD[in_force]}{pending}")
    if not problem:
        return ok(f"none until the daemon is in charge; then {wanted}: {_A_NEW_POD[wanted]}")

    needs = (
        f"kubelet's systemd driver, systemd {OLDEST_SYSTEMD}, and a daemon that can write in "
        f"{DIRECTORY}, which `nri-cpuset install` sees to"
    )
    if wanted is WhileAway.WAIT:
        return fail(f"new pods do not wait for the daemon: {problem}", f"`wait` needs {needs}.")
    if isolation_level(node.config, node.rules).makes_partitions:
        return ok("partitions: without the daemon, the kernel keeps new pods off exclusive CPUs")
    return warn(
        f"none: without the daemon, a new Guaranteed pod runs on every CPU, because {problem}",
        f"`confine` needs {needs}. Or, in {node.config_path}, set:\n    hostIsolation: partition",
    )


def host_daemons(node: NodeFacts) -> Finding:
    level = isolation_level(node.config, node.rules)
    if level.makes_partitions:
        return ok("partitions keep them off exclusive CPUs")
    harm = against_slices(node.host)
    if level is HostIsolation.NONE:
        hint = f"`slices` would move them, but {harm}" if harm else "`slices` would move them"
        return ok(f"may run on exclusive CPUs; hostIsolation {hint}")
    if lent := node.status.get("host", {}).get("lent_cpus"):
        return warn(
            f"they stay on the exclusive CPUs {lent}, so as not to starve",
            f"Reserve at least {fewest_cpus(node.rules)} of the CPUs that their slices allow.",
        )
    if harm:
        return warn(
            f"their slices keep them off exclusive CPUs, but {harm}",
            f"Reserve the CPUs that they pin. Or, in {node.config_path}, set:\n"
            "    hostIsolation: auto",
        )
    return ok("their slices keep them off exclusive CPUs")
