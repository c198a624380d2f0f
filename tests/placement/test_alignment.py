import pytest

from nri_plugin.placement.alignment import alignment
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.topology.cpuset import CpuSet

EPYC = load_machine("epyc-genoa-nps1-384")  # 16 CPUs an L3; CPU n and n + 192 share a core.


@pytest.mark.parametrize(
    ("cpus", "wide"),
    [
        pytest.param("1,193", [], id="both threads of a core"),
        pytest.param("1-2,193", [], id="an odd thread needs a core of its own"),
        pytest.param("1-2", ["core"], id="two halves"),
        pytest.param("7-8,199-200", ["l3"], id="across caches though one would do"),
        pytest.param("0-8,192-200", [], id="across caches because it must"),
        pytest.param("95-96,287-288", ["l3", "numa_node", "socket"], id="across sockets"),
        pytest.param("1,193,999", [], id="an offline CPU does not count"),
    ],
)
def test_a_set_is_wide_where_fewer_groups_would_hold_it(cpus, wide):
    spans = alignment(EPYC, CpuSet.parse(cpus))
    assert [boundary for boundary, span in spans.items() if span.spans > span.needs] == wide
