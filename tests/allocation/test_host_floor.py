from dataclasses import replace

import pytest

from nri_plugin.allocation.host_floor import host_cpus, host_weight
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import World, rules

cpus = CpuSet.parse


@pytest.mark.parametrize(
    ("reserved", "left", "weight"),
    [
        pytest.param("0", "0", 600, id="half of a last CPU"),
        pytest.param("0", "0-1", 600, id="one of two"),
        pytest.param("0", "0-6", 100, id="one of seven"),
        pytest.param("0-1", "0-7", 200, id="as many as are reserved"),
        pytest.param("0-3", "0-4", 600, id="never more than half"),
    ],
)
def test_the_weight_gives_daemons_their_time_against_pods(reserved, left, weight):
    assert host_weight(rules(reserved=reserved), cpus(left), 600) == weight


def test_daemons_whose_own_cpus_are_all_granted_keep_one_and_not_a_quiet_one():
    world = World()
    low, high = sorted((world.run(name, 2) for name in "ab"), key=min)
    own = low | high
    assert host_cpus(world.books, own | cpus("0")) == cpus("0")
    assert list(host_cpus(world.books, own)) == [max(own)]

    (holder,) = [x for x in world.books.containers.values() if max(own) in x.grant.cpus]
    holder.pod_options = replace(holder.pod_options, quiet=True)
    assert list(host_cpus(world.books, own)) == [max(own - holder.grant.cpus)]

    # The kernel would not let them into a partition, so they go beyond their own CPUs.
    holder.pod_options = replace(holder.pod_options, load_balancing=False)
    assert host_cpus(world.books, holder.grant.cpus) == world.books.pool


def test_isolated_cpus_do_not_count_towards_the_floor():
    world = World(rules(isolated="15"))
    granted = world.run("db", 2)
    assert host_cpus(world.books, granted | cpus("15")) == CpuSet.of([max(granted), 15])
