import asyncio

import pytest

from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.systemd import Systemd, properties
from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.systemd import BUS, PRIVATE, StandInSystemd
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M16


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        pytest.param(Setting(), {}, id="what is empty is left alone"),
        pytest.param(
            Setting(CpuSet.parse("0,9"), CpuSet.parse("1")),
            {"AllowedCPUs": ("ay", b"\x01\x02"), "AllowedMemoryNodes": ("ay", b"\x02")},
            id="masks start with the lowest byte",
        ),
        pytest.param(
            Setting(quota=25_000, period=50_000),
            {"CPUQuotaPerSecUSec": ("t", 500_000)},
            id="a quota is for a second, whatever the period",
        ),
        pytest.param(
            Setting(quota=UNLIMITED),
            {"CPUQuotaPerSecUSec": ("t", 2**64 - 1)},
            id="none is infinity",
        ),
    ],
)
def test_properties(setting, expected):
    assert dict(properties(setting)) == expected


def test_a_bus_that_denies_us_is_not_asked_again():
    with simulated_node(M16, start=False) as node:
        stand_in = StandInSystemd(node.host)
        stand_in.denials = 0
        stand_in.listen(BUS)
        stand_in.listen(PRIVATE)

        async def ask_thrice():
            systemd = Systemd(HostPaths(node.host.root))
            return [await systemd.version() for _ in range(3)]

        assert (asyncio.run(ask_thrice()), stand_in.denials) == ([257] * 3, 1)
