from nri_plugin.allocation.conditions import ConditionType
from nri_plugin.allocation.events import Kind
from tests.allocation.world import M16, World, rules


def test_a_reserved_cpu_is_reported_through_a_growth_and_until_it_is_given_up():
    world = World()
    world.run("a", 1)
    added = world.resize("a", 2) - world.container("a").grant.order[0]
    world.reload(rules(M16, str(added)))
    world.resize("a", 4)
    assert world.conditions("a") == {ConditionType.RESERVED_CPU: f"stays on reserved CPUs {added}"}
    assert world.kinds("a").count(Kind.DEGRADED) == 1
    world.resize("a", 1)
    assert world.conditions("a") == {}


def test_two_conditions_do_not_overwrite_each_other():
    world = World()
    owned = world.run("a", 2)
    world.down = True
    world.resize("a", 99)
    world.restart(new_rules=rules(M16, str(owned.lowest)))
    assert set(world.conditions("a")) == {ConditionType.WRONG_SIZE, ConditionType.RESERVED_CPU}


def test_running_shared_for_a_neighbours_sake_is_still_reported_after_a_restart():
    world = World()
    world.pod("a", 4)
    for name in ("a/one", "a/two"):
        world.run(name, 4)
    world.restart()
    assert set(world.conditions("a/two")) == {ConditionType.POD_LEVEL}


def test_only_the_annotation_in_conflict_yields_and_that_is_reported():
    world = World(rules(M16, "0,8"))
    world.pod("a", 2, cpu_options="distribute-cpus-across-cores", exclusive="false")
    world.run("a", 2)
    world.restart(new_rules=rules(M16, "0,8", "full-pcpus-only"))
    assert world.cpus("a") == M16.online
    assert "cpu-options" in world.conditions("a")[ConditionType.IGNORED_ANNOTATION]
    world.reload(rules(M16, "0,8"))
    assert world.conditions("a") == {}
