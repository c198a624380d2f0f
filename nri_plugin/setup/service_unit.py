"""The systemd unit, fitted to this installation."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nri_plugin.config.kubeconfig import read_login
from nri_plugin.config.schema import DEFAULT_PATH, Config
from nri_plugin.errors import UserError
from nri_plugin.host.kernel import erases_thread_masks
from nri_plugin.host.systemd import UNIT
from nri_plugin.setup.facts import NodeFacts

_PACKAGE = Path(__file__).resolve().parent.parent
_HOMES = ("/home", "/root", "/run/user")
_TEMPORARY = ("/tmp", "/var/tmp")


@dataclass(frozen=True, slots=True)
class Installation:
    command: Sequence[str]
    directories: Sequence[Path]
    """All that the command needs to read."""

    @classmethod
    def running(cls) -> Installation:
        script = Path(sys.argv[0]).resolve()
        # The interpreter's own link is kept: it is what selects the virtual environment.
        command = (
            [str(script)] if script.name == "nri-cpuset" else [sys.executable, "-m", "nri_plugin"]
        )
        needed = (command[0], sys.prefix, sys.base_prefix, _PACKAGE)
        return cls(command, [Path(each).resolve() for each in needed])


def template() -> str:
    """Read the unit file, which a wheel has inside the package and a checkout in systemd/."""
    packaged = _PACKAGE / UNIT
    return (packaged if packaged.exists() else _PACKAGE.parent / "systemd" / UNIT).read_text()


def fitted_unit(node: NodeFacts, installation: Installation) -> tuple[str, list[str]]:
    """Return the unit's text, and warnings about where it had to be loosened."""
    host, config = node.host, node.config
    config_name = str(host.theirs(node.config_path))
    command = [*installation.command, "run"]
    if config_name != str(DEFAULT_PATH):
        command += ["--config", config_name]

    service, warnings = [], []
    written = [host.theirs(path) for path in (config.state_dir, config.run_dir)]
    custom = [path for path in written if path not in (Config().state_dir, Config().run_dir)]
    if custom:
        # systemd makes only its own two, and `+` lets this run outside the sandbox.
        service.append(f"ExecStartPre=+mkdir -p {_quoted(custom)}")
        service.append(f"ReadWritePaths={_quoted(f'-{path}' for path in custom)}")
    read = (node.config_path, config.kubelet_root, config.kubelet_config, config.nri_socket)
    needed = [*installation.directories, *(host.theirs(path) for path in read), *custom]
    if not config.reserves_cpus and node.kubelet:
        needed += map(Path, node.kubelet.files)
    if isinstance(config.kubeconfig, Path):
        needed.append(config.kubeconfig)
        with suppress(UserError):
            needed += map(host.theirs, read_login(host, config.kubeconfig).files)
    if hidden := _under(needed, _HOMES):
        service.append(f"ProtectHome={'no' if _under(custom, _HOMES) else 'read-only'}")
        service.append("CapabilityBoundingSet=CAP_DAC_READ_SEARCH")  # Adds to the set.
        warnings.append(f"{hidden} is in a home directory, so the service may read those.")
    if hidden := _under(needed, _TEMPORARY):
        service.append("PrivateTmp=no")
        warnings.append(f"{hidden} may be gone after a reboot, and the service needs it.")
    if _under(installation.directories, _HOMES + _TEMPORARY):
        warnings[-1] += " A better place for the program is /opt/nri-cpuset."

    text = re.sub("(?m)^ExecStart=.*", lambda _: f"ExecStart={_quoted(command)}", template())
    if node.rancher_dir:
        text += f"\n[Unit]\nBefore={node.kubelet_service.unit}\n"
    if erases_thread_masks(host):
        text += "\n# To put back the threads' own CPU masks, which this kernel erases.\n[Service]\n"
        text += "CapabilityBoundingSet=CAP_SYS_NICE\nSystemCallFilter=sched_setaffinity\n"
    if service:
        text += "\n# For where this installation keeps its files.\n[Service]\n"
        text += "".join(f"{line}\n" for line in service)
    return text, warnings


def _under(paths: Sequence[Path], parents: Sequence[str]) -> Path | None:
    return next((path for path in paths if any(map(path.is_relative_to, parents))), None)


def _quoted(words: Iterable[object]) -> str:
    texts = [str(word) for word in words]
    for text in texts:
        if not text.isprintable() or re.search(r"""[$'"\\]""", text):
            raise UserError(f"a unit cannot name {text!r}: use a path without $, \\ or quotes")
    return shlex.join(texts).replace("%", "%%")
