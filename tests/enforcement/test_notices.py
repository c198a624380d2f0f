from dataclasses import replace
from pathlib import Path

import pytest

from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.enforcement.notices import Notices, mount_source
from nri_plugin.placement.request import Refusal
from tests.allocation.world import NO_SYSTEMD, World


class NoticingWorld(World):
    def make_enforcer(self):
        return Enforcer(Cpusets(self, NO_SYSTEMD), [Notices(self.config)], lambda work: work())

    def publish(self, name):
        self.pod(name, 4, scale_down_delay="5s")
        self.run(name, 4)
        return mount_source(self.config, self.container(name))


def test_a_shrink_changes_the_coming_cpus_and_not_the_current():
    world = NoticingWorld()
    directory = world.publish("a")
    with pytest.raises(Refusal):
        world.resize("a", 2)
    coming = world.container("a").claim.notice.coming.cpus
    files = {each.name: each.read_text() for each in directory.iterdir()}
    assert files == {"current": f"{world.cpus('a')}\n", "coming": f"{coming}\n"}


def test_a_uid_is_never_a_path():
    world = NoticingWorld()
    assert world.publish("..").resolve().parents[1] == world.run_dir / "notices"
    world.delete("..")
    assert not list((world.run_dir / "notices").iterdir())


def test_after_a_restart_only_the_directories_of_ended_pods_go():
    world = NoticingWorld()
    directories = [world.publish(name) for name in ("running", "ended")]
    world.down = True
    world.delete("ended")
    world.restart()
    assert [each.exists() for each in directories] == [True, False]


def test_the_mount_has_the_name_that_the_runtime_knows():
    world = NoticingWorld()
    ours = world.publish("a")
    in_a_container = replace(world.config, host_root=world.run_dir.parent)
    theirs = mount_source(in_a_container, world.container("a"))
    assert theirs == Path("/", world.run_dir.name, "notices", *ours.parts[-2:])
