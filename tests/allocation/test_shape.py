import pytest

from nri_plugin.allocation.shape import Role, peak_need
from nri_plugin.placement.resources import Resources

INIT, SIDECAR, APP = Role


@pytest.mark.parametrize(
    ("containers", "need"),
    [
        pytest.param([(2, APP), (3, APP)], 5, id="app containers add up"),
        pytest.param([(4, INIT), (3, INIT), (1, APP)], 4, id="init containers run one at a time"),
        pytest.param([(1, SIDECAR), (2, INIT), (3, APP)], 4, id="a sidecar runs beside the apps"),
        pytest.param([(1, SIDECAR), (4, INIT), (2, APP)], 5, id="and beside later init containers"),
        pytest.param([(4, INIT), (1, SIDECAR), (2, APP)], 4, id="but not beside earlier ones"),
    ],
)
def test_peak_need(containers, need):
    assert peak_need((Resources(amount), role) for amount, role in containers) == Resources(need)


def test_each_resource_has_its_own_peak():
    init, app = Resources(4, 1, {"gpu": 1}), Resources(1, 9, {"pages": 2})
    assert peak_need([(init, INIT), (app, APP)]) == Resources(4, 9, {"gpu": 1, "pages": 2})
