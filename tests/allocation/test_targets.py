from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.targets import Targets
from tests.allocation.world import M16, World, rules

QOS = {"kubepods/burstable", "kubepods/besteffort"}


def revision_after_deleting(world, name):
    targets = Targets()
    targets.revise(world.books, world.books.pods)
    world.delete(name)
    return targets.revise(world.books, [name])


def test_a_move_of_the_pool_revises_only_the_pods_that_run_in_it():
    world = World()
    for name, count in {"exclusive": 2, "fractional": 0.5, "leaving": 2}.items():
        world.run(name, count)
    revision = revision_after_deleting(world, "leaving")
    assert revision.settings == dict.fromkeys(QOS, Setting(world.books.pool))
    assert revision.followers == {"kubepods/podfractional": Setting(world.books.pool)}
    assert revision.dropped == ["kubepods/podleaving", "kubepods/podleaving/s-leaving"]


def test_with_no_reserved_cpu_in_the_pool_for_pause_every_pod_follows_the_pool():
    world = World(rules(M16, "0", "strict-cpu-reservation"))
    owned = world.run("staying", 2)
    world.run("leaving", 2)
    revision = revision_after_deleting(world, "leaving")
    assert revision.followers["kubepods/podstaying"].cpus == owned | world.books.pool


def test_a_move_of_the_pool_leaves_the_shared_neighbours_of_an_exclusive_container_alone():
    world = World()
    world.pod("many", 7)
    for number in range(50):
        world.run(f"many/shared-{number}", 0.1)
    owned = world.run("many", 2)
    world.run("leaving", 2)
    revision = revision_after_deleting(world, "leaving")
    assert (revision.settings.keys(), revision.followers.keys()) == (QOS, {"kubepods/podmany"})
    assert world.cpus("many/shared-0") == world.books.rules.machine.online - owned
