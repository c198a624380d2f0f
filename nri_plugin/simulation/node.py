"""A whole node in a temporary directory: the host's files, the runtime and the real daemon.

with simulated_node("small-2s-12", {"reservedSystemCPUs": "0"}) as node:
    pod = node.run(make_pod("db", 2))
    pod.resize(cpus=4)
    node.daemon.restart()
    print(pod.cpus(), node.cli("status").stdout)
"""

from __future__ import annotations

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from nri_plugin.allocation.runtimes import CONTAINERD, CRI_O
from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.manifests.cri import DEFAULT_CFS, Cfs
from nri_plugin.manifests.pod import PodManifest
from nri_plugin.simulation.cgroups import Driver
from nri_plugin.simulation.host import HostTree
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.simulation.pod import Pod
from nri_plugin.simulation.process import PluginProcess
from nri_plugin.simulation.runtime import DEFAULT_VERSION, Runtime
from nri_plugin.simulation.waiting import wait_until
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine

# -P keeps the current directory off the module path.
COMMAND = (sys.executable, "-P", "-m", "nri_plugin")
_CRI_O_VERSION = "1.36.0"
_LOOPBACK = "127.0.0.1"
# A socket's path has 107 bytes at most, and kubelet's lies 70 below the directory chosen here.
_LONGEST_PARENT = 36
_RECONNECT_TIMEOUT_S = 60.0
_ROOM_BYTES = 1 << 30


class SimulatedNode:
    """Runs pods as kubelet would, and gives access to the daemon and to what it has written."""

    def __init__(self, directory: Path, host: HostTree, runtime: Runtime) -> None:
        self.directory = directory
        self.host = host
        self.machine = host.machine
        self.cgroups = host.cgroups
        self.runtime = runtime
        self.port = runtime.port
        self.config_path = directory / "config.yaml"
        self.run_dir = directory / "run"
        self.state_dir = directory / "state"
        self.metrics_port = _free_port()
        self.daemon = PluginProcess(
            [*COMMAND, "run", "--config", str(self.config_path)], directory / "log", self.port
        )

    def configure(self, settings: Mapping[str, object]) -> None:
        """Write the config file anew: the node's own paths, and these keys."""
        own = {
            "hostRoot": str(self.host.root),
            "nriSocket": str(self.port.path),
            "runDir": str(self.run_dir),
            "stateDir": str(self.state_dir),
            "metricsAddress": f"{_LOOPBACK}:{self.metrics_port}",
        }
        self.config_path.write_text(json.dumps({**own, **settings}, indent=2))

    def add(
        self,
        manifest: PodManifest,
        devices: Mapping[str, Sequence[Device]] | None = None,
        *,
        gvisor: bool = False,
    ) -> Pod:
        """Start the pod's sandbox, and none of its containers."""
        return Pod(self.runtime, manifest, devices, self.host.cfs, gvisor)

    def run(
        self,
        manifest: PodManifest,
        devices: Mapping[str, Sequence[Device]] | None = None,
        *,
        gvisor: bool = False,
    ) -> Pod:
        pod = self.add(manifest, devices, gvisor=gvisor)
        pod.start()
        return pod

    def shared_cpus(self) -> CpuSet:
        """Return the CPUs on which a Burstable container would run."""
        return self.cgroups.effective_cpus(self.cgroups.qos_cgroup(Qos.BURSTABLE))

    def reconnect(self) -> None:
        """Hang up on the plugin, and wait until it is back."""
        self.port.disconnect()
        wait_until(lambda: self.port.connected)

    def restart_runtime(self) -> None:
        """Restart the runtime, and wait for a running daemon to come back."""
        self.runtime.restart()
        wait_until(lambda: self.port.connected or not self.daemon.running, _RECONNECT_TIMEOUT_S)

    def reboot(self, start: bool = True) -> None:
        """Cut the power and boot again. `stateDir` stays; `runDir` and all processes go.

        Each pod comes back, under its uid, at its own `start()`.
        """
        self.daemon.kill()
        self.port.disconnect()
        self.runtime.lose_processes()
        self.host.reboot()
        shutil.rmtree(self.run_dir, ignore_errors=True)
        if start:
            self.daemon.start()

    def cli(
        self, command: str, *arguments: str, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """Run `nri-cpuset COMMAND` against this node."""
        return subprocess.run(
            [*COMMAND, command, "--config", str(self.config_path), *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )

    def http_get(self, path: str = "/metrics") -> tuple[int, str]:
        with closing(http.client.HTTPConnection(_LOOPBACK, self.metrics_port, timeout=10)) as web:
            web.request("GET", path)
            response = web.getresponse()
            return response.status, response.read().decode()


@contextmanager
def simulated_node(
    machine: Machine | str,
    config: Mapping[str, object] | None = None,
    *,
    driver: Driver = Driver.SYSTEMD,
    containerd: str = DEFAULT_VERSION,
    cri_o: bool = False,
    crun: bool = False,
    partitions: bool = False,
    cfs: Cfs = DEFAULT_CFS,
    cgroup_root: str = "",
    start: bool = True,
) -> Iterator[SimulatedNode]:
    """Make a node. Without `start`, it has no plugin until `node.daemon.start()`.

    `driver`, `cfs` and `cgroup_root`, such as `/kubelet`, are kubelet's settings.
    """
    if isinstance(machine, str):
        machine = load_machine(machine)
    with tempfile.TemporaryDirectory(prefix="nri-", dir=_parent_directory()) as name:
        directory = Path(name)
        host = HostTree(directory / "host", machine, driver, partitions, cfs, cgroup_root)
        version, profile = (_CRI_O_VERSION, CRI_O) if cri_o else (containerd, CONTAINERD)
        runtime = Runtime(directory / "nri.sock", host.cgroups, version, profile, crun)
        with closing(runtime.port):
            node = SimulatedNode(directory, host, runtime)
            node.configure(config or {})
            try:
                if start:
                    node.daemon.start()
                yield node
            finally:
                node.daemon.kill()


def _parent_directory() -> str:
    # sysfs, cgroups and `runDir` are all in memory on a real node.
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > _ROOM_BYTES:
        return "/dev/shm"
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= _LONGEST_PARENT else "/tmp"


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as server:
        port: int = server.getsockname()[1]
        return port
