from nri_plugin.allocation import lifecycle
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.targets import Targets
from tests.allocation.world import World

QOS = {"kubepods/burstable", "kubepods/besteffort"}


def revision_after_deleting(world, name, *, partitioned):
    targets, books = Targets(world.books), world.books
    targets.touched = dict(books.pods)
    targets.revise(partitioned=partitioned)
    lifecycle.stop_sandbox(books, name, f"s-{name}")
    targets.touched = books.touched
    return targets, targets.revise(partitioned=partitioned)


def test_a_move_of_the_pool_revises_only_the_pods_that_run_in_it():
    world = World()
    for name, count in {"exclusive": 2, "fractional": 0.5, "leaving": 2}.items():
        world.run(name, count)
    _, revision = revision_after_deleting(world, "leaving", partitioned=False)
    followers = QOS | {"kubepods/podfractional"}
    assert revision.settings == dict.fromkeys(followers, Setting(world.books.pool))
    assert (revision.dropped, revision.repartitioned) == (["kubepods/podleaving"], False)


def test_under_partitions_every_pod_follows_the_pool_and_a_partition_goes_with_its_pod():
    world = World()
    held = world.run("staying", 2)
    world.run("leaving", 2)
    targets, revision = revision_after_deleting(world, "leaving", partitioned=True)
    assert revision.settings["kubepods/podstaying"].cpus == held | world.books.pool
    assert revision.repartitioned
    assert targets.partitions == {world.running["staying/app"].cgroup: held}
