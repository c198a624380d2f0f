"""Checks of the container runtime."""

from __future__ import annotations

import json
import re
import socket
from pathlib import Path

from nri_plugin.allocation.runtimes import CRI_O
from nri_plugin.config.schema import Config
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.containerd import NRI_PLUGIN, UNIT, rancher_programs
from nri_plugin.host.discovery.nested import table
from nri_plugin.host.discovery.programs import Version, version_in, version_of
from nri_plugin.host.discovery.systemd import manager_files, settings_of, unit_files
from nri_plugin.host.kernel import erases_thread_masks
from nri_plugin.setup.checks.finding import Finding, fail, ok, warn
from nri_plugin.setup.facts import NodeFacts
from nri_plugin.topology.cpuset import CpuSet


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _unit(node: NodeFacts) -> str:
    return node.kubelet_service.unit if node.rancher_dir else UNIT


def edit_containerd(node: NodeFacts, change: str, *plugins: str) -> str:
    """Say how to make a change, in the file that has the last word on `plugins`."""
    main = next(iter(node.containerd.files))
    file = (node.containerd.sources(*plugins) or [main])[-1]
    if node.rancher_dir and file == main:
        file = f"the template from which {file} is generated"
    return f"In {file}, {change}\nThen:\n    systemctl restart {_unit(node)}"


def _running_version(node: NodeFacts) -> Version | None:
    return version_in(str(node.status.get("runtime") or "")) or node.containerd_version


def version(node: NodeFacts) -> Finding:
    reported = str(node.status.get("runtime") or "")
    if reported.lower().startswith(CRI_O.name) or node.runs_cri_o:
        return warn(f"{reported or CRI_O.name}: tested only against a stand-in for CRI-O")
    found = _running_version(node)
    if found is None:
        return warn("cannot tell containerd's version", "NRI needs containerd 1.7 or later.")
    name = f"containerd {_dotted(found)}"
    if found < (1, 7):
        return fail(f"{name} has no NRI", "Upgrade to containerd 1.7.26, or 2.0.3 or later.")
    if found < (1, 7, 26) or (2,) <= found < (2, 0, 3):
        return warn(
            f"{name} can miss a container that is created while a plugin connects; "
            "the daemon then pins it late",
            "Upgrade to containerd 1.7.26, or 2.0.3 or later.",
        )
    return ok(name)


def nri(node: NodeFacts) -> Finding:
    path = node.paths.nri_socket
    problem = "" if node.status.get("connected") else unreachable(path)
    if problem and node.runs_cri_o:
        fix = "In a file of /etc/crio/crio.conf.d, set:\n    [crio.nri]\n    enable_nri = true\n"
        return fail(problem, f"{fix}Then:\n    systemctl restart crio")
    try:
        fix = _how_to_turn_nri_on(node)
    except UserError as error:
        if not problem:
            raise
        return fail(problem, f"Correct this first: {error}")
    if fix and problem:
        return fail("NRI is turned off in containerd", fix)
    if fix:
        return warn(
            "NRI answers, but containerd's config will turn it off at the next restart", fix
        )
    if problem:
        return fail(problem, _how_to_reach_nri(node))
    return ok(f"the runtime listens on {path}")


def _how_to_turn_nri_on(node: NodeFacts) -> str:
    """Return the edit that containerd's config needs, or nothing if it has NRI on."""
    containerd = node.containerd
    plugin = containerd.nri_plugin
    if plugin in containerd.settings.get("disabled_plugins", ()):
        return edit_containerd(node, f'take "{plugin}" out of disabled_plugins.')
    if containerd.nri.get("disable", containerd.before_2):
        return _set_in_nri_table(node, "disable = false")
    if containerd.nri.get("disable_connections"):
        return _set_in_nri_table(node, "disable_connections = false")
    return ""


def _set_in_nri_table(node: NodeFacts, line: str) -> str:
    containerd = node.containerd
    if not containerd.has_short_names:
        heading = f'set:\n    [plugins."{NRI_PLUGIN}"]'
    elif containerd.settings:
        heading = "which has no `version = 2` and so uses short names, set:\n    [plugins.nri]"
    else:
        heading = f'set:\n    version = 2\n    [plugins."{NRI_PLUGIN}"]'
    return edit_containerd(node, f"{heading}\n      {line}", containerd.nri_plugin)


def _how_to_reach_nri(node: NodeFacts) -> str:
    """Say what to try if the socket does not answer, though the config does not turn NRI off."""
    settings = node.containerd.nri
    theirs = str(settings.get("socket_path") or Config().nri_socket)
    ours = str(node.host.theirs(node.paths.nri_socket))
    if theirs.removeprefix("/var") != ours.removeprefix("/var"):
        return (
            f"containerd's socket is elsewhere. In {node.config_path}, set:\n"
            f"    nriSocket: {theirs}"
        )
    if node.containerd_version is None and "disable" not in settings:
        edit = _set_in_nri_table(node, "disable = false")
        return f"containerd's version is unknown, and 1.7 has NRI off by default. {edit}"
    return (
        "Start the runtime, or restart it if its config has changed:\n"
        f"    systemctl restart {_unit(node)}"
    )


def fail_closed(node: NodeFacts) -> Finding:
    """Check that containerd really refuses containers in our absence, if it is told to."""
    containerd = node.containerd
    plugins = {containerd.nri_plugin, NRI_PLUGIN}
    validator: dict[str, object] = {}
    for plugin in plugins:
        validator |= table(containerd.settings, "plugins", plugin, "default_validator")
    if not (validator.get("enable") or validator.get("required_plugins")):
        return ok("containerd's default_validator is not asked for")
    found = _running_version(node)
    if found is None:
        return warn("default_validator needs containerd 2.2, and this one's version is unknown")
    if found < (2, 2):
        return fail(
            f"containerd {_dotted(found)} ignores default_validator, so containers start while "
            "the daemon is away",
            "Upgrade to containerd 2.2 or later. Or:\n"
            + edit_containerd(node, "remove default_validator.", *plugins),
        )
    if not validator.get("enable"):
        return fail(
            "default_validator lists required plugins, but is not enabled",
            edit_containerd(node, "under default_validator, set:\n    enable = true", *plugins),
        )
    return ok("containerd's default_validator is on")


def unreachable(path: Path) -> str:
    """Say why the socket does not answer. This hangs up at once, so as to hold up no client."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(2)
        try:
            probe.connect(str(path))
        except PermissionError:
            raise
        except OSError as error:
            return f"cannot connect to {path}: {(error.strerror or str(error)).lower()}"
    return ""


def cpu_affinity(node: NodeFacts) -> Finding:
    host, unit = node.host, _unit(node)
    configured = settings_of(host, unit_files(host, unit), "CPUAffinity") or settings_of(
        host, manager_files(host), "CPUAffinity"
    )
    usable = node.rules.machine.online - node.rules.machine.isolated
    listed = " ".join(setting.value for setting in configured)
    if configured and not usable <= _cpus(listed):
        cause = f"CPUAffinity={listed} in {configured[-1].file} applies to containerd"
        change = f"Remove CPUAffinity from {configured[-1].file}"
    elif narrowed := _running_affinity(node, usable):
        cause = f"containerd runs with its CPU affinity set to {narrowed}"
        change = "Remove the taskset, CPUAffinity or systemd.cpu_affinity that sets it"
    else:
        return ok("containerd passes no CPU mask to containers")

    runc = version_of(host, "runc", rancher_programs(node.rancher_dir))
    fix = f"{change}; AllowedCPUs confines a service without this effect. Then:\n"
    fix += f"    systemctl daemon-reexec && systemctl restart {unit}"
    if erases_thread_masks(host):
        return warn(f"{cause}; from Linux 6.2 on, containers inherit it", fix)
    if runc and (runc >= (1, 3, 1) or (1, 2, 7) <= runc < (1, 3)):
        return warn(f"{cause}; runc {_dotted(runc)} resets it, but other runtimes may not", fix)
    return fail(
        f"{cause}, and containers inherit it: their cpusets are right, but they cannot use them",
        f"{fix}\nOr upgrade runc to 1.2.7, or 1.3.1 or later.",
    )


def _cpus(listed: str) -> CpuSet:
    return CpuSet.parse(",".join(re.findall(r"[0-9]+(?:-[0-9]+)?", listed)))


def _running_affinity(node: NodeFacts, usable: CpuSet) -> CpuSet | None:
    """Return containerd's mask, if it is narrower than its cgroup's cpuset explains."""
    process = node.containerd.process
    if process is None:
        return None
    status = node.host.text(f"/proc/{process.pid}/status")
    allowed = _cpus("".join(re.findall(r"Cpus_allowed_list:(.*)", status)))
    cgroup = Path("/", process.cgroup)
    for each in (cgroup, *cgroup.parents):
        if effective := _cpus(node.host.text(f"/sys/fs/cgroup{each}/cpuset.cpus.effective")):
            usable &= effective
            break
    return None if usable <= allowed else allowed


def gpus(node: NodeFacts) -> Finding:
    host = node.host
    risk = "systemd can take such devices from a container when it is resized or moved"
    fix = "Inject GPUs through CDI: upgrade the NVIDIA Container Toolkit to 1.18 or later"
    for file in host.glob("/etc/containers/oci/hooks.d/*.json") + host.glob(
        "/usr/share/containers/oci/hooks.d/*.json"
    ):
        if "nvidia-container-runtime-hook" in host.text(file):
            return fail(f"{file} injects GPUs by a hook; {risk}", f"{fix}, and remove that file.")

    if "nvidia-container-runtime" not in json.dumps(node.containerd.settings, default=str):
        return ok("no hook injects GPUs")
    # The GPU operator installs its own copy.
    toolkit = "/usr/local/nvidia/toolkit"
    file = f"{toolkit}/.config/nvidia-container-runtime/config.toml"
    file = file if host.has(file) else "/etc/nvidia-container-runtime/config.toml"
    mode = table(host.toml(file), "nvidia-container-runtime").get("mode", "auto")
    if mode == "legacy":
        return fail(
            f"NVIDIA's runtime is in legacy mode, which injects GPUs by a hook; {risk}",
            f'{fix}, and set mode = "auto" in {file}.',
        )
    if mode == "auto":
        found = version_of(host, "nvidia-ctk", [toolkit])
        if found is None:
            return warn(f"NVIDIA's runtime may inject GPUs by a hook; {risk}", f"{fix}.")
        if found < (1, 18):
            return fail(
                f"NVIDIA's toolkit {_dotted(found)} injects GPUs by a hook; {risk}", f"{fix}."
            )
    return ok("NVIDIA's runtime injects GPUs through CDI")
