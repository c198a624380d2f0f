from contextlib import ExitStack

import pytest

from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.systemd import StandInSystemd
from tests.allocation.world import M16


@pytest.fixture
def under_systemd():
    """Make a node whose cgroups are a stand-in systemd's, and return both."""
    nodes = []
    with ExitStack() as stack:

        def make(config=None, machine=M16, *, start=True, version="257.9-1", **kubelet):
            settings = {"reservedSystemCPUs": "0", **(config or {})}
            node = stack.enter_context(simulated_node(machine, settings, start=False, **kubelet))
            systemd = StandInSystemd(node.host, version)
            systemd.listen()
            nodes.append(node)
            if start:
                node.daemon.start()
            return node, systemd

        yield make
        for node in nodes:
            print(node.daemon.log)
            assert "Traceback" not in node.daemon.log
