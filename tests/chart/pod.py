"""The chart's containers on a stand-in node, with directories for their volumes."""

import json
import os
import subprocess
from pathlib import Path

from nri_plugin.config.schema import KEYS
from nri_plugin.simulation.node import COMMAND
from tests.daemon.support import wait_until


class ChartPod:
    """Makes `node.daemon` the supervisor. The node's config becomes the chart's default one."""

    def __init__(self, node):
        self.node, self.configs = node, node.directory / "configs"
        self.readiness = node.directory / "own/readiness"
        self.config = self.readiness.with_name("config.yaml")
        for directory in (self.configs, self.readiness.parent):
            directory.mkdir()
        settings = json.loads(node.config_path.read_text())
        self.fixed = {key: settings.pop(key) for key in list(settings) if KEYS[key].needs_restart}
        self._base = settings
        self.set_config("default")
        node.daemon.command = self.command(
            "supervise", f"--configs={self.configs}", f"--hold={node.state_dir}"
        )
        node.daemon.environment["NRI_CPUSET_READINESS"] = str(self.readiness)

    def command(self, name, *arguments):
        return [*COMMAND, "chart", name, f"--fixed={json.dumps(self.fixed)}", *arguments]

    def run(self, *command):
        environment = self.node.daemon.environment
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    def set_config(self, name, **settings):
        draft = self.configs / ".draft"
        draft.write_text(json.dumps(self._base | settings))
        draft.replace(self.configs / f"{name}.yaml")

    def says(self, words):
        wait_until(lambda: self.readiness.exists() and words in self.readiness.read_text())

    def ready(self):
        wait_until(lambda: self.readiness.exists() and self.readiness.read_text() == "ready\n")

    def daemon_pid(self):
        pid = self.node.daemon.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def signal_daemon(self, number):
        os.kill(self.daemon_pid(), number)

    def stop(self):
        if self.node.daemon.running:
            self.node.daemon.signal(15)
            assert self.node.daemon.wait(60) == 0

    def enable_service(self):
        link = self.node.host.root / "etc/systemd/system/multi-user.target.wants/nri-cpuset.service"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("/etc/systemd/system/nri-cpuset.service")
        return link
