"""Against a kernel in memory that erases masks as Linux 6.1 does. The lab has the real one."""

import errno
import os

import pytest

from nri_plugin.config.paths import HostPaths
from nri_plugin.enforcement import thread_masks
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import NO_SYSTEMD, World
from tests.trees import write_tree


class OldKernel(World):
    def __init__(self, root):
        self.host, self.masks, self.homes = HostPaths(root), {}, {}
        self.effective_cpus = self.effective
        super().__init__()

    def make_enforcer(self):
        actuator = thread_masks.ThreadMasks(self)
        return Enforcer(Cpusets(self, NO_SYSTEMD), [actuator], lambda work: work())

    def start_thread(self, key, mask=None):
        thread, cgroup = len(self.masks) + 1, self.container(key).spec.cgroup
        self.masks[thread], self.homes[thread] = mask or self.cpus(key), cgroup
        write_tree(self.host.root, {f"proc/{thread}/cgroup": f"0::/{cgroup}"})
        return thread

    def threads(self, cgroup, deadline):
        return [thread for thread, home in self.homes.items() if home == cgroup]

    def write(self, path, setting):
        before = {thread: self.effective(home) for thread, home in self.homes.items()}
        super().write(path, setting)
        for thread, home in self.homes.items():
            if self.effective(home) != before[thread]:
                self.masks[thread] = self.effective(home)

    def set_mask(self, thread, mask):
        self.masks[thread] = CpuSet.of(mask)


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = OldKernel(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: set(world.masks[thread]))
    monkeypatch.setattr(os, "sched_setaffinity", world.set_mask)
    return world


def lowest(cpus):
    return CpuSet.of([cpus.lowest])


def test_growth_keeps_a_pinned_thread_and_widens_the_others(world):
    one = lowest(world.run("db", 2))
    pinned, free = world.start_thread("db", one), world.start_thread("db")
    grown = world.resize("db", 4)
    assert world.masks == {pinned: one, free: grown}


def test_a_mask_that_a_shrink_hides_or_cuts_comes_back_whole(world):
    one = lowest(world.run("db", 1))
    added = world.resize("db", 4) - one
    masks = [one, added, one | lowest(added)]
    threads = [world.start_thread("db", mask) for mask in masks]
    assert world.resize("db", 1) == one
    assert set(world.masks.values()) == {one}
    assert world.resize("db", 4) == one | added
    assert [world.masks[thread] for thread in threads] == masks


def test_a_thread_that_pins_itself_anew_is_left_alone(world):
    first = world.run("db", 2)
    thread = world.start_thread("db", lowest(first))
    added = world.resize("db", 4, outcome="unconfirmed") - first
    world.masks[thread] = added
    world.confirm("db")
    world.resize("db", 6)
    assert world.masks[thread] == added


def test_a_move_by_the_daemon_itself_keeps_masks_too(world):
    one = lowest(world.run("db", 2))
    thread = world.start_thread("db", one)
    world.down = True
    world.resize("db", 4, outcome="unconfirmed")
    world.restart()
    assert (len(world.cpus("db")), world.masks[thread]) == (4, one)


def test_a_number_that_another_process_has_taken_is_left_alone(world):
    thread = world.start_thread("db", lowest(world.run("db", 2)))
    grown = world.resize("db", 4, outcome="unconfirmed")
    write_tree(world.host.root, {f"proc/{thread}/cgroup": "0::/system.slice/other.service"})
    world.confirm("db")
    assert world.masks[thread] == grown


def test_only_so_many_threads_are_put_back(world, monkeypatch):
    monkeypatch.setattr(thread_masks, "MOST_THREADS", 2)
    one = lowest(world.run("db", 2))
    for _ in range(3):
        world.start_thread("db", one)
    grown = world.resize("db", 4)
    assert list(world.masks.values()) == [one, one, grown]


def test_a_missing_capability_is_named_once_and_fails_no_resize(world, monkeypatch, caplog):
    def refuse(thread, mask):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    one = lowest(world.run("db", 2))
    for _ in range(2):
        world.start_thread("db", one)
    assert len(world.resize("db", 4)) == 4
    assert caplog.text.count("CAP_SYS_NICE") == 1
