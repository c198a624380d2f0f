"""kubelet's real settings: its config file, then its drop-ins, then its flags."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nri_plugin.config.kubelet_files import read_kubelet_config
from nri_plugin.config.schema import Config, read_settings
from nri_plugin.config.values import boolean, pairs
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.nested import merged
from nri_plugin.host.discovery.programs import find_process, flag_value, flag_values
from nri_plugin.host.discovery.systemd import command_line, unit_files

_RANCHER_UNITS = {
    "k3s.service": "k3s",
    "k3s-agent.service": "k3s",
    "rke2-server.service": "rke2",
    "rke2-agent.service": "rke2",
}
_USUAL_FILES = (
    "/etc/kubernetes/kubelet/config.json",  # EKS on Amazon Linux 2023
    "/etc/kubernetes/kubelet/kubelet-config.json",  # EKS on Amazon Linux 2
    "/home/kubernetes/kubelet-config.yaml",  # GKE
)


def _reserved_memory(text: str) -> list[object]:
    parts = (part.partition(":") for part in text.split(";") if part.strip())
    return [
        {"numaNode": int(node) if node.strip().isdecimal() else node, "limits": dict(pairs(limits))}
        for node, _, limits in parts
    ]


def _map(text: str) -> object:
    return dict(pairs(text))


def _switch(text: str) -> object:
    """Read a boolean flag. A bare one is true, and `text` is then the flag after it."""
    return "true" if not text or text.startswith("-") else text


_FLAGS: Mapping[str, tuple[str, Callable[[str], object]]] = {
    "--reserved-cpus": ("reservedSystemCPUs", str),
    "--kube-reserved": ("kubeReserved", _map),
    "--system-reserved": ("systemReserved", _map),
    "--cpu-manager-policy": ("cpuManagerPolicy", str),
    "--cpu-manager-policy-options": ("cpuManagerPolicyOptions", _map),
    "--topology-manager-policy": ("topologyManagerPolicy", str),
    "--topology-manager-scope": ("topologyManagerScope", str),
    "--topology-manager-policy-options": ("topologyManagerPolicyOptions", _map),
    "--memory-manager-policy": ("memoryManagerPolicy", str),
    "--reserved-memory": ("reservedMemory", _reserved_memory),
    "--cgroup-driver": ("cgroupDriver", str),
    "--cgroup-root": ("cgroupRoot", str),
    "--cgroups-per-qos": ("cgroupsPerQOS", _switch),
    "--cpu-cfs-quota": ("cpuCFSQuota", _switch),
}
FLAG_OF = {key: flag for flag, (key, _) in _FLAGS.items()}
_SEPARATORS = {_map: ",", _reserved_memory: ";"}


@dataclass(frozen=True, slots=True)
class KubeletService:
    """The systemd service that runs kubelet."""

    unit: str
    rancher_dir: str = ""
    """The data directory of k3s or RKE2, which also run containerd."""
    rancher_arguments: Sequence[str] = ()
    """The flags that k3s or RKE2 is told to pass to kubelet."""
    rancher_node_name: str = ""


@dataclass(frozen=True, slots=True)
class Kubelet:
    """kubelet's settings, and where each comes from."""

    settings: Mapping[str, Any]
    files: Mapping[str, Mapping[str, Any]]
    """What each file says, in the order that they apply."""
    flagged: frozenset[str]
    """The settings that flags give."""
    root: str
    """Its `--root-dir`, if it has one."""
    missing_file: str
    """The `--config` that it names, if that file is not there."""
    kubeconfig: str = ""
    """The file with its credentials, which TLS bootstrap may not have written yet."""

    def is_off(self, key: str) -> bool:
        """Say whether a setting that is on by default has been turned off."""
        return not boolean(self.settings.get(key, True))

    def sources(self, key: str) -> list[str]:
        """Return every file that sets `key`."""
        return [file for file, content in self.files.items() if key in content]


def find_service(host: HostFiles) -> KubeletService:
    unit = _unit(host)
    return _rancher_service(host, unit) if unit in _RANCHER_UNITS else KubeletService(unit)


def kubelet_beside(config: Config) -> Kubelet | None:
    """Read the settings of the kubelet on the node that `config` is for."""
    host = HostFiles(config.host_root)
    return find_kubelet(host, find_service(host), str(host.theirs(config.kubelet_config)))


def find_kubelet(host: HostFiles, service: KubeletService, default_file: str) -> Kubelet | None:
    """Read the settings of the running kubelet, else of its unit, else of the usual files."""
    arguments, missing = kubelet_arguments(host, service), ""
    kubeconfig = flag_value(arguments, "--kubeconfig")
    if service.rancher_dir:
        files = _rancher_files(host, service.rancher_dir, service.rancher_arguments)
        kubeconfig = kubeconfig or f"{service.rancher_dir}/agent/kubelet.kubeconfig"
    else:
        if arguments:
            file, directory = (flag_value(arguments, name) for name in ("--config", "--config-dir"))
        else:
            file = next(filter(host.has, (default_file, *_USUAL_FILES)), "")
            directory = f"{file}.d" if file else ""
        if file and not host.has(file):
            # kubeadm names the file in the unit before `join` has written it.
            file, missing = (default_file, "") if host.has(default_file) else ("", file)
        files = ([file] if file else []) + _drop_ins(host, directory)
        if not arguments and not files:
            return None

    contents = {file: read_kubelet_config(host.ours(file)) for file in files}
    settings: dict[str, Any] = {}
    for content in contents.values():
        settings = merged(settings, content)
    flags = {
        key: read(_SEPARATORS[read].join(given) if read in _SEPARATORS else given[-1])
        for flag, (key, read) in _FLAGS.items()
        if (given := flag_values(arguments, flag))
    }
    root = flag_value(arguments, "--root-dir")
    return Kubelet(settings | flags, contents, frozenset(flags), root, missing, kubeconfig)


def kubelet_arguments(host: HostFiles, service: KubeletService) -> Sequence[str]:
    """Return the flags of the running kubelet, or else those that it will be started with."""
    if process := find_process(host, "kubelet"):
        return process.arguments
    return service.rancher_arguments if service.rancher_dir else _unit_arguments(host, service.unit)


def _unit_arguments(host: HostFiles, unit: str) -> list[str]:
    """Return kubelet's flags in its unit, or none if a wrapper script keeps them from view."""
    program, *arguments = command_line(host, unit) or [""]
    direct = os.path.basename(program) == "kubelet" or flag_value(arguments, "--config")
    return arguments if direct else []


def _unit(host: HostFiles) -> str:
    """Pick kubelet's unit. RKE2 ships two, so one that is running or enabled comes first."""
    known = [unit for unit in ("kubelet.service", *_RANCHER_UNITS) if unit_files(host, unit)]
    return min(
        known,
        key=lambda unit: (
            not host.has(f"/sys/fs/cgroup/system.slice/{unit}"),
            not host.glob(f"/etc/systemd/system/*.wants/{unit}"),
        ),
        default="kubelet.service",
    )


def _drop_ins(host: HostFiles, directory: str) -> list[str]:
    return host.glob(f"{directory}/**/*.conf") if directory else []


def _rancher_service(host: HostFiles, unit: str) -> KubeletService:
    """Read the unit and the config of k3s or RKE2, since k3s hides its command line as it runs."""
    product = _RANCHER_UNITS[unit]
    command = command_line(host, unit)
    main = flag_value(command, "--config", "-c") or f"/etc/rancher/{product}/config.yaml"
    data_dir = f"/var/lib/rancher/{product}"
    arguments: list[str] = []
    name = ""
    for file in host.glob(main) + sorted(
        host.glob(f"{main}.d/*.yaml") + host.glob(f"{main}.d/*.yml")
    ):
        content = read_settings(host.ours(file), _rancher_repeat)
        data_dir = str(content.get("data-dir", data_dir))
        name = str(content.get("node-name") or name)
        if "kubelet-arg" in content:
            arguments = _strings(content["kubelet-arg"])
        arguments += _strings(content.get("kubelet-arg+"))
    arguments += flag_values(command, "--kubelet-arg")
    data_dir = flag_value(command, "--data-dir", "-d") or data_dir
    name = flag_value(command, "--node-name") or name
    return KubeletService(unit, data_dir, [f"--{each.lstrip('-')}" for each in arguments], name)


def _rancher_repeat(key: str, earlier: object, later: object) -> object:
    return _strings(earlier) + _strings(later) if key.endswith("+") else later


def _rancher_files(host: HostFiles, data_dir: str, arguments: Sequence[str]) -> list[str]:
    """List kubelet's drop-ins. Files named by `kubelet-arg` stand in for the copies of them."""
    directory = f"{data_dir}/agent/etc/kubelet.conf.d"
    files = {os.path.relpath(file, directory): file for file in _drop_ins(host, directory)}
    if (file := flag_value(arguments, "--config")) and host.has(file):
        files["10-cli-config.conf"] = file
    own = flag_value(arguments, "--config-dir")
    for file in _drop_ins(host, own):
        files[f"20-cli-config-dir/{os.path.relpath(file, own)}"] = file
    return [files[name] for name in sorted(files)]


def _strings(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]
