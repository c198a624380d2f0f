from functools import reduce

import pytest

from nri_plugin.engine.mode import Mode, Trigger

SYNC, LOST, ON, OFF = Trigger


@pytest.mark.parametrize(
    ("triggers", "connected", "standby", "enforcing"),
    [
        pytest.param([LOST], False, False, False, id="nothing is enforced before a Synchronize"),
        pytest.param([SYNC], True, False, True, id="active"),
        pytest.param([SYNC, LOST], False, False, True, id="the books outlast the connection"),
        pytest.param([ON], False, True, False, id="a start under the static policy"),
        pytest.param([ON, SYNC], True, True, False, id="a Synchronize does not end a standby"),
        pytest.param([SYNC, ON, LOST], False, True, False, id="nor does a lost connection"),
        pytest.param([SYNC, ON, OFF], False, False, False, id="taking over needs a fresh list"),
        pytest.param([SYNC, ON, OFF, LOST, SYNC], True, False, True, id="and then it is active"),
    ],
)
def test_transitions(triggers, connected, standby, enforcing):
    mode = reduce(Mode.after, triggers, Mode.STARTING)
    assert (mode.connected, mode.standby, mode.enforcing) == (connected, standby, enforcing)
