"""A healthy kubeadm node, as a directory tree."""

import socket
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from nri_plugin.cli import main
from nri_plugin.setup.service_unit import Installation
from tests.setup.support import SCRIPT
from tests.trees import eight_cpus, write_tree

HEALTHY = eight_cpus() | {
    "sys/fs/cgroup/cgroup.controllers": "cpuset cpu memory",
    "sys/fs/cgroup/kubepods.slice/cgroup.procs": "",
    "proc/sys/kernel/osrelease": "6.12.0-1-amd64",
    "proc/7/cmdline": "/usr/bin/containerd\0",
    "proc/7/status": "Cpus_allowed_list:\t0-7\n",
    "proc/9/cmdline": "/usr/bin/kubelet\0--config=/etc/kubernetes/kubelet.yaml\0",
    "etc/kubernetes/kubelet.yaml": "reservedSystemCPUs: 0,4",
    "usr/bin/containerd": "#!/bin/sh\necho containerd github.com/containerd/containerd/v2 v2.1.4",
    "usr/bin/runc": "#!/bin/sh\necho runc version 1.1.15",
}


class Tree:
    def __init__(self, root, runtime):
        self.root, self.runtime = root, runtime
        self.config = root.parent / "outside.yaml"
        self.configure("")

    def configure(self, text):
        self.config.write_text(f"hostRoot: {self.root}\n{text}")

    def write(self, files):
        write_tree(self.root, files)

    def run(self, *arguments):
        command = [*arguments, "--config", str(self.config)]
        return CliRunner().invoke(main, command, catch_exceptions=False)

    def files(self):
        return {
            str(path.relative_to(self.root)): path.is_symlink() or path.read_text()
            for path in self.root.rglob("*")
            if path.is_file() or path.is_symlink()
        }


@pytest.fixture(autouse=True)
def installed_at(monkeypatch):
    def move(script):
        installation = Installation([script], [Path(script)])
        monkeypatch.setattr(Installation, "running", lambda: installation)

    move(SCRIPT)
    return move


@pytest.fixture
def tree():
    # pytest's own directories are too long for a socket's path.
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as runtime:
        root = write_tree(Path(directory, "host"), HEALTHY)
        (root / "var/run/nri").mkdir(parents=True)
        runtime.bind(str(root / "var/run/nri/nri.sock"))
        runtime.listen(16)
        yield Tree(root, runtime)
