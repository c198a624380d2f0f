"""Reading a kubeconfig: which server it names, and how it logs in there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from nri_plugin.config.paths import HostPaths
from nri_plugin.config.schema import MAX_BYTES, SERVICE_ACCOUNT_DIR
from nri_plugin.config.userfile import read_bounded
from nri_plugin.errors import UserError

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True, slots=True)
class Login:
    """A kubeconfig's current cluster and user. Their files are named as this process opens them."""

    cluster: dict[str, Any]
    user: dict[str, Any]

    @property
    def runs_program(self) -> bool:
        return "exec" in self.user or "auth-provider" in self.user

    @property
    def files(self) -> list[Path]:
        both = self.cluster | self.user
        return [Path(both[key]) for key in _FILE_KEYS if key in both]


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""


class _Entry(msgspec.Struct):
    name: str
    context: _Context = msgspec.field(default_factory=_Context)
    cluster: dict[str, Any] = {}
    user: dict[str, Any] = {}


class _File(msgspec.Struct, rename="kebab"):
    current_context: str = ""
    contexts: list[_Entry] | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None


def read_login(host: HostPaths, name: Path, *others: Path, context: str = "") -> Login:
    """Read the host's kubeconfig `name`, or raise UserError. Links are followed anew each time.

    As with kubectl, `others` supply the entries that it lacks.
    """
    files = {each: _read_file(host, each) for each in (name, *others)}

    def entry(kind: str, section: str, wanted: str) -> tuple[Path, _Entry]:
        for path, file in files.items():
            for each in getattr(file, section) or ():
                if each.name == wanted:
                    return path.parent, each
        raise UserError(f"{':'.join(map(str, files))} has no {kind} {wanted!r}")

    def located(kind: str, wanted: str) -> dict[str, Any]:
        directory, found = entry(kind, f"{kind}s", wanted)
        return {
            key: str(host.ours(directory / str(value))) if key in _FILE_KEYS else value
            for key, value in getattr(found, kind).items()
            if value
        }

    current = next((each.current_context for each in files.values() if each.current_context), "")
    _, chosen = entry("context" if context else "current context", "contexts", context or current)
    cluster = located("cluster", chosen.context.cluster)
    if "server" not in cluster:
        raise UserError(f"{name} names no server")
    user = located("user", chosen.context.user)
    if "token" in user:
        user["token"] = str(user["token"]).strip()  # A block scalar ends in a newline.
    return Login(cluster, user)


def _read_file(host: HostPaths, name: Path) -> _File:
    try:
        return msgspec.convert(yaml.safe_load(read_bounded(host.ours(name), MAX_BYTES)), _File)
    except (yaml.YAMLError, RecursionError):
        # The parser's message quotes the line, which may hold a secret.
        raise UserError(f"{name} is not valid YAML") from None
    except msgspec.ValidationError as error:
        raise UserError(f"{name} is not a kubeconfig: {error}") from error


def service_account_login() -> Login:
    """Return the login of the pod in which we run, or raise UserError."""
    address, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (address and port):
        raise UserError("kubeconfig is serviceAccount, but KUBERNETES_SERVICE_HOST is not set")
    server = f"https://[{address}]:{port}" if ":" in address else f"https://{address}:{port}"
    return Login(
        {"server": server, "certificate-authority": str(SERVICE_ACCOUNT_DIR / "ca.crt")},
        {"tokenFile": str(SERVICE_ACCOUNT_DIR / "token")},
    )
