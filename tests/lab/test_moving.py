import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import manifest

pytestmark = pytest.mark.lab


@pytest.mark.every_suite
def test_a_growth_that_need_not_retain_moves_to_the_other_node_with_its_partition(node):
    node.configure(reservedSystemCPUs="0-1", hostIsolation="partition")
    (pod,) = node.run(manifest("db", 2, annotations={"retain": "false"}))
    (neighbour,) = node.run(manifest("neighbour", 4))
    assert pod.cpus() | neighbour.cpus() == set(range(2, 8))

    moved = pod.resize(4)
    assert moved == set(range(8, 12))
    assert pod.status()["restartCount"] == 0
    eventually(lambda: node.pool() == ALL - moved - neighbour.cpus())
    eventually(lambda: node.sh(f"cat {pod.scope()}/cpuset.cpus.partition") == "root")
