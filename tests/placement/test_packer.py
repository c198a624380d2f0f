import pytest

from nri_plugin.placement.packer import pack
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import (
    bundled,
    bundled_tables,
    cpus,
    enabled,
    place,
    policy,
    vectors_by_machine,
)


@pytest.mark.parametrize("group", vectors_by_machine("take"))
def test_picks_equal_kubelets(group):
    for vector in group:
        machine, available = bundled(vector["machine"]), cpus(vector["available"])
        if "error" in vector:
            rules = policy(topology="none", strategy="kubelet")
            with pytest.raises(Refusal) as refused:
                place(machine, vector["count"], rules, taken=machine.online - available)
            assert refused.value.problem == vector["error"]
        else:
            options = policy(*enabled(vector["options"])).options
            picked = pack(
                bundled_tables(vector["machine"]), available.mask, vector["count"], options
            )
            assert str(CpuSet(picked)) == vector["result"], vector
