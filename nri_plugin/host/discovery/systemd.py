"""What systemd's files say about a service, which need not be running."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from nri_plugin.errors import UserError
from nri_plugin.host.discovery.files import HostFiles

_DIRECTORIES = (
    "/etc/systemd",
    "/run/systemd",
    "/usr/local/lib/systemd",
    "/usr/lib/systemd",
    "/lib/systemd",
)


@dataclass(frozen=True, slots=True)
class UnitSetting:
    value: str
    file: str


def unit_files(host: HostFiles, unit: str) -> list[str]:
    """List the unit's file, then its drop-ins in the order that they apply."""
    return _with_drop_ins(host, f"system/{unit}")


def manager_files(host: HostFiles) -> list[str]:
    return _with_drop_ins(host, "system.conf")


def _with_drop_ins(host: HostFiles, name: str) -> list[str]:
    paths = [f"{directory}/{name}" for directory in _DIRECTORIES]
    drop_ins = {
        os.path.basename(file): file
        for path in reversed(paths)
        for file in host.glob(f"{path}.d/*.conf")
    }
    return [*list(filter(host.has, paths))[:1], *(drop_ins[key] for key in sorted(drop_ins))]


def settings_of(host: HostFiles, files: Iterable[str], key: str) -> list[UnitSetting]:
    """Return the values of a key that may repeat. An empty one forgets those before it."""
    found: list[UnitSetting] = []
    for file in files:
        for name, value in _assignments(host.text(file)):
            if name == key:
                found = [*found, UnitSetting(value, file)] if value else []
    return found


def command_line(host: HostFiles, unit: str) -> list[str]:
    """Return the service's command with its variables filled in, or none without such a unit."""
    files = unit_files(host, unit)
    environment: dict[str, str] = {}
    for setting in settings_of(host, files, "Environment"):
        environment |= dict(word.partition("=")[::2] for word in _words(setting))
    for setting in settings_of(host, files, "EnvironmentFile"):
        file = setting.value.removeprefix("-").replace("%N", unit.removesuffix(".service"))
        for name, value in _assignments(host.text(file)):
            environment[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)

    def value_of(match: re.Match[str]) -> str:
        return environment.get(match[1], "")

    command = []
    for setting in settings_of(host, files, "ExecStart")[-1:]:
        for word in _words(setting):
            # `$NAME` is split into words; `${NAME}` is not.
            if match := re.fullmatch(r"\$(\w+)", word):
                command += _words(UnitSetting(value_of(match), setting.file))
            else:
                command.append(re.sub(r"\$\{(\w+)\}", value_of, word).replace("%%", "%"))
    return command


def _assignments(text: str) -> list[tuple[str, str]]:
    lines = (line.strip() for line in text.splitlines())
    joined = "\n".join(line for line in lines if not line.startswith(("#", ";")))
    parts = (line.partition("=") for line in re.sub(r"\\(\n|\Z)", " ", joined).splitlines())
    return [(name.strip(), value.strip()) for name, equals, value in parts if equals]


def _words(setting: UnitSetting) -> list[str]:
    try:
        return shlex.split(setting.value)
    except ValueError as error:
        raise UserError(f"{setting.file}: cannot read the command line: {error}") from error
