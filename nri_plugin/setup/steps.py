"""What `install` and `uninstall` do, as steps that can be shown without being taken."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nri_plugin.config.schema import DEFAULT_PATH, Config
from nri_plugin.control.client import ask
from nri_plugin.daemon.supervisor import readiness_file
from nri_plugin.enforcement.release import release_all
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.systemd import command_line
from nri_plugin.host.lock import is_locked
from nri_plugin.host.systemd import UNIT
from nri_plugin.setup.facts import UNIT_FILE, NodeFacts
from nri_plugin.setup.first_config import HEADER, config_text
from nri_plugin.setup.ownership import has_pod, has_service
from nri_plugin.setup.service_unit import Installation
from nri_plugin.setup.systemctl import JOURNAL, RELOAD_COST, needs_reload, systemctl

LINK = "/usr/local/bin/nri-cpuset"
REGISTRATION_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class SetupStep:
    summary: str
    action: Callable[[], list[str] | None]
    """Does the step, and returns lines to report."""
    preview: str = ""
    cost: str = ""
    """What the node may lose by it, which is said before any step is taken."""

    def take(self) -> list[str]:
        try:
            return self.action() or []
        except OSError as error:
            raise UserError(f"could not {self.summary}: {error.strerror}") from error


def require_root(node: NodeFacts) -> None:
    """Raise UserError unless this is root on the node itself, and not in the chart's pod."""
    if readiness_file():
        raise UserError("this is the chart's pod: use `helm upgrade` or `helm uninstall`")
    if node.host.is_live and os.geteuid() != 0:
        raise UserError("this changes the node, so it needs root; try it with sudo, or --dry-run")


def install_steps(node: NodeFacts, installation: Installation, unit: str) -> Iterator[SetupStep]:
    host = node.host
    if host.is_live and not host.has("/run/systemd/system"):
        raise UserError(
            "this node does not run systemd; have its init system start `nri-cpuset run`"
        )
    if node.needs_config:
        yield _write(node.config_path, config_text(node.first_settings))
    if rewriting := host.text(UNIT_FILE) != unit:
        yield _write(host.entry(UNIT_FILE), unit)

    link, script = host.entry(LINK), installation.command[0]
    # A file there is someone else's, or this very installation.
    free = os.readlink(link) != script if link.is_symlink() else not link.exists()
    if free and len(installation.command) == 1:
        yield SetupStep(f"link {link} to {script}", partial(_link, link, script))

    if host.is_live:
        if needs_reload(rewriting=rewriting):
            yield replace(_systemctl("daemon-reload"), cost=RELOAD_COST)
        yield _systemctl("enable", "--no-reload", UNIT)
        if has_pod(host) and not has_service(host):
            pods_run_dir = host.ours(Config().run_dir)
            yield SetupStep(
                "wait for the chart's pod to make way", partial(_await_unlocked, pods_run_dir)
            )
        # Always, since the code may be new. A restart moves no container.
        yield _systemctl("restart", UNIT)
        yield SetupStep(
            "wait for the daemon to register", partial(_await_registration, node.config.run_dir)
        )


def uninstall_steps(node: NodeFacts, installation: Installation) -> Iterator[SetupStep]:
    host = node.host
    if host.is_live and node.is_installed:
        # No reload follows: the stopped unit may stay listed until the next one, which is harmless.
        yield _systemctl("stop", UNIT)
        yield _systemctl("disable", "--no-reload", UNIT)
    if not (to_pod := passes_to_pod(node)):
        yield SetupStep("give back all cgroup settings", partial(_release, node))

    link = host.entry(LINK)
    if link.is_symlink() and [os.readlink(link)] == command_line(host, UNIT)[:1]:
        yield SetupStep(f"remove {link}", link.unlink)
    config = node.installed_config
    for directory in [] if to_pod else _own_directories(node, [config, *installation.directories]):
        yield SetupStep(f"remove {directory}", partial(shutil.rmtree, directory))
    if (text := host.text(str(host.theirs(config)))).startswith(HEADER):
        yield SetupStep(f"remove {config}", partial(_remove_config, config, text))
    if node.is_installed:
        yield SetupStep(f"remove {host.entry(UNIT_FILE)}", host.entry(UNIT_FILE).unlink)


def passes_to_pod(node: NodeFacts) -> bool:
    """Whether the chart's pod shares the service's state, and so carries on after an uninstall."""
    return has_pod(node.host) and node.paths.run_dir == node.host.ours(Config().run_dir)


def _own_directories(node: NodeFacts, precious: Sequence[Path]) -> list[Path]:
    """Return `runDir` and `stateDir`, without one that may also hold someone else's files."""
    # Below a `hostRoot`, the config has the defaults with their links followed already.
    host, defaults = node.host, (Config().run_dir, Config().state_dir)
    linked = [host.ours(name) for name in defaults if host.entry(name).is_symlink()]
    return [
        directory
        # Once each, and an inner one first.
        for directory in sorted({node.paths.run_dir, node.paths.state_dir}, reverse=True)
        if directory.name == "nri-cpuset"
        and directory.is_dir()
        and not directory.is_symlink()
        and directory not in linked
        and not any(path.is_relative_to(directory) for path in precious)
    ]


def _write(path: Path, text: str) -> SetupStep:
    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A crash must not leave half a file for the next boot.
        draft = path.with_name(f".{path.name}.new")
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(0o644)
        draft.replace(path)

    return SetupStep(f"write {path}", write, text)


def _link(link: Path, script: str) -> list[str]:
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(script)
    except OSError as error:  # Some node images have a read-only /usr.
        return [f"skipped ({error.strerror}); add {os.path.dirname(script)} to PATH"]
    return []


def _systemctl(*arguments: str) -> SetupStep:
    def run() -> None:
        systemctl(*arguments)

    return SetupStep(f"run systemctl {' '.join(arguments)}", run)


def _await_unlocked(directory: Path) -> None:
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while is_locked(directory):
        if time.monotonic() > deadline:
            raise UserError(f"{directory} is still locked; delete the chart's pod on this node")
        time.sleep(0.2)


def _await_registration(run_dir: Path) -> list[str]:
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while time.monotonic() < deadline:
        with suppress(UserError):
            status = ask(run_dir, "status")
            if status.get("standby"):
                return ["it stands by until kubelet's static policy is off"]
            if status.get("connected"):
                return [f"registered with {status['runtime']}"]
        time.sleep(0.2)
    raise UserError(f"the daemon has not registered in {REGISTRATION_SECONDS:g} s; {JOURNAL}")


def _release(node: NodeFacts) -> list[str]:
    try:
        ask(node.paths.run_dir, "status")
    except UserError:
        return release_all(node.paths)
    raise UserError("a daemon is still running, and would put its settings back; stop it first")


def _remove_config(path: Path, text: str) -> list[str]:
    path.unlink()
    if path.parent.name == DEFAULT_PATH.parent.name:
        with suppress(OSError):
            path.parent.rmdir()
    # It may have been edited since, and would be lost without a trace.
    return [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
