"""These tests run the real daemon, in a process of its own, against the stand-in runtime."""

from contextlib import ExitStack

import pytest

from nri_plugin.simulation.node import simulated_node
from tests.allocation.world import M16
from tests.daemon.support import copy_credentials


@pytest.fixture
def make_node():
    nodes = []
    with ExitStack() as stack:

        def make(machine=M16, config=None, start=True, **options):
            settings = {"reservedSystemCPUs": "0", **(config or {})}
            node = stack.enter_context(simulated_node(machine, settings, start=False, **options))
            nodes.append(node)
            if "kubeconfig" in settings:
                copy_credentials(node, settings["kubeconfig"])
            if start:
                node.daemon.start()
            return node

        yield make
        for node in nodes:
            if (node.directory / "log").exists():
                print(node.daemon.log)
                assert "Traceback" not in node.daemon.log


@pytest.fixture
def node(make_node):
    return make_node()
