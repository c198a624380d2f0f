"""systemd, as far as cgroups go: unit properties over D-Bus, drop-ins, and reloads.

It keeps its records where the real one does, and at a reload knows only what they say.
"""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jeepney import HeaderFields, Message, Parser, new_error, new_method_return

from nri_plugin.allocation.cgroup_paths import pod_cgroup
from nri_plugin.host.cgroups import DEFAULT_WEIGHT
from nri_plugin.simulation.cgroups import CgroupTree
from nri_plugin.simulation.files import write_files
from nri_plugin.simulation.host import HostTree
from nri_plugin.topology.cpuset import CpuSet

BUS, PRIVATE = "run/dbus/system_bus_socket", "run/systemd/private"
HOST_UNITS = ("system.slice", "user.slice", "init.scope", "machine.slice")

_SEARCH_PATH = (
    "etc/systemd/system.control",
    "run/systemd/system.control",
    "run/systemd/transient",
    "etc/systemd/system",
    "run/systemd/system",
)
_INFINITY = 2**64 - 1


class AssertionFailed(Exception):
    """systemd will not start a slice, so kubelet cannot start its pod and tries again later."""


class StandInSystemd:
    """Takes charge of a host's cgroups. It answers once `listen` has been called."""

    def __init__(self, host: HostTree, version: str = "257.9-1") -> None:
        self.version = version
        self.calls: list[tuple[str, str]] = []
        """The unit and the name of each property that has been set over D-Bus."""
        self.given: list[CpuSet] = []
        self.allowed: dict[str, CpuSet] = {}
        """The `AllowedCPUs` that was last set on each unit."""
        self.hang_ups = 0
        """How many of the next calls end in a closed connection."""
        self.denials: int | None = None
        """Set this to 0 to have the bus refuse its clients, as AppArmor can, and count that."""
        self.responsive = threading.Event()
        self.responsive.set()
        self._root, self._cgroups = host.root, host.cgroups
        self._busy = threading.RLock()
        for directory in ("systemd/system", "dbus"):
            (host.root / "run" / directory).mkdir(parents=True)
        for unit in HOST_UNITS:
            host.cgroups.make_unit(unit)
        host.cgroups.files_of_new_pod = self._start_slice

    def listen(self, path: str = BUS) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._root / path))
        listener.listen()
        threading.Thread(target=self._accept, args=[listener, path], daemon=True).start()

    def set_property(self, cgroup: str, key: str, value: object, *, runtime: bool = True) -> None:
        """Set `AllowedCPUs` or `CPUWeight`, as `systemctl set-property` does."""
        with self._busy:
            unit = cgroup.rpartition("/")[2]
            is_transient = "kubepods" in unit or unit.endswith(".scope")
            place = _SEARCH_PATH[2 if is_transient else 1 if runtime else 0]
            text = f"{key}=\n{key}={str(value).replace(',', ' ')}"
            write_files(self._root / place / f"{unit}.d", {f"50-{key}.conf": text})
            self._apply(cgroup, {key: str(value)})

    def reload(self) -> None:
        """Write every unit's cpuset anew, and each container's quota, from its files."""
        with self._busy:
            for cgroup in _below(self._cgroups):
                own = self._cgroups.from_runtime.get(cgroup, {})
                is_host = "kubepods" not in cgroup
                defaults = {"AllowedCPUs": "", **({"CPUWeight": ""} if is_host else {})}
                self._apply(cgroup, defaults | own | self.settings(cgroup.rpartition("/")[2]))

    def settings(self, unit: str) -> dict[str, str]:
        """Read a unit's drop-ins. Of those with one name, only the most specific counts."""
        stem, _, kind = unit.rpartition(".")
        prefixes = [f"{stem[: at + 1]}.{kind}" for at, sign in enumerate(stem) if sign == "-"]
        files: dict[str, Path] = {}
        for place in _SEARCH_PATH:
            for name in (unit, *reversed(prefixes)):
                for file in (self._root / place / f"{name}.d").glob("*.conf"):
                    files.setdefault(file.name, file)
        settings: dict[str, str] = {}
        for name in sorted(files):
            for line in files[name].read_text().splitlines():
                key, equals, value = line.partition("=")
                if equals and not key.startswith("#"):
                    adds = key == "AllowedCPUs" and value and settings.get(key)
                    settings[key] = f"{settings[key]},{value}" if adds else value
        return settings

    def _start_slice(self, cgroup: str) -> dict[str, object]:
        if not cgroup.endswith(".slice"):
            return {}
        settings = self.settings(cgroup.rpartition("/")[2])
        # A link into /proc leads to the real one, where the daemon's process is.
        if (path := settings.get("AssertPathExists")) and not os.path.exists(f"{self._root}{path}"):
            raise AssertionFailed(f"{path} does not exist")
        return {"cpuset.cpus": _cpus(settings.get("AllowedCPUs", ""))}

    def _apply(self, cgroup: str, settings: dict[str, str]) -> None:
        if "AllowedCPUs" in settings:
            self._cgroups.write(cgroup, "cpuset.cpus", _cpus(settings["AllowedCPUs"]))
        if "CPUWeight" in settings:
            self._cgroups.write(cgroup, "cpu.weight", settings["CPUWeight"] or DEFAULT_WEIGHT)
        if "CPUQuota" in settings:
            self._cgroups.set_quota(cgroup, int(settings["CPUQuota"] or 0))

    def _accept(self, listener: socket.socket, path: str) -> None:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._serve, args=[connection, path], daemon=True).start()

    def _serve(self, connection: socket.socket, path: str) -> None:
        with connection, connection.makefile("rb") as stream, suppress(OSError):
            stream.readline()
            connection.sendall(b"OK 00\r\n")
            stream.readline()
            parser = Parser()
            while data := stream.read1(4096):
                for call in parser.feed(data):
                    connection.sendall(self._answer(call, path).serialise(1))

    def _answer(self, call: Message, socket_path: str) -> Message:
        member = call.header.fields[HeaderFields.member]
        if member == "Hello" and socket_path == PRIVATE:
            return new_error(call, "org.freedesktop.DBus.Error.UnknownObject")
        if member == "Hello" and self.denials is not None:
            self.denials += 1
            return new_error(call, "org.freedesktop.DBus.Error.AccessDenied")
        if member == "Hello":
            return new_method_return(call, "s", (":1.1",))
        self.responsive.wait()
        if self.hang_ups:
            self.hang_ups -= 1
            raise ConnectionResetError
        if member == "Get":
            return new_method_return(call, "v", (("s", self.version),))
        if member == "ListJobs":
            return new_method_return(call, "a(usssoo)", ([],))
        unit, runtime, properties = call.body
        cgroup = _cgroup_of(unit, self._cgroups)
        if cgroup and runtime:
            with suppress(FileNotFoundError):  # Its pod may end meanwhile, in another thread.
                for name, (_, value) in properties:
                    self._take_property(unit, cgroup, name, value)
                return new_method_return(call)
        return new_error(call, "org.freedesktop.systemd1.NoSuchUnit", "s", ("not found",))

    def _take_property(self, unit: str, cgroup: str, name: str, value: Any) -> None:
        self.calls.append((unit, name))
        if name == "AllowedCPUs":
            cpus = CpuSet(int.from_bytes(value, "little"))
            self.set_property(cgroup, name, cpus)
            self.allowed[unit] = cpus
            self.given.append(cpus)
        elif name == "CPUWeight":
            self.set_property(cgroup, name, "" if value == _INFINITY else value)
        else:
            self._cgroups.set_quota_per_second(cgroup, None if value == _INFINITY else value)


def _cpus(listed: str) -> CpuSet:
    return CpuSet.parse(listed.replace(" ", ","))


def _cgroup_of(unit: str, cgroups: CgroupTree) -> str:
    """Find a unit's cgroup. A pod's is named by its slice, which spares a search of all."""
    if (cgroup := pod_cgroup(unit)[1]) and (cgroups.root / cgroup).exists():
        return cgroup
    return next((each for each in _below(cgroups) if f"/{each}".endswith(f"/{unit}")), "")


def _below(cgroups: CgroupTree) -> Iterator[str]:
    """Yield every cgroup, level by level."""
    level = [""]
    while level:
        found = []
        for above in level:
            _, children, _ = next(os.walk(cgroups.root / above), ("", [], []))
            found += [f"{above}/{name}".lstrip("/") for name in children]
        yield from (level := found)
