import sys

import pytest

from nri_plugin.errors import UserError
from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.waiting import wait_until


def test_a_daemon_that_cannot_start_says_why():
    with (
        pytest.raises(UserError, match="reservedSystemCPUs names 99"),
        simulated_node("small-2s-12", {"reservedSystemCPUs": "99"}),
    ):
        pass


def test_a_kill_does_not_fall_within_a_write_to_a_cgroup(node):
    file = node.cgroups.root / "cgroup.subtree_control"
    script = f"import time\nwith open({str(file)!r}, 'w') as f: time.sleep(0.3); f.write('x\\n')"
    node.daemon.command = [sys.executable, "-c", f"{script}\ntime.sleep(60)"]
    before = file.read_text()
    node.daemon.start(wait=False)
    wait_until(lambda: file.read_text() != before)
    node.daemon.kill()
    assert file.read_text() == "x\n"
