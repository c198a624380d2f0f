import asyncio

import pytest

from nri_plugin.devices.locator import Locator
from nri_plugin.simulation.kubelet import StandInKubelet
from tests.devices.device_tree import device_tree, places
from tests.devices.support import APP, LONG, POD


@pytest.fixture
def tree():
    with device_tree() as tree:
        yield tree


@pytest.fixture
def kubelet(tree):
    with StandInKubelet(tree.config.kubelet_root) as kubelet:
        yield kubelet


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def locator(tree, run):
    locator = Locator(tree.config)
    yield locator
    locator.close()


@pytest.fixture
def find(locator, run):
    def find(pod=POD, container=APP, near=(), timeout=LONG):
        found = run(locator.find(pod, container, near, timeout))
        return places(found.localities), found.unknown

    return find
