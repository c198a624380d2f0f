import pytest

from nri_plugin.control.client import ask
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.cli.test_explain import explained
from tests.placement.support import TWO_L3S, TWO_NODES

SECOND_L3 = CpuSet.parse("4-7,12-15")


def hemmed_in(node, **annotations):
    """Start a pod of 2 in the first L3, and fill the rest of that."""
    asks = {f"nri-cpuset/{key}": value for key, value in annotations.items()}
    pod = node.run(make_pod("db", 2, annotations=asks))
    assert not (pod.cpus() | node.run(make_pod("neighbour", 5)).cpus()) & SECOND_L3
    return pod


@pytest.mark.parametrize("isolation", ["none", "partition"])
def test_a_growth_moves_to_one_l3_and_gives_its_old_cpus_back(make_node, isolation):
    node = make_node(TWO_L3S, {"hostIsolation": isolation}, partitions=True)
    pod = hemmed_in(node, retain="false")
    before = pod.cpus()
    assert pod.resize(cpus=4)
    after = pod.cpus()
    assert len(after) == 4
    assert after <= SECOND_L3
    assert before <= node.shared_cpus() <= TWO_L3S.online - after
    if isolation == "partition":
        assert before <= node.cgroups.effective_cpus("system.slice") <= TWO_L3S.online - after
    node.daemon.kill()
    node.daemon.start()
    assert pod.resize(memory=2**27)
    assert pod.cpus() == after


@pytest.mark.parametrize("policy", ["best-effort", "single-numa-node"])
def test_explain_says_when_a_move_would_help(make_node, policy):
    def tighter():
        return ask(node.run_dir, "explain", subject="default/db/app").get("tighter_fit")

    node = make_node(TWO_L3S if policy == "best-effort" else TWO_NODES)
    pod = hemmed_in(node, **{"topology-policy": policy})
    assert not tighter()
    assert bool(pod.resize(cpus=4)) == (policy == "best-effort")
    assert len(CpuSet.parse(tighter()) & SECOND_L3) == 4
    assert f"could move it to CPUs {tighter()}." in explained(node, "db")
