import pytest

from nri_plugin.enforcement.notices import Notices
from nri_plugin.placement.request import Refusal
from tests.allocation.world import World


def published(tmp_path, name):
    world, notices = World(), Notices(tmp_path)
    world.pod(name, 4, scale_down_delay="5s")
    world.run(name, 4)
    notices.publish(world.books.pods[name])
    return world, notices, notices.directory(world.container(name))


def test_a_shrink_changes_the_coming_cpus_and_not_the_current(tmp_path):
    world, notices, directory = published(tmp_path, "a")
    with pytest.raises(Refusal):
        world.resize("a", 2)
    notices.publish(world.books.pods["a"])
    coming = world.container("a").claim.notice.coming.cpus
    files = {each.name: each.read_text() for each in directory.iterdir()}
    assert files == {"current": f"{world.cpus('a')}\n", "coming": f"{coming}\n"}


def test_a_uid_is_never_a_path(tmp_path):
    _, notices, directory = published(tmp_path, "..")
    assert directory.resolve().parents[1] == tmp_path / "notices"
    notices.remove("..")
    assert [each.name for each in tmp_path.rglob("*")] == ["notices"]


def test_after_a_restart_only_the_directories_of_ended_pods_go(tmp_path):
    directories = [published(tmp_path, name)[2] for name in ("running", "ended")]
    Notices(tmp_path).remove_all_but(["running"])
    assert [each.exists() for each in directories] == [True, False]
