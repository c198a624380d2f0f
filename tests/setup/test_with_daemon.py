"""`doctor` and `uninstall` beside the real daemon."""

import json

from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import simulated_node


def test_doctor_sees_the_daemon_and_uninstall_gives_the_cpus_back():
    with simulated_node("small-2s-12", {"reservedSystemCPUs": "0"}) as node:
        node.run(make_pod("db", 2))
        checks = {
            each["name"]: each for each in json.loads(node.cli("doctor", "--json").stdout)["checks"]
        }
        assert [checks[name]["verdict"] for name in ("runtime", "nri", "daemon")] == ["ok"] * 3
        assert "still running" in node.cli("uninstall", "--force").stderr

        node.daemon.stop()
        assert "default/db/" in node.cli("uninstall").stderr
        assert len(node.shared_cpus()) == 10
        assert node.cli("uninstall", "--force").returncode == 0
        assert node.shared_cpus() == node.machine.online
