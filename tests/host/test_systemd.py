import pytest

from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.host.systemd import properties
from nri_plugin.topology.cpuset import CpuSet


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
