"""The enforcer against a systemd that stalls and fails at random, on a clock that never waits."""

import asyncio
import random
import selectors
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from nri_plugin.allocation.targets import Targets
from nri_plugin.enforcement.actuator import Actuator
from nri_plugin.enforcement.cpusets import Cpusets
from nri_plugin.enforcement.enforcer import Enforcer
from nri_plugin.host.systemd import Unreachable
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import World

LIMIT_S = 0.8


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Host:
    """Both the cgroup files and systemd, which writes a unit's file whenever it is set."""

    def __init__(self, chance):
        self.files, self.properties, self.chance, self.healthy = {}, {}, chance, False
        self._connection = asyncio.Lock()

    def exists(self, path):
        return True

    def manages(self, path):
        return path.count("/") < 2  # A container's own cgroup gets no property.

    def write(self, path, setting):
        if setting.cpus:
            self.files[path] = setting.cpus

    def write_cpus(self, path, cpus):
        self.files[path] = cpus

    async def set(self, changes):
        async with self._connection:
            return await self._set(changes)

    async def _set(self, changes):
        for path, values in changes:
            delays = [0.002] if self.healthy else [0.002] * 12 + [0.05, 0.3, 2]
            await asyncio.sleep(self.chance.choice(delays))
            if not self.healthy and self.chance.random() < 0.03:
                raise Unreachable("it is re-executing")
            if allowed := dict(values).get("AllowedCPUs"):
                self.properties[path] = CpuSet(int.from_bytes(allowed[1], "little"))
            if path in self.properties:
                self.files[path] = self.properties[path]
        return {}


class Reloads(Actuator):
    """Has systemd read the followers' drop-ins at any moment, and write what they say."""

    def __init__(self, host):
        self._host, self._drop_ins = host, {}

    def revise(self, books, revision):
        if self._host.chance.random() < 0.3:
            self._host.files |= self._drop_ins
            self._host.properties |= self._drop_ins
        for path in revision.dropped:
            self._drop_ins.pop(path, None)
        for path in revision.settings.keys() & self._drop_ins.keys():
            self._drop_ins[path] = revision.settings[path].cpus
        self._drop_ins |= {path: each.cpus for path, each in revision.followers.items()}


class EnforcedWorld(World):
    def __init__(self, host):
        self._cpusets, self._reloads = Cpusets(host, host), Reloads(host)
        super().__init__()

    def make_enforcer(self):
        return Enforcer(self._cpusets, [self._reloads], defer=lambda work: work())

    def wrong(self, cpusets):
        wanted = Targets().revise(self.books, self.books.pods).settings.items()
        return [path for path, each in wanted if each.cpus and cpusets.get(path) != each.cpus]


async def churn(chance):
    host, clock = Host(chance), asyncio.get_running_loop().time
    world = EnforcedWorld(host)
    for number in range(chance.choice([1, 5, 15])):
        world.run(f"sharer-{number}", 0.1)
        if number % 4 == 0:
            world.run(f"sharer-{number}/neighbour", 1)
    for number in range(30):
        name, step = chance.choice(list(world.pods)), chance.random()
        with suppress(Refusal):
            if step < 0.4 or f"{name}/app" not in world.running or len(world.pods) == 1:
                world.run(f"pod-{number}", chance.choice([0.5, 1, 2]))
            elif step < 0.65:
                world.resize(name, chance.choice([0.5, 1, 2, 3]))
            elif step < 0.9:
                world.delete(name)
            else:
                world.reconnect()
        if chance.random() < 0.6:
            deadline = clock() + LIMIT_S
            await world.enforcer.barrier(LIMIT_S)
            assert clock() < deadline + 0.001
            assert not world.wrong(host.files)
        await asyncio.sleep(chance.choice([0, 0.001, 0.01, 0.2, 1]))
    host.healthy = True
    for _ in range(2):
        await asyncio.sleep(30)
        world.wait(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert world.wrong(host.files) == list(filter(host.manages, world.wrong(host.properties))) == []


@pytest.mark.parametrize("seeds", [range(n, n + 50) for n in (0, 50, 100)], ids=str)
def test_a_barrier_returns_in_time_with_the_files_right_and_the_properties_follow(
    monkeypatch, seeds
):
    selector = SkippingSelector()
    with closing(asyncio.SelectorEventLoop(selector)) as loop:
        loop.time = lambda: selector.now
        monkeypatch.setattr(
            "nri_plugin.enforcement.cpusets.time", SimpleNamespace(monotonic=loop.time)
        )
        for seed in seeds:
            loop.run_until_complete(churn(random.Random(seed)))
