import pytest

from nri_plugin.errors import UserError
from nri_plugin.simulation.node import simulated_node


def test_a_daemon_that_cannot_start_says_why():
    with (
        pytest.raises(UserError, match="reservedSystemCPUs names 99"),
        simulated_node("small-2s-12", {"reservedSystemCPUs": "99"}),
    ):
        pass
