"""Checks of kubelet's settings."""

from __future__ import annotations

import math
from collections.abc import Mapping

from nri_plugin.config.kubelet_files import DEVICE_MANAGER, kubelet_is_static, kubelet_reservation
from nri_plugin.host.discovery.kubelet import FLAG_OF, Kubelet
from nri_plugin.setup.checks.finding import Finding, fail, ok, warn
from nri_plugin.setup.checks.runtime import edit_containerd
from nri_plugin.setup.facts import NodeFacts

NOT_FOUND = warn(
    "found no kubelet: no process, unit or config file",
    "If kubelet keeps its config in an unusual place, set kubeletConfig.",
)


def _edits(node: NodeFacts, kubelet: Kubelet, changes: Mapping[str, str | None]) -> str:
    """Say how to give each setting its value, or remove it, wherever it is set now."""
    places: dict[str, list[str]] = {}
    flags = "kubelet-arg" if node.rancher_dir else "kubelet's flags"
    for key, value in changes.items():
        files = kubelet.sources(key)
        if value is not None:
            # The last word counts. k3s and RKE2 write their first file afresh at every start.
            fallback = [] if node.rancher_dir else list(kubelet.files)[:1]
            files = [] if key in kubelet.flagged else files[-1:] or fallback
        for file in files:
            line = f"remove {key}" if value is None else f"{key}: {value}"
            places.setdefault(file, []).append(line)
        if key in kubelet.flagged or (value is not None and not files):
            flag = FLAG_OF[key].lstrip("-") if node.rancher_dir else FLAG_OF[key]
            unquoted = value and value.strip('"')
            line = f"remove {flag}" if value is None else f"{flag}={unquoted}"
            places.setdefault(flags, []).append(line)
    return "".join(
        f"In {place}:\n" + "".join(f"    {line}\n" for line in lines)
        for place, lines in places.items()
    )


def _restart(node: NodeFacts, state_files: list[str]) -> str:
    unit = node.kubelet_service.unit
    commands = [f"systemctl restart {unit}"]
    if state_files:
        commands = [f"systemctl stop {unit}", *(f"rm -f {file}" for file in state_files)]
        commands.append(f"systemctl start {unit}")
    if node.kubelet and node.kubelet.flagged:
        commands.insert(0, "systemctl daemon-reload")
    return "\n".join(f"    {command}" for command in commands)


def edit_kubelet(node: NodeFacts, changes: Mapping[str, str | None]) -> str:
    """Say how to change these settings, and to restart kubelet."""
    edits = _edits(node, node.kubelet, changes) if node.kubelet else ""
    return f"{edits}Then:\n{_restart(node, [])}"


def policies(node: NodeFacts) -> Finding:
    kubelet = node.kubelet
    theirs = kubelet.settings if kubelet else {}
    directory = (kubelet and kubelet.root) or str(node.host.theirs(node.paths.kubelet_root))
    changes: dict[str, str | None] = {}
    problems, state_files = [], []
    if theirs.get("cpuManagerPolicy") == "static":
        changes |= {"cpuManagerPolicy": "none", "cpuManagerPolicyOptions": None}
        problems.append("kubelet's static CPU policy is on, so nri-cpuset stands by")
    elif kubelet_is_static(node.paths):
        problems.append("kubelet's state file says static, so nri-cpuset stands by")
    if problems:
        state_files.append(f"{directory}/cpu_manager_state")
    if theirs.get("memoryManagerPolicy") == "Static":
        changes["memoryManagerPolicy"] = "None"
        problems.append("kubelet's Static memory policy binds memory without regard to our CPUs")
        state_files.append(f"{directory}/memory_manager_state")

    if problems:
        edits = _edits(node, kubelet, changes) if kubelet else ""
        lead = "Then" if edits else "With kubelet's cpuManagerPolicy at none"
        return fail(
            "; ".join(problems),
            f"{edits}{lead} (pods keep running):\n{_restart(node, state_files)}",
        )
    if kubelet is None:
        return NOT_FOUND
    if kubelet.root and node.host.ours(kubelet.root) != node.config.kubelet_root:
        return fail(
            f"kubelet's directory is {kubelet.root}, which is not our kubeletRoot",
            f"In {node.config_path}, set:\n    kubeletRoot: {kubelet.root}",
        )
    return ok("kubelet's CPU and memory managers are off")


def reserved_cpus(node: NodeFacts) -> Finding:
    if node.kubelet is None:
        return NOT_FOUND
    ours = node.config.reserved_cpus or node.rules.reserved
    listed, amount = kubelet_reservation(node.kubelet.settings)
    count = math.ceil(amount)
    if listed:
        if listed & node.rules.machine.online == node.rules.reserved:
            return ok(f"{ours}, as in kubelet")
        return fail(
            f"we reserve {ours}, but kubelet reserves {listed}",
            f'In {node.config_path}, set:\n    reservedSystemCPUs: "{listed}"\n'
            "Then:\n    systemctl reload nri-cpuset",
        )
    if count == len(ours):
        return ok(f"{ours}, as many as kubelet reserves")
    fix = edit_kubelet(node, {"reservedSystemCPUs": f'"{ours}"'})
    detail = (
        f"we reserve {ours}, but kubelet reserves {f'{float(amount):g} CPUs' if count else 'none'}"
    )
    if count > len(ours):
        return warn(f"{detail}, so the system's share can be given exclusively", fix)
    # With no reservation at all, a node works until it is full to the last CPU.
    verdict = fail if count else warn
    return verdict(f"{detail}, so the scheduler can send a pod that does not fit", fix)


def driver_in_use(node: NodeFacts) -> str:
    """Return kubelet's cgroup driver, or nothing if that cannot be told yet."""
    # Newer kubelets ask the runtime, so their cgroups say more than their config.
    if len(node.pod_roots) == 1:
        return next(iter(node.pod_roots))
    return str(node.kubelet.settings.get("cgroupDriver", "")) if node.kubelet else ""


def cgroup_driver(node: NodeFacts) -> Finding:
    if not (driver := driver_in_use(node)):
        return warn("cannot tell kubelet's cgroup driver until it has started")
    containerd, wanted = node.containerd, driver == "systemd"
    handlers = containerd.systemd_cgroups()
    # Unset, it is false. But containerd 2 tells kubelet its default handler's driver, and k3s and
    # RKE2 set both sides when they start.
    if (node.rancher_dir or not containerd.before_2) and (
        handlers.get(containerd.default_handler) is None
    ):
        handlers.pop(containerd.default_handler, None)
    wrong = ", ".join(name for name, theirs in handlers.items() if bool(theirs) != wanted)
    if not wrong:
        return ok(driver)
    detail = f"kubelet uses the {driver} driver, but containerd's runtime handler {wrong} does not"
    if wanted:
        detail += ", so its containers land outside their pods' cgroups, on any CPU"
    sources = containerd.sources(*containerd.cri_plugins)
    if containerd.before_2 and len(sources) > 1:
        detail += f"; {sources[-1]} replaces all CRI settings of the files before it"
    change = f"among the options of {wrong}, set:\n    SystemdCgroup = {str(wanted).lower()}"
    return fail(detail, edit_containerd(node, change, *containerd.cri_plugins))


def kubevirt(node: NodeFacts) -> Finding:
    sockets = f"/{DEVICE_MANAGER}/kubevirt-*.sock"
    if not node.host.glob(sockets) and not node.host.has("/run/kubevirt"):
        return ok("not on this node")
    return fail(
        "KubeVirt runs here, and puts VMs with dedicatedCpuPlacement only on nodes where "
        "kubelet's own static policy is on",
        "Run such VMs on nodes without nri-cpuset. Other VMs are not affected.",
    )
